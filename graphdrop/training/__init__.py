"""A small training loop: `fit`, `evaluate` and `predict`."""

from graphdrop.training.evaluation import evaluate as evaluate
from graphdrop.training.history import History as History
from graphdrop.training.loop import DivergedError as DivergedError
from graphdrop.training.loop import fit as fit
from graphdrop.training.prediction import predict as predict

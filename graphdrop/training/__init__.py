"""A small training loop: `fit` and `evaluate`."""

from graphdrop.training.evaluation import evaluate as evaluate
from graphdrop.training.history import History as History
from graphdrop.training.loop import DivergedError as DivergedError
from graphdrop.training.loop import fit as fit

"""Graph passes. Each maps a Program to a new one, and leaves its input as it was."""

from graphdrop.passes.fold_scale import fold_scale as fold_scale
from graphdrop.passes.inference import optimize_for_inference as optimize_for_inference
from graphdrop.passes.prune import prune as prune
from graphdrop.passes.simplify_dropout import simplify_dropout as simplify_dropout

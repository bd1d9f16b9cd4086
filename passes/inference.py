"""The standard pipeline from a trained program to the graph that is deployed."""

from __future__ import annotations

from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.verify import verify
from graphdrop.passes.fold_scale import fold_scale
from graphdrop.passes.prune import prune
from graphdrop.passes.simplify_dropout import simplify_dropout


def optimize_for_inference(
    program: Program, fetch_list: FetchList = None, keep_dropout: bool = False
) -> Program:
    """A frozen test program that computes `fetch_list`, with no dropout left.

    It has its own copy of the weights, and only the inputs it still needs. With `keep_dropout`
    every dropout stays live instead, for Monte Carlo prediction.
    """
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, got {type(program).__name__}")
    outputs = program.fetches(fetch_list)
    model = prune(program.clone(for_test=True, keep_dropout=keep_dropout), outputs)
    model.outputs = outputs
    for step in (simplify_dropout, prune, fold_scale):
        model = step(model)
        verify(model)
    return model

"""The standard pipeline from a trained program to the graph that is deployed."""

from __future__ import annotations

import warnings

from graphdrop.base.garbage import collection_paused
from graphdrop.distributed.parallelize import is_data_parallel, single_process
from graphdrop.ir.program import FetchList, Program
from graphdrop.ops.opaque import OPAQUE
from graphdrop.passes.fold_batch_norm import fold_batch_norm
from graphdrop.passes.fold_constants import fold_constants, fold_weights
from graphdrop.passes.fold_scale import fold_scale, fold_scale_backward, fold_scale_forward
from graphdrop.passes.freeze_schedules import freeze_schedules
from graphdrop.passes.merge_chains import merge_reshapes, merge_scales, merge_transposes
from graphdrop.passes.merge_duplicates import merge_duplicates
from graphdrop.passes.prune import prune
from graphdrop.passes.remove_identities import remove_identities
from graphdrop.passes.simplify_dropout import simplify_dropout
from graphdrop.rewrite.pipeline import Pipeline, Trace
from graphdrop.rewrite.rules import Together, opened

_TIDYING = (
    *(fold_constants, remove_identities, merge_duplicates),
    *(merge_scales, merge_reshapes, merge_transposes),
)

repeat_until_settled = Together(
    "repeat_until_settled",
    [*_TIDYING, fold_weights, fold_scale_forward, fold_scale_backward, fold_batch_norm],
)

# What follows the switch to test mode.
SIMPLIFICATIONS = Pipeline(
    [
        freeze_schedules,
        simplify_dropout,
        *_TIDYING,
        prune,
        fold_weights,
        fold_scale,
        fold_batch_norm,
        repeat_until_settled,
    ]
)


def optimize_for_inference(
    program: Program, fetch_list: FetchList = None, keep_dropout: bool = False
) -> Program:
    """A frozen test program that computes `fetch_list`, with no dropout left.

    It has its own copy of the weights, and only the inputs it still needs. With `keep_dropout`
    every dropout stays live instead, for Monte Carlo prediction.
    """
    with collection_paused():
        model = _pipeline(fetch_list, keep_dropout)(program)
    if not keep_dropout:
        _warn_if_random(model)
    return model


def trace_inference(
    program: Program, fetch_list: FetchList = None, keep_dropout: bool = False
) -> Trace:
    """`optimize_for_inference`, pass by pass. The model is the trace's `.after`."""
    trace = _pipeline(fetch_list, keep_dropout).trace(program)
    if not keep_dropout:
        _warn_if_random(trace.after)
    return trace


def _pipeline(fetch_list: FetchList, keep_dropout: bool) -> Pipeline:
    def clone_for_test(program: Program) -> Program:
        outputs = program.fetches(fetch_list)
        test = program.clone(for_test=True, keep_dropout=keep_dropout)
        test = opened(single_process(test) if is_data_parallel(test) else test)
        ops = test.needed_ops(outputs := test.fetches(outputs))
        model = test.extract(ops, test.needed_declarations(ops, outputs), outputs, snapshot=True)
        model.outputs = outputs
        return model

    return Pipeline([clone_for_test, SIMPLIFICATIONS])


def _warn_if_random(model: Program) -> None:
    for op in model.ops:
        if op.is_random:
            if op.definition in OPAQUE:
                reason = f"its {op.attrs['operator']} node is opaque, as {op.attrs['why']}"
            else:
                reason = f"its {op.type} op has no test mode that stops it drawing\n  {op!r}"
            warnings.warn(
                f"the inference model is still random: {reason}\n  built at {op.location}",
                stacklevel=3,
            )

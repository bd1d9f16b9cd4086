"""Holds a pass to all that a pass promises."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphdrop.ir.program import Program, checked_program
from graphdrop.rewrite.pipeline import Pass, PassResult, Pipeline
from graphdrop.testing.graphs import assert_graph
from graphdrop.testing.outputs import assert_same_outputs


def assert_pass(
    graph_pass: Pass,
    program: Program,
    expected_text: str | None = None,
    feed: Mapping[Any, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    changes: bool | None = True,
) -> Program:
    """Assert that a pass or Pipeline changes `program`'s graph but not its outputs.

    The result, which is returned, must verify, keep the outputs' names and match any
    `expected_text`. The input and its state must be untouched. `changes=False` asserts that the
    pass leaves the graph alone, and None accepts either.
    """
    __tracebackhide__ = True
    text, state = str(checked_program(program)), program.state.snapshot()
    trace = Pipeline([graph_pass]).trace(program)
    name = trace.steps[0].name if len(trace.steps) == 1 else "the pipeline"
    now = program.state.snapshot()
    if (text, state.counters) != (str(program), now.counters) or _differ(state.arrays, now.arrays):
        raise AssertionError(f"{name} changed its input or that program's state")
    for step in trace.steps:
        old, new = ([y.name for y in p.outputs] for p in (step.before, step.after))
        if old != new:
            raise AssertionError(f"{step.name} changed the outputs from {old} to {new}")
        try:
            assert_same_outputs(step.before, step.after, feed, rtol=rtol, atol=atol)
        except AssertionError as error:
            raise AssertionError(f"after {step.name}, {error}") from None
    busy = [step for step in trace.steps if step.diff]
    if changes and not busy:
        raise AssertionError(f"{name} made no change{''.join(map(_reasons, trace.steps))}")
    if changes is False and busy:
        raise AssertionError(f"{busy[0].name} changed the graph:\n{busy[0].diff}")
    if expected_text is not None:
        assert_graph(trace.after, expected_text)
    return trace.after


def _differ(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return old.keys() != new.keys() or not all(
        np.array_equal(old[name], new[name], equal_nan=True) for name in old
    )


def _reasons(step: PassResult) -> str:
    """One example of each reason for which the step's rules declined."""
    examples = {reason: op for _, op, reason in reversed(step.skipped)}
    return "".join(f"\n  {op!r}\n    {reason}" for reason, op in reversed(examples.items()))

"""Finds the products whose left operand is likely to be full of zeros."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphdrop import ops
from graphdrop.compiler.steps import Kernel, MatMul, Step, access_of
from graphdrop.compiler.views import Buffer


def with_expected_zeros(steps: Sequence[Step]) -> list[Step]:
    sparse, result = set[Buffer](), list[Step]()
    for step in steps:
        if isinstance(step, Kernel):
            _follow_zeros(step, sparse)
        elif isinstance(step, MatMul) and step.a.buffer in sparse:
            step = replace(step, expects_zeros=True)
        result.append(step)
    return result


def _follow_zeros(kernel: Kernel, sparse: set[Buffer]) -> None:
    """Add the buffers in which it stores a choice between 0 and something, or a multiple of one."""
    has_zeros: list[bool] = []
    for step in kernel.body:
        inputs = [has_zeros[i] for i in step.arguments]
        has_zeros.append(
            (step.function == "literal" and step.value == 0)
            or (step.function == "load" and access_of(step).buffer in sparse)
            or (step.function in (ops.where, ops.maximum, ops.multiply) and any(inputs))
        )
        if step.function == "store" and inputs[0] and kernel.reads:  # Margins do not count.
            sparse.add(access_of(step).buffer)

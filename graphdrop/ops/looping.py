"""Builds a `scan` from a Python function of one turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphdrop.base.errors import ShapeError
from graphdrop.ir.body import Body
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import scan

Values: TypeAlias = Sequence[Variable]


def scanned(
    turn: Callable[[Values, Values], tuple[Values, Values]],
    firsts: Values,
    sequences: Values,
    length: Dim,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Values, Values]:
    """The last carries and the stacked results of `turn(carries, rows)`, which gives both."""
    count = len(firsts)
    if any(not x.shape for x in sequences):
        raise ShapeError("a scalar has no first axis to scan along")

    def results(*inputs: Variable) -> list[Variable]:
        carries, made = turn(inputs[:count], inputs[count:])
        return [*carries, *made]

    inputs = [("carry_", x.type) for x in firsts]
    inputs += [("row_", TensorType(x.dtype, x.shape[1:])) for x in sequences]
    body, captured = Body.traced(results, inputs)
    outputs = scan.apply(
        *firsts,
        *sequences,
        *captured,
        body=body,
        length=length,
        carries=count,
        slices=len(sequences),
        reverse=reverse,
        name=name,
    )
    return outputs[:count], outputs[count:]

"""Ranges of integers."""

from __future__ import annotations

from graphdrop.base.arguments import integer
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim, ceil_divide, maximum
from graphdrop.ir.types import INT64, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import dim_of, fitting
from graphdrop.ops.primitives.sources import iota


@op
def arange(*, start: Dim = 0, end: Dim, step: int = 1, dtype: str = "int64") -> Variable:
    """The integers of `range(start, end, step)`, whose bounds may be run-time sizes."""
    if integer("step", step) == 0:
        raise ValueError("step cannot be 0")
    start, end = dim_of("a bound", start), dim_of("a bound", end)
    count = ceil_divide(maximum(end - start if step > 0 else start - end, 0), abs(step))
    element = as_dtype(dtype)
    for extreme in (start, start + (count - 1) * step) if count != 0 else ():
        fitting("an element", extreme, element if element.kind == "i" else INT64)
    values = iota(shape=(count,))
    return (values if (start, step) == (0, 1) else values * step + start).astype(element)

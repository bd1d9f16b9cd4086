"""Ops with no inputs: constants and ranges."""

from __future__ import annotations

import numpy as np

from graphdrop.ir.definition import op, primitive
from graphdrop.ir.sizes import Dim, Shape, Size, ceil_divide, maximum
from graphdrop.ir.types import INT64, Array, TensorType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axis_of, exact_number, fitting, integer, shape_of


@primitive()
def fill_constant(*, shape: Shape, dtype: str, value: float | Dim) -> TensorType:
    """One value, which may be a run-time size, in every position."""
    element = as_dtype(dtype)
    if not isinstance(value, bool):
        checked = value if isinstance(value, Size) else exact_number("value", value)
        fitting("the value", checked, element)
    return TensorType(element, shape_of(shape))


@primitive()
def constant(*, value: Array) -> TensorType:
    """A fixed array."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"value must be an array, got {value!r}")
    return TensorType(as_dtype(value.dtype), value.shape)


@primitive()
def iota(*, shape: Shape, axis: int = 0) -> TensorType:
    """Each position's index along `axis`."""
    axis_of(axis, len(shape_of(shape)))
    return TensorType(INT64, shape)


@op
def arange(*, start: Dim = 0, end: Dim, step: int = 1, dtype: str = "int64") -> Variable:
    """The integers of `range(start, end, step)`, whose bounds may be run-time sizes."""
    if integer("step", step) == 0:
        raise ValueError("step cannot be 0")
    for bound in (start, end):
        if not isinstance(bound, Size):
            integer("a bound", bound)
    count = ceil_divide(maximum(end - start if step > 0 else start - end, 0), abs(step))
    element = as_dtype(dtype)
    for extreme in (start, start + (count - 1) * step) if count != 0 else ():
        fitting("an element", extreme, element if element.kind == "i" else INT64)
    values = iota(shape=(count,))
    return (values if (start, step) == (0, 1) else values * step + start).astype(element)

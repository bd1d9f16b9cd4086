"""Ops with no inputs: constants and ranges."""

from __future__ import annotations

import numpy as np

from graphdrop.ir.definition import primitive
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.types import INT64, Array, TensorType, as_dtype
from graphdrop.ops.checks import axis_of, number, shape_of


@primitive()
def fill_constant(*, shape: Shape, dtype: str, value: float | Dim) -> TensorType:
    """One value, which may be a run-time size, in every position."""
    element = as_dtype(dtype)
    if not isinstance(value, bool | Size):
        number("value", value)
        if element.kind == "i" and not np.iinfo(element).min <= value <= np.iinfo(element).max:
            raise ValueError(f"{value} does not fit in {element}")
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

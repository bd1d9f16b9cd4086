"""The primitive that converts between dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.types import FLOAT16, FLOAT32, Array, TensorType, as_dtype
from graphdrop.ir.variable import Variable


def _cast(xp: Any, x: Array, dtype: str) -> Array:
    if x.dtype.kind != "f" or np.dtype(dtype).kind != "i":
        return x.astype(dtype)
    limits, x = np.iinfo(dtype), x.astype(np.float64)
    inside = xp.where(xp.abs(x) < -float(limits.min), x, 0).astype(dtype)
    return xp.where(x >= limits.max, limits.max, xp.where(x <= limits.min, limits.min, inside))


@primitive(
    Kind.ELEMENTWISE,
    grad=lambda g, y, x, dtype: [g.astype(x.dtype)],
    reference=_cast,
    keeps_float16=True,
)
def cast(x: Variable, *, dtype: str) -> TensorType:
    """Convert each element. A float becomes the nearest integer toward zero, and NaN becomes 0."""
    return TensorType(as_dtype(dtype), x.shape)


def widened(x: Variable) -> Variable:
    """`x` in float32, if it is in float16."""
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x


def astype(x: Variable, dtype: Any) -> Variable:
    """`x` itself if it has this dtype, or else a cast."""
    dtype = as_dtype(dtype)
    return x if dtype == x.dtype else cast(x, dtype=dtype.name)

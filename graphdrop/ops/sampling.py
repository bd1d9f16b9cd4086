"""Random tensors. Unlike dropout they have no test mode: they draw on every run."""

from __future__ import annotations

from graphdrop.base.arguments import number
from graphdrop.base.errors import DTypeError
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, DType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.normals import standard_normal
from graphdrop.ops.primitives.scalar import floor
from graphdrop.ops.random import uniform_draws

# How many of a draw's 32 bits a dtype holds. With more, the largest draws would round up to 1.
_BITS = {FLOAT16: 11, FLOAT32: 24, FLOAT64: 32}


def _float_dtype(name: str) -> DType:
    if (dtype := as_dtype(name)) not in _BITS:
        raise DTypeError(f"expected a float dtype, got {name}")
    return dtype


@op
def uniform_random(
    *,
    shape: Shape,
    dtype: str = "float32",
    min: float = -1.0,
    max: float = 1.0,
    stream: int | None = None,
    offset: Dim = 0,
) -> Variable:
    """Uniform from `min` up to `max`. The lowest share is what a dropout on this stream keeps."""
    bits = _BITS[_float_dtype(dtype)]
    draws = uniform_draws(shape=shape, stream=stream, offset=offset).astype(FLOAT64)
    unit = floor((2.0**31 - 1 - draws) * 2.0 ** (bits - 32)) * 2.0**-bits
    return (unit * (number("max", max) - number("min", min)) + min).astype(dtype)


@op
def gaussian_random(
    *,
    shape: Shape,
    dtype: str = "float32",
    mean: float = 0.0,
    std: float = 1.0,
    stream: int | None = None,
    offset: Dim = 0,
) -> Variable:
    """Normally distributed, with this `mean` and standard deviation."""
    draws = uniform_draws(shape=shape, stream=stream, offset=offset)
    normal = standard_normal(draws, FLOAT64 if _float_dtype(dtype) == FLOAT64 else FLOAT32)
    return (normal * number("std", std) + number("mean", mean)).astype(dtype)

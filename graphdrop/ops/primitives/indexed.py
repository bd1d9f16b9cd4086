"""Primitives that read and write at indices, which `guard` must have checked."""

from __future__ import annotations

import math
from typing import Any

from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import (
    NUMBERS,
    common_dtype,
    same_shape,
    shape_of,
    spliced,
)


@primitive(
    Kind.OTHER,
    reference=lambda xp, x, index, axis: x[(slice(None),) * axis + (index,)],
    carries=slice(1),
    is_costly=True,
    is_internal=True,
    keeps_float16=True,
)
def take(x: Variable, index: Variable, *, axis: int) -> TensorType:
    return TensorType(x.dtype, spliced(x.shape, axis, *index.shape))


def _summed_by_index(xp: Any, x: Array, index: Array, axis: int, length: int) -> Array:
    """Sorts by index and sums each run, since CuPy's `add.at` adds in no fixed order."""
    before, after = x.shape[:axis], x.shape[axis + index.ndim :]
    order = xp.argsort(index.ravel(), kind="stable")
    places = index.ravel()[order]
    sums = x.reshape((math.prod(before), index.size, math.prod(after)))[:, order]
    reach = 1  # Each entry holds the sum of up to this many, ending with itself.
    while (in_run := places[reach:] == places[:-reach]).any():
        sums[:, reach:] += xp.where(in_run[:, None], sums[:, :-reach], 0)
        reach *= 2
    is_last = xp.ones(index.size, bool)
    is_last[:-1] = places[1:] != places[:-1]
    (ends,) = xp.nonzero(is_last)
    out = xp.zeros((sums.shape[0], length, sums.shape[2]), x.dtype)
    out[:, places[ends]] += sums[:, ends]
    return out.reshape((*before, length, *after))


@primitive(Kind.OTHER, reference=_summed_by_index, is_internal=True)
def put_add(x: Variable, index: Variable, *, axis: int, length: Dim) -> TensorType:
    end = axis + index.ndim
    same_shape(x.shape[axis:end], index.shape, "the indices do not match the values")
    shape = shape_of((*x.shape[:axis], length, *x.shape[end:]))
    return TensorType(common_dtype(NUMBERS, x), shape)

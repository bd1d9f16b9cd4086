"""Primitives that read and write at indices, which `guard` must have checked."""

from __future__ import annotations

import math
from typing import Any

from graphdrop.base.arguments import choice
from graphdrop.ir.primitive import Kind, Primitive, primitive
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import NUMBERS, along, common_dtype, same_shape, shape_of, spliced
from graphdrop.ops.primitives.reductions import identity_of
from graphdrop.ops.primitives.scalar import add, maximum, minimum, multiply

# What `put` folds with, under ONNX's names.
COMBINERS = {"add": add, "mul": multiply, "max": maximum, "min": minimum}


@primitive(
    Kind.OTHER,
    reference=lambda xp, x, index, axis: x[along(axis, index)],
    carries=slice(1),
    is_costly=True,
    is_internal=True,
    keeps_float16=True,
)
def take(x: Variable, index: Variable, *, axis: int) -> TensorType:
    return TensorType(x.dtype, spliced(x.shape, axis, *index.shape))


def _taken_along(xp: Any, x: Array, index: Array, axis: int) -> Array:
    return x.ravel()[_offsets(xp, index, axis, 1, x.shape[axis])].reshape(index.shape)


@primitive(
    Kind.OTHER,
    reference=_taken_along,
    carries=slice(1),
    is_costly=True,
    is_internal=True,
    keeps_float16=True,
)
def take_along(x: Variable, index: Variable, *, axis: int) -> TensorType:
    """An element of `x` for each of `index`, which stands for its position along `axis`."""
    same_shape(spliced(x.shape, axis, 1), spliced(index.shape, axis, 1), "the other axes differ")
    return TensorType(x.dtype, index.shape)


def _in_three(shape: tuple[int, ...], axis: int, span: int) -> tuple[int, ...]:
    return tuple(map(math.prod, (shape[:axis], shape[axis : axis + span], shape[axis + span :])))


def _offsets(xp: Any, index: Array, axis: int, span: int, length: int) -> Array:
    """Where each index leads in a flat table that has `length` in place of the `span` axes."""
    before, _, after = shape = _in_three(index.shape, axis, span)
    rows = xp.arange(before)[:, None, None] * length + index.reshape(shape)
    return (rows * after + xp.arange(after)).ravel()


def _put(xp: Any, x: Array, index: Array, axis: int, span: int, length: int, reduction: str) -> Any:
    shape, combiner = (*x.shape[:axis], length, *x.shape[axis + span :]), COMBINERS[reduction]
    if all(size == 1 for size in index.shape[:axis] + index.shape[axis + span :]):
        rows = x.reshape(_in_three(x.shape, axis, span))
        return _folded_by_index(xp, rows, index.ravel(), length, combiner).reshape(shape)
    offsets = _offsets(xp, xp.broadcast_to(index, x.shape), axis, span, length)
    flat = x.reshape((1, x.size, 1))
    return _folded_by_index(xp, flat, offsets, math.prod(shape), combiner).reshape(shape)


def _folded_by_index(xp: Any, x: Array, index: Array, length: int, combiner: Primitive) -> Array:
    """Sorts the middle axis by index and folds each run: CuPy's `add.at` has no fixed order."""
    fold, identity = getattr(xp, combiner.name), identity_of(combiner, x.dtype)
    order = xp.argsort(index, kind="stable")
    places, totals = index[order], x[:, order]
    reach = 1  # Each entry holds the total of up to this many, ending with itself.
    while (in_run := places[reach:] == places[:-reach]).any():
        later = totals[:, reach:]
        totals[:, reach:] = xp.where(in_run[:, None], fold(later, totals[:, :-reach]), later)
        reach *= 2
    is_last = xp.ones(index.size, bool)
    is_last[:-1] = places[1:] != places[:-1]
    (ends,) = xp.nonzero(is_last)
    out = xp.full((x.shape[0], length, x.shape[2]), identity, x.dtype)
    out[:, places[ends]] = fold(totals[:, ends], out[:, places[ends]])
    return out


@primitive(Kind.OTHER, reference=_put, is_internal=True)
def put(
    x: Variable, index: Variable, *, axis: int, span: int, length: Dim, reduction: str
) -> TensorType:
    """Folds the `span` axes from `axis` on into one of `length`: each element goes to its index.

    On the other axes `index` may have size 1. A place that gets nothing holds the fold's identity.
    """
    choice("reduction", reduction, list(COMBINERS))
    end = axis + span
    same_shape(x.shape[axis:end], index.shape[axis:end], "the indices do not match the values")
    shape = shape_of((*x.shape[:axis], length, *x.shape[end:]))
    return TensorType(common_dtype(NUMBERS, x), shape)

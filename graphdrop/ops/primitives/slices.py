"""Primitives that cut tensors apart and put them together, with Python's rules for slices."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from graphdrop.base.arguments import integer
from graphdrop.ir.definition import require_at_least
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim, Shape, Size, ceil_divide, maximum, minimum
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, axes_of, axis_of, common_dtype, same_shape, shape_of, spliced
from graphdrop.ops.primitives.scalar import ALL
from graphdrop.ops.primitives.views import CARRIES_FIRST
from graphdrop.ops.promotion import TO_COMMON

Bounds = Sequence["Dim | None"]


class Span(NamedTuple):
    """The positions `first`, `first + step`, ... of one axis. With `length` 0, `first` is moot."""

    first: Dim
    step: int
    length: Dim


def spans(
    shape: Shape, axes: Sequence[int], starts: Bounds, ends: Bounds, strides: Sequence[int] | None
) -> list[Span]:
    """What a slice selects on every axis of `shape`."""
    strides = [1] * len(axes) if strides is None else strides
    if not len(axes) == len(starts) == len(ends) == len(strides):
        raise ValueError("axes, starts, ends and strides must have the same length")
    selected = [Span(0, 1, size) for size in shape]
    for axis, *bounds in zip(axes_of(axes, len(shape)), starts, ends, strides, strict=True):
        selected[axis] = _span(shape[axis], *bounds)  # type: ignore[arg-type]
    return selected


def _span(size: Dim, start: Dim | None, end: Dim | None, step: int) -> Span:
    if integer("a stride", step) == 0:
        raise ValueError("a stride cannot be 0")
    start, end = _from_front(start, size), _from_front(end, size)
    if step > 0:
        first = 0 if start is None else maximum(start, 0)
        distance = (size if end is None else minimum(end, size)) - first
    else:
        first = size - 1 if start is None else minimum(start, size - 1)
        distance = first - (-1 if end is None else maximum(end, -1))
    return Span(first, step, ceil_divide(maximum(distance, 0), abs(step)))


def _from_front(bound: Dim | None, size: Dim) -> Dim | None:
    if bound is None or isinstance(bound, Size):
        return bound
    return size + bound if integer("a slice's bound", bound) < 0 else bound


def _sliced_shape(shape: Shape, **slicing: Any) -> Shape:
    for bound in (*slicing["starts"], *slicing["ends"]):
        if isinstance(bound, Size):
            require_at_least(bound, 0, "a bound given as a run-time size counts from the front")
    return tuple(span.length for span in spans(shape, **slicing))


def _slice_gradient(g: Variable, y: Variable, x: Variable, **attrs: Any) -> list[Variable]:
    return [unslice(g, shape=x.shape, **attrs)]


def _subscript(
    shape: Shape, axes: Sequence[int], starts: Bounds, ends: Bounds, strides: Sequence[int] | None
) -> tuple[builtins.slice, ...]:
    index = [builtins.slice(None)] * len(shape)
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        far = shape[axis] + 1  # As good as any further bound, and CuPy takes none past 64 bits.
        index[axis] = builtins.slice(*(at and maximum(-far, minimum(at, far)) for at in bounds))
    return tuple(index)


def _spread(xp: Any, x: Array, shape: tuple[int, ...], **slicing: Any) -> Array:
    out = xp.zeros(shape, x.dtype)
    out[_subscript(shape, **slicing)] = x
    return out


@primitive(
    Kind.VIEW,
    grad=_slice_gradient,
    reference=lambda xp, x, **slicing: x[_subscript(x.shape, **slicing)],
    **CARRIES_FIRST,
)
def slice(
    x: Variable,
    *,
    axes: Sequence[int],
    starts: Bounds,
    ends: Bounds,
    strides: Sequence[int] | None = None,
) -> TensorType:
    """`x[start:end:stride]` on each of `axes`."""
    shape = _sliced_shape(x.shape, axes=axes, starts=starts, ends=ends, strides=strides)
    return TensorType(x.dtype, shape)


@primitive(
    Kind.OTHER,
    grad=lambda g, y, x, shape, **attrs: [slice(g, **attrs)],
    reference=_spread,
    **CARRIES_FIRST,
)
def unslice(
    x: Variable,
    *,
    shape: Shape,
    axes: Sequence[int],
    starts: Bounds,
    ends: Bounds,
    strides: Sequence[int] | None = None,
) -> TensorType:
    """The transpose of `slice`: zeros of `shape`, with `x` in the sliced positions."""
    room = _sliced_shape(shape_of(shape), axes=axes, starts=starts, ends=ends, strides=strides)
    same_shape(x.shape, room, "it does not fill the slice")
    return TensorType(x.dtype, shape)


def cut(x: Variable, sizes: Sequence[Dim], axis: int) -> list[Variable]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [slice(x, axes=[axis], starts=[start], ends=[end]) for start, end in bounds]


def _concat_gradient(g: Variable, y: Variable, *parts: Variable, axis: int) -> list[Variable]:
    return cut(g, [part.shape[axis] for part in parts], axis)


@primitive(
    Kind.OTHER,
    grad=_concat_gradient,
    reference=lambda xp, *parts, axis: xp.concatenate(parts, axis),
    carries=ALL,
    is_linear=True,
    promotion=TO_COMMON,
    keeps_float16=True,
)
def concat(*parts: Variable, axis: int = 0) -> TensorType:
    """`parts` end to end along `axis`."""
    dtype, axis = common_dtype(ANY, *parts), axis_of(axis, parts[0].ndim)
    shape = parts[0].shape
    for part in parts[1:]:
        alike = spliced(part.shape, axis_of(axis, part.ndim), shape[axis])
        shape = same_shape(shape, alike, "the other axes differ")
    return TensorType(dtype, spliced(shape, axis, sum(part.shape[axis] for part in parts)))

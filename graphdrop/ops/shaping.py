"""Ops that rearrange elements without computing any."""

from __future__ import annotations

from typing import Any

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, primitive, require_at_least, require_equal
from graphdrop.ir.sizes import SHARD, Shape, Size, maximum, product
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import (
    NUMBERS,
    axes_of,
    axis_of,
    broadcast,
    common_dtype,
    integer,
    same_shape,
    shape_of,
    spliced,
)

MOVES_ELEMENTS: dict[str, Any] = {"keeps_float16": True, "is_homogeneous": True}


@primitive(grad=lambda g, y, x, shape: [reshaped(g, x.shape)], **MOVES_ELEMENTS)
def reshape(x: Variable, *, shape: Shape) -> TensorType:
    """The same elements, in the same order, under another shape."""
    require_equal(product(x.shape), product(shape_of(shape)), "the numbers of elements differ")
    return TensorType(x.dtype, shape)


def reshaped(x: Variable, shape: Shape) -> Variable:
    """`reshape`, if there is anything to change."""
    return x if x.shape == shape else reshape(x, shape=shape)


@op(**MOVES_ELEMENTS)
def squeeze_all(x: Variable) -> Variable:
    """`x` without any axis of size 1. The rank is fixed, so no run-time size may be fed as 1."""
    complaint = "a Squeeze with no axes cannot remove a run-time size, so it must differ from 1"
    for size in x.shape:
        # One row on a rank is not a batch of one.
        if isinstance(size, Size) and SHARD not in size.symbols:
            require_at_least(maximum(size - 1, 1 - size), 1, complaint)
    return reshaped(x, tuple(size for size in x.shape if size != 1))


def _transpose_back(g: Variable, y: Variable, x: Variable, perm: tuple[int, ...]) -> list[Variable]:
    return [transpose(g, perm=sorted(range(x.ndim), key=axes_of(perm, x.ndim).__getitem__))]


@primitive(grad=_transpose_back, **MOVES_ELEMENTS)
def transpose(x: Variable, *, perm: tuple[int, ...]) -> TensorType:
    """`x` with its axes in the order `perm`."""
    if not isinstance(perm, tuple) or len(perm) != x.ndim:
        raise ShapeError(f"perm must list each of the {x.ndim} axes, got {perm!r}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes_of(perm, x.ndim)))


def moved_axis(x: Variable, source: int, destination: int) -> Variable:
    """`numpy.moveaxis`, if there is anything to change."""
    perm = list(range(x.ndim))
    perm.insert(destination % x.ndim, perm.pop(source))
    return x if perm == sorted(perm) else transpose(x, perm=perm)


@primitive(grad=lambda g, y, x, shape: [g], **MOVES_ELEMENTS)
def broadcast_to(x: Variable, *, shape: Shape) -> TensorType:
    """`x` repeated along new leading axes and those of size 1."""
    same_shape(broadcast(shape_of(shape), x.shape), shape, "it does not broadcast to the shape")
    return TensorType(x.dtype, shape)


def _add_back(g: Variable, y: Variable, x: Variable, size: int, **attrs: int) -> list[Variable]:
    return [overlap_add(g, length=x.shape[attrs["axis"]], name=None, **attrs)]


@primitive(grad=_add_back, **MOVES_ELEMENTS)
def windows(x: Variable, *, axis: int, size: int, stride: int = 1, dilation: int = 1) -> TensorType:
    """Sliding windows: `axis` counts them, and a new last axis runs within each."""
    axis = axis_of(axis, x.ndim)
    shape = _window_shape(x.shape, axis, size, stride, dilation)
    return TensorType(x.dtype, shape)


@primitive(
    grad=lambda g, y, x, length, **attrs: [windows(g, size=x.shape[-1], **attrs)],
    is_homogeneous=True,
)
def overlap_add(
    x: Variable, *, axis: int, length: int, stride: int = 1, dilation: int = 1
) -> TensorType:
    """The transpose of `windows`: add each window back where it came from."""
    axis = axis_of(axis, x.ndim - 1)
    shape = shape_of(spliced(x.shape[:-1], axis, length))
    expected = _window_shape(shape, axis, x.shape[-1], stride, dilation)
    same_shape(x.shape, expected, "these are not the windows of that length")
    return TensorType(common_dtype(NUMBERS, x), shape)


def _window_shape(shape: Shape, axis: int, size: Any, stride: int, dilation: int) -> Shape:
    span = (integer("size", size, 1) - 1) * integer("dilation", dilation, 1) + 1
    require_at_least(shape[axis], span, "the window is larger than the input")
    count = (shape[axis] - span) // integer("stride", stride, 1) + 1
    return (*spliced(shape, axis, count), size)

"""Primitives that rearrange elements without computing any, and the transpose of `windows`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import require_at_least, require_equal
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import (
    NUMBERS,
    along,
    axes_of,
    axis_of,
    broadcast,
    common_dtype,
    same_shape,
    shape_of,
    spliced,
)

MOVES_ELEMENTS: dict[str, Any] = {"keeps_float16": True, "is_homogeneous": True}
# Those of a primitive whose result is made of its first input's elements.
CARRIES_FIRST: dict[str, Any] = {**MOVES_ELEMENTS, "carries": slice(1), "is_linear": True}


@primitive(
    Kind.VIEW,
    grad=lambda g, y, x, shape: [reshaped(g, x.shape)],
    reference=lambda xp, x, shape: x.reshape(shape),
    **CARRIES_FIRST,
)
def reshape(x: Variable, *, shape: Shape) -> TensorType:
    """The same elements, in the same order, under another shape."""
    require_equal(product(x.shape), product(shape_of(shape)), "the numbers of elements differ")
    return TensorType(x.dtype, shape)


def reshaped(x: Variable, shape: Shape) -> Variable:
    """`reshape`, if there is anything to change."""
    return x if x.shape == shape else reshape(x, shape=shape)


def _transpose_back(g: Variable, y: Variable, x: Variable, perm: tuple[int, ...]) -> list[Variable]:
    return [transpose(g, perm=sorted(range(x.ndim), key=axes_of(perm, x.ndim).__getitem__))]


@primitive(
    Kind.VIEW,
    grad=_transpose_back,
    reference=lambda xp, x, perm: x.transpose(perm),
    **CARRIES_FIRST,
)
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


@primitive(
    Kind.VIEW,
    grad=lambda g, y, x, shape: [g],
    reference=lambda xp, x, shape: xp.broadcast_to(x, shape),
    **CARRIES_FIRST,
)
def broadcast_to(x: Variable, *, shape: Shape) -> TensorType:
    """`x` repeated along new leading axes and those of size 1."""
    same_shape(broadcast(shape_of(shape), x.shape), shape, "it does not broadcast to the shape")
    return TensorType(x.dtype, shape)


def _windows_gradient(
    g: Variable, y: Variable, x: Variable, size: int, **attrs: int
) -> list[Variable]:
    return [overlap_add(g, length=x.shape[attrs["axis"]], name=None, **attrs)]


def _taps(
    shape: Sequence[int], axis: int, size: int, stride: int, dilation: int
) -> list[tuple[slice, ...]]:
    """For each position within a window, the subscript that gives it for all windows."""
    axis, reach = axis % len(shape), shape[axis] - (size - 1) * dilation
    stride = min(stride, reach)  # CuPy takes none past 64 bits.
    return [
        along(axis, slice(at, at + reach, stride)) for at in range(0, size * dilation, dilation)
    ]


def _stacked(xp: Any, x: Array, **window: int) -> Array:
    return xp.stack([x[tap] for tap in _taps(x.shape, **window)], axis=-1)


def _overlapped(xp: Any, x: Array, axis: int, length: int, stride: int, dilation: int) -> Array:
    shape = list(x.shape[:-1])
    shape[axis] = length
    out = xp.zeros(shape, x.dtype)
    for position, tap in enumerate(_taps(shape, axis, x.shape[-1], stride, dilation)):
        out[tap] += x[..., position]
    return out


@primitive(Kind.VIEW, grad=_windows_gradient, reference=_stacked, **CARRIES_FIRST)
def windows(x: Variable, *, axis: int, size: int, stride: int = 1, dilation: int = 1) -> TensorType:
    """Sliding windows: `axis` counts them, and a new last axis runs within each."""
    return TensorType(
        x.dtype, _window_shape(x.shape, axis_of(axis, x.ndim), size, stride, dilation)
    )


@primitive(
    Kind.OTHER,
    reference=_overlapped,
    is_linear=True,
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

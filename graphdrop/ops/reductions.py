"""Means, norms and the positions of extremes, built on the reducing primitives."""

from __future__ import annotations

import math
from typing import Any

from graphdrop.base.arguments import number
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import BOOLS, axes_of, axis_of, common_dtype
from graphdrop.ops.elementwise import ON_FLOATS, isnan
from graphdrop.ops.primitives.reductions import (
    Axes,
    reduce_max,
    reduce_min,
    reduce_sum,
    reduced_shape,
)
from graphdrop.ops.primitives.scalar import sign, sqrt, where
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.primitives.views import reshaped


@op(is_homogeneous=True, **ON_FLOATS)
def reduce_mean(x: Variable, *, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """The mean over the axes `dim`, or over all."""
    count = product(x.shape[axis] for axis in axes_of(dim, x.ndim))
    return reduce_sum(x, dim=dim, keep_dim=keep_dim) / count


@op(is_homogeneous=True, **ON_FLOATS)
def mean(x: Variable) -> Variable:
    """The mean of all elements, with shape ()."""
    return reduce_mean(x)


def _norm_gradient(g: Variable, y: Variable, x: Variable, p: float, dim: Axes, **_: Any) -> Any:
    shape = reduced_shape(x.shape, dim)
    norm = reshaped(y, shape)
    ratio = where(norm == 0, 0, x / norm)
    return [reshaped(g, shape) * (ratio if p == 2 else sign(ratio) * abs(ratio) ** (p - 1))]


@op(grad=_norm_gradient, is_homogeneous=True, **ON_FLOATS)
def reduce_norm(
    x: Variable, *, p: float = 2.0, dim: Axes = None, keep_dim: bool = False
) -> Variable:
    """The p-norm over the axes `dim`, for a finite p above 1. Its gradient at 0 is 0."""
    if not 1 < number("p", p) < math.inf:
        raise ValueError(f"p must be finite and above 1, got {p}")
    return reduce_sum((x if p == 2 else abs(x)) ** p, dim=dim, keep_dim=keep_dim) ** (1 / p)


@op(grad=lambda g, y, x: [where(y == 0, 0, g / (2 * y))], **ON_FLOATS)
def root_of_squares(x: Variable) -> Variable:
    """The square root of a sum of squares, such as a variance. Its gradient at 0 is 0."""
    return sqrt(x)


@op
def reduce_any(x: Variable, *, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """Whether any entry is true."""
    common_dtype(BOOLS, x)
    return reduce_max(x, dim=dim, keep_dim=keep_dim, allow_empty=True)


@op
def reduce_all(x: Variable, *, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """Whether every entry is true."""
    common_dtype(BOOLS, x)
    return reduce_min(x, dim=dim, keep_dim=keep_dim, allow_empty=True)


def _first_position(x: Variable, peak: Variable, axis: int) -> Variable:
    axis = axis_of(axis, x.ndim)
    positions = iota(shape=x.shape, axis=axis)
    return reduce_min(where((x == peak) | isnan(x), positions, x.shape[axis]), dim=axis)


@op
def argmax(x: Variable, *, axis: int = 0) -> Variable:
    """The position of the first largest entry along `axis`, or of the first NaN."""
    return _first_position(x, reduce_max(x, dim=axis, keep_dim=True), axis)


@op
def argmin(x: Variable, *, axis: int = 0) -> Variable:
    """The position of the first smallest entry along `axis`, or of the first NaN."""
    return _first_position(x, reduce_min(x, dim=axis, keep_dim=True), axis)


def _first_peak_gradient(g: Variable, y: Variable, x: Variable, dim: Axes, **_: Any) -> Any:
    axes, shape = sorted(axes_of(dim, x.ndim)), reduced_shape(x.shape, dim)
    outline = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    count = product(outline)
    position = reshaped(iota(shape=(count,)), outline)
    is_peak = (x == reshaped(y, shape)) | isnan(x)
    first = reduce_min(where(is_peak, position, count), dim=axes, keep_dim=True)
    return [where(position == first, reshaped(g, shape), 0)]


@op(grad=_first_peak_gradient, is_homogeneous=True)
def reduce_first_max(x: Variable, *, dim: Axes = None, keep_dim: bool = False) -> Variable:
    """`reduce_max`, except that among ties the first takes the whole gradient."""
    return reduce_max(x, dim=dim, keep_dim=keep_dim)

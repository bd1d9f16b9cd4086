"""Primitives that fold axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphdrop.base.arguments import flag
from graphdrop.ir.definition import Gradient, require_at_least
from graphdrop.ir.primitive import Kind, Primitive, primitive
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import Array, DType, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, NUMBERS, axes_of, common_dtype
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.scalar import add, maximum, minimum, multiply, where
from graphdrop.ops.primitives.views import broadcast_to, reshaped

Axes = int | tuple[int, ...] | None


def reduced_shape(shape: Shape, dim: Axes, keep_dim: bool = True) -> Shape:
    axes = axes_of(dim, len(shape))
    if flag("keep_dim", keep_dim):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _sum_gradient(g: Variable, y: Variable, x: Variable, dim: Axes, **_: Any) -> list[Variable]:
    return [broadcast_to(reshaped(g, reduced_shape(x.shape, dim)) if g.ndim else g, shape=x.shape)]


def _peak_gradient(g: Variable, y: Variable, x: Variable, dim: Axes, **_: Any) -> list[Variable]:
    """Ties share the gradient equally."""
    shape = reduced_shape(x.shape, dim)
    is_peak = x == reshaped(y, shape)
    ties = reduce_sum(is_peak.astype(widened(g).dtype), dim=dim, keep_dim=True)
    return [where(is_peak, reshaped(g, shape) / ties, 0)]


def _peak_type(x: Variable, dim: Axes, keep_dim: bool, allow_empty: bool) -> TensorType:
    if not flag("allow_empty", allow_empty):
        for axis in axes_of(dim, x.ndim):
            require_at_least(x.shape[axis], 1, "an empty axis has no largest or smallest entry")
    return TensorType(common_dtype(ANY, x), reduced_shape(x.shape, dim, keep_dim))


def identity_of(combiner: Primitive, dtype: DType) -> bool | int | float:
    """What folding nothing with `combiner` gives."""
    if combiner in (add, multiply):
        return int(combiner is multiply)
    is_low = {maximum: True, minimum: False}[combiner]
    if dtype.kind == "i":
        return int(np.iinfo(dtype).min if is_low else np.iinfo(dtype).max)
    return not is_low if dtype.kind == "b" else float("-inf" if is_low else "inf")


def _reduction(
    combiner: Primitive, grad: Gradient, **traits: Any
) -> Callable[[Callable[..., Any]], Primitive]:
    def reference(xp: Any, x: Array, dim: Axes, keep_dim: bool, **_: Any) -> Array:
        axes = axes_of(dim, x.ndim)
        if combiner is add:
            dtype = np.float64 if x.dtype.kind == "f" else x.dtype
            return x.sum(axis=axes, dtype=dtype, keepdims=keep_dim)
        if x.size == 0:
            shape = reduced_shape(x.shape, dim, keep_dim)
            return xp.full(shape, identity_of(combiner, x.dtype), x.dtype)
        return {maximum: x.max, minimum: x.min}[combiner](axis=axes, keepdims=keep_dim)

    traits |= {"combiner": combiner, "is_homogeneous": True}
    return primitive(Kind.REDUCTION, grad=grad, reference=reference, **traits)


@_reduction(add, _sum_gradient, is_linear=True)
def reduce_sum(x: Variable, *, dim: Axes = None, keep_dim: bool = False) -> TensorType:
    """The sum over the axes `dim`, or over all."""
    return TensorType(common_dtype(NUMBERS, x), reduced_shape(x.shape, dim, keep_dim))


@_reduction(maximum, _peak_gradient)
def reduce_max(
    x: Variable, *, dim: Axes = None, keep_dim: bool = False, allow_empty: bool = False
) -> TensorType:
    """The largest entry, or NaN if there is one. That of nothing is the dtype's lowest value."""
    return _peak_type(x, dim, keep_dim, allow_empty)


@_reduction(minimum, _peak_gradient)
def reduce_min(
    x: Variable, *, dim: Axes = None, keep_dim: bool = False, allow_empty: bool = False
) -> TensorType:
    """The smallest entry, or NaN if there is one. That of nothing is the dtype's highest value."""
    return _peak_type(x, dim, keep_dim, allow_empty)

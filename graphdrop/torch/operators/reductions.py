"""Operators along whole axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Dim, product
from graphdrop.ir.types import BOOL, INT32, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.normalization import moments
from graphdrop.ops.padding import padded
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.ops.promotion import as_variable
from graphdrop.torch.operators.table import Result, reads


def _axes(x: Variable, given: int | Sequence[int] | None) -> list[int]:
    """None and the empty list both mean all. A scalar allows the axes 0 and -1."""
    listed = [given] if isinstance(given, int) else given
    return [axis % x.ndim for axis in listed] if listed and x.ndim else list(range(x.ndim))


def _reduce(
    reduction: OpDef, result: Result, x: Variable, axes: Any = None, keep: bool = False
) -> Variable:
    if axes == [] and reduction in (ops.reduce_any, ops.reduce_all):  # For these it means none.
        return x
    return reduction(x.astype(result.dtype), dim=_axes(x, axes), keep_dim=keep)


for _names, _reduction in {
    "sum": ops.reduce_sum,
    "mean": ops.reduce_mean,
    "amax max.default": ops.reduce_max,
    "amin min.default": ops.reduce_min,
    "any": ops.reduce_any,
    "all": ops.reduce_all,
}.items():
    reads(_names)(partial(_reduce, _reduction))


@reads("prod")
def _prod(result: Result, x: Variable, axis: int | None = None, keep: bool = False) -> Variable:
    x, axis = (_flat(x), 0) if axis is None or not x.ndim else (x, axis)
    places = ops.fill_constant(shape=(x.shape[axis],), dtype="int64", value=0)
    return ops.segment_reduce(x.astype(result.dtype), places, length=1, axis=axis, reduction="mul")


def _flat(x: Variable) -> Variable:
    return reshaped(x, (product(x.shape),))


def _numbers(x: Variable) -> Variable:
    return reshaped(x.astype(INT32) if x.dtype == BOOL else x, x.shape or (1,))


def _position(find: OpDef, result: Result, x: Variable, axis: int | None, keep: bool) -> Variable:
    return find(_numbers(x if axis is not None else _flat(x)), axis=axis or 0)


def _extreme(find: OpDef, result: Result, x: Variable, axis: int, keep: bool) -> list[Variable]:
    """Of ties, the first takes the whole gradient."""
    x = _numbers(x)
    peak = partial(ops.reduce_first_max, dim=axis, keep_dim=keep)
    return [peak(x) if find is ops.argmax else -peak(-x), find(x, axis=axis)]


reads("argmax")(partial(_position, ops.argmax))
reads("argmin")(partial(_position, ops.argmin))
reads("max.dim")(partial(_extreme, ops.argmax))
reads("min.dim")(partial(_extreme, ops.argmin))


@reads("topk")
def _topk(result: Result, x: Variable, k: Dim, axis: int, largest: bool, _: bool) -> Any:
    return ops.topk.apply(_numbers(x), k=k, axis=axis, largest=largest)


@reads("sort.default sort.stable")
def _sort(result: Result, x: Variable, dim: int, descending: bool, stable: Any = None) -> Any:
    return _topk(result, x, _numbers(x).shape[dim], dim, descending, True)


@reads("cumsum")
def _cumsum(result: Result, x: Variable, axis: int) -> Variable:
    return ops.cumsum(_numbers(x.astype(result.dtype)), axis=axis)


@reads("cumprod")
def _cumprod(result: Result, x: Variable, axis: int) -> Variable:
    """Hillis and Steele's scan: each pass doubles the factors that an entry holds."""
    x = moved_axis(_numbers(x.astype(result.dtype)), axis, -1)
    if not isinstance(length := x.shape[-1], int):
        raise ValueError("its axis must have a fixed size")
    for reach in (1 << power for power in range(max(length - 1, 0).bit_length())):
        x = x * padded(x[..., :-reach], {x.ndim - 1: (reach, 0)}, 1)
    return moved_axis(x, -1, axis)


@reads("kthvalue")
def _kthvalue(result: Result, x: Variable, k: Dim, axis: int, keep: bool) -> list[Variable]:
    ranked = _topk(result, x, k, axis, False, True)
    return [ops.slice(y, axes=[axis], starts=[-1], ends=[None]) for y in ranked]


@reads("median")
def _median(result: Result, x: Variable, axis: int | None = None, keep: bool = False) -> Any:
    """The lower of the middle two."""
    if axis is None:
        return _median(result, _flat(x), 0)[0]
    middle, position = _kthvalue(result, x, (_numbers(x).shape[axis] + 1) // 2, axis, keep)
    has_nan = ops.reduce_any(ops.isnan(_numbers(x)), dim=axis, keep_dim=True)
    return ops.where(has_nan, math.nan, middle), position


@reads("searchsorted")
def _searchsorted(
    result: Result, bounds: Variable, x: Any, right: bool, side: Any, sorter: Any, **_: Any
) -> Variable:
    """Counting the bounds below each value does not need them in order."""
    bounds, x = bounds if bounds.ndim == 1 else bounds[..., None, :], as_variable(x)[..., None]
    is_past = bounds > x if right or side == "right" else bounds >= x
    return ops.reduce_sum((~is_past).astype(INT64), dim=-1)


@reads("var_mean.correction")
def _var_mean(result: Result, x: Variable, axes: Any, correction: Any, keepdim: bool) -> Any:
    axes = _axes(x, axes)
    mean, variance = moments(x, axes)
    count = as_variable(product(x.shape[axis] for axis in axes), INT64)
    if correction != 0:
        freedom = ops.maximum(count - (1 if correction is None else correction), 0)
        variance = variance * (count / freedom).astype(x.dtype)
    return variance, mean


@reads("var.correction")
def _var(*args: Any, **kwargs: Any) -> Any:
    return _var_mean(*args, **kwargs)[0]


@reads("std.correction")
def _std(*args: Any, **kwargs: Any) -> Variable:
    return ops.root_of_squares(_var(*args, **kwargs))


@reads("linalg_vector_norm")
def _norm(result: Result, x: Variable, p: float, axes: Any, keep: bool) -> Variable:
    x, over = x.astype(result.dtype), {"dim": _axes(x, axes), "keep_dim": keep}
    if 1 < p < math.inf:
        return ops.reduce_norm(x, p=p, name=None, **over)
    if math.isinf(p):
        return (ops.reduce_max if p > 0 else ops.reduce_min)(abs(x), name=None, **over)
    terms = (x != 0).astype(x.dtype) if p == 0 else abs(x) if p == 1 else abs(x) ** p
    total = ops.reduce_sum(terms, name=None, **over)
    return total if p in (0, 1) else total ** (1 / p)


@reads("_cdist_forward")
def _cdist(result: Result, x: Variable, y: Variable, p: float, _: Any) -> Variable:
    return _norm(result, x[..., :, None, :] - y[..., None, :, :], p, -1, False)


def _softmax(function: OpDef, result: Result, x: Variable, axis: int, *_: Any) -> Variable:
    x = _numbers(x.astype(result.dtype))
    return function(x, axis=-1 if axis == x.ndim - 1 else axis)


reads("_softmax")(partial(_softmax, ops.softmax))
reads("_log_softmax")(partial(_softmax, ops.log_softmax))

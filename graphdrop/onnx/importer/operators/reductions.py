"""Operators that reduce or accumulate along axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.ir.sizes import product
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node, filled, positions, reads
from graphdrop.ops.checks import along, axes_of, axis_of
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.reductions import reduced_shape
from graphdrop.ops.primitives.views import reshaped


def _product(x: Variable, *, dim: tuple[int, ...], keep_dim: bool = False) -> Variable:
    """Multiplies halves together, which is exact for integers and right at zero for gradients."""
    result_shape = reduced_shape(x.shape, dim, keep_dim)
    kept = [axis for axis in range(x.ndim) if axis not in dim]
    count = product(x.shape[axis] for axis in dim)
    if count == 0:
        return filled(result_shape, x.dtype, 1)
    x = reshaped(ops.transpose(x, perm=[*dim, *kept]), (count, *result_shape))
    if not isinstance(count, int):  # All the factors make one segment.
        products = ops.segment_reduce(x, filled((count,), INT64, 0), length=1, reduction="mul")
        return reshaped(products, result_shape)
    while count > 1:
        half, odd = divmod(count, 2)
        pairs = x[:half] * x[half : 2 * half]
        x, count = ops.concat(pairs, x[-1:]) if odd else pairs, half + odd
    return reshaped(x, result_shape)


def _log_sum_exp(x: Variable, *, dim: tuple[int, ...], keep_dim: bool) -> Variable:
    peak = ops.stop_gradient(ops.reduce_max(x, dim=dim, keep_dim=True, allow_empty=True))
    peak = ops.where(abs(peak) < float("inf"), peak, 0)
    total = ops.log(ops.reduce_sum(ops.exp(x - peak), dim=dim, keep_dim=True)) + peak
    return reshaped(total, reduced_shape(x.shape, dim, keep_dim))


_SINGLE: dict[str, Callable[..., Variable]] = {
    "ReduceSum": ops.reduce_sum,
    "ReduceMean": ops.reduce_mean,
    "ReduceL2": ops.reduce_norm,
    "ReduceMax": partial(ops.reduce_max, allow_empty=True),
    "ReduceMin": partial(ops.reduce_min, allow_empty=True),
}
_COMPOSED: dict[str, Callable[..., Variable]] = {
    "ReduceProd": _product,
    "ReduceL1": lambda x, **over: ops.reduce_sum(abs(x), **over),
    "ReduceSumSquare": lambda x, **over: ops.reduce_sum(x * x, **over),
    "ReduceLogSum": lambda x, **over: ops.log(ops.reduce_sum(x, **over)),
    "ReduceLogSumExp": _log_sum_exp,
}


@reads(*_SINGLE, *_COMPOSED)
def _reduce(
    node: Node,
    x: Variable,
    axes: Variable | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Variable:
    dim = axes_of(node.optional(axes) or ([] if noop_with_empty_axes else None), x.ndim)
    over: dict[str, Any] = {"dim": dim, "keep_dim": bool(keepdims)}
    if node.kind in _SINGLE:
        return _SINGLE[node.kind](x, **over).astype(x.dtype)
    return _COMPOSED[node.kind](widened(x), **over).astype(x.dtype)


@reads("ArgMax", "ArgMin")
def _arg_extreme(
    node: Node, x: Variable, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Variable:
    axis, first = axis_of(axis, x.ndim), ops.argmax if node.kind == "ArgMax" else ops.argmin
    if select_last_index:
        backward = x[along(axis, slice(None, None, -1))]
        index = x.shape[axis] - 1 - first(backward, axis=axis)
    else:
        index = first(x, axis=axis)
    return reshaped(index, reduced_shape(x.shape, axis, bool(keepdims)))


@reads("Hardmax")
def _hardmax(node: Node, x: Variable, *, axis: int = -1) -> Variable:
    first = reshaped(ops.argmax(x, axis=axis), reduced_shape(x.shape, axis))
    return (positions(x.shape, axis_of(axis, x.ndim)) == first).astype(x.dtype)


@reads("CumSum")
def _cumulative_sum(
    node: Node, x: Variable, axis: Variable, *, exclusive: int = 0, reverse: int = 0
) -> Variable:
    (summed,) = axes_of(node.numbers(axis), x.ndim)
    return ops.cumsum(x, axis=summed, exclusive=bool(exclusive), reverse=bool(reverse))


@reads("TopK")
def _top_k(
    node: Node, x: Variable, k: Variable, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Variable, ...]:
    """Any order will do where the node does not ask for it `sorted`."""
    (count,) = node.sizes(k)
    return ops.topk.apply(x, k=count, axis=axis, largest=bool(largest))

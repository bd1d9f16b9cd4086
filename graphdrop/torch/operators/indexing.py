"""Operators that read or write at indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.ir.sizes import Shape, Size, product
from graphdrop.ir.types import BOOL, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import broadcast
from graphdrop.ops.indexing import from_front
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.primitives.reductions import identity_of
from graphdrop.ops.primitives.views import reshaped
from graphdrop.torch.operators.table import Result, reads, stretched

Indices = Sequence[Variable | None]

_REDUCTIONS = {"sum": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


@reads("embedding")
def _embedding(
    result: Result, table: Variable, ids: Variable, padding: int, scales: bool, is_sparse: bool
) -> Variable:
    if scales:
        raise ValueError("scale_grad_by_freq is not supported")
    rows = ops.embedding(table, ids)
    if padding < 0 or table.kind == "state":
        return rows
    # PyTorch gives the padding's row as it is stored, which need not be zeros.
    return ops.where(ids[..., None] == padding, ops.stop_gradient(rows), rows)


@reads("embedding_bag")
def _embedding_bag(
    result: Result, table: Variable, ids: Variable, starts: Variable, *settings: Any
) -> list[Variable]:
    scales, mode, is_sparse, weights, _, *padding = settings
    rows = _embedding(result, table, ids, -1, scales, is_sparse)
    rows = rows if weights is None else rows * weights[:, None]
    # A row is in the last bag that has started. Padding goes to one more bag, which is cut off.
    count, ones = result.shape[0], ops.fill_constant(shape=starts.shape, dtype="int64", value=1)
    bags = ops.cumsum(ops.segment_reduce(ones, starts, length=ids.shape[0] + 1))[:-1] - 1
    if padding and padding[0] is not None:
        bags = ops.where(ids == padding[0] % table.shape[0], count, bags)

    def by_bag(x: Variable, reduction: str) -> Variable:
        reduced = ops.segment_reduce(x, bags, length=count + 1, reduction=reduction)
        return reshaped(reduced[:count], (count, x.shape[1]))

    sizes = by_bag(stretched(1, (*ids.shape, 1)), "add")
    y = by_bag(rows, "max" if mode == 2 else "add")
    return [ops.where(sizes > 0, y / ops.maximum(sizes, 1).astype(y.dtype) if mode == 1 else y, 0)]


@reads("masked_scatter")
def _masked_scatter(result: Result, x: Variable, mask: Variable, source: Variable) -> Variable:
    mask = stretched(mask, result.shape)
    flat_mask, source = (reshaped(y, (product(y.shape),)) for y in (mask, source))
    turns = ops.maximum(ops.cumsum(flat_mask.astype(INT64)) - 1, 0)
    return ops.where(mask, reshaped(ops.gather(source, turns), result.shape), x)


@reads("index_select")
def _index_select(result: Result, x: Variable, axis: int, index: Variable) -> Variable:
    return ops.gather(_with_an_axis(x), index, axis=axis)


@reads("gather")
def _gather(result: Result, x: Variable, axis: int, index: Variable, **_: Any) -> Variable:
    return ops.gather_elements(_with_an_axis(x), _with_an_axis(index), axis=axis)


def _with_an_axis(x: Variable) -> Variable:
    return reshaped(x, x.shape or (1,))


class _Points:
    """NumPy's advanced indexing, as points on the first axes of a transposed tensor."""

    def __init__(self, x: Variable, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.order = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        shape = broadcast(*(index.shape for index in given.values()))
        coordinates = (stretched(index.astype(INT64), shape)[..., None] for index in given.values())
        self.points = ops.concat(*coordinates, axis=-1)
        self.table = _permuted(x, self.order)
        self.shape: Shape = (*shape, *self.table.shape[len(given) :])
        # The result has the points' axes in place of the indexed ones, if those are neighbours.
        before = min(given) if max(given) - min(given) < len(given) else 0
        axes = list(range(len(self.shape)))
        self.result_order = axes[len(shape) :][:before] + axes[: len(shape)]
        self.result_order += axes[len(shape) + before :]


def _permuted(x: Variable, order: Sequence[int]) -> Variable:
    return x if list(order) == sorted(order) else ops.transpose(x, perm=order)


@reads("index.Tensor _unsafe_index")
def _index(result: Result, x: Variable, indices: Indices) -> Variable:
    (axis, index), *others = [pair for pair in enumerate(indices) if pair[1] is not None]
    if not others and index is not None:
        return ops.gather(x, from_front(index, x.shape[axis]), axis=axis)
    found = _Points(x, indices)
    if axis == 0 and _counts_rows(index, x, found.points):
        return ops.gather_nd(found.table, found.points[..., 1:], batch_dims=1)
    return _permuted(ops.gather_nd(found.table, found.points), found.result_order)


def _counts_rows(index: Any, x: Variable, points: Variable) -> bool:
    """In `x[arange(batch), i]` each row reads itself, so the batch can still be cut anywhere."""
    rows, is_first = index.shape[:1], index.ndim == points.ndim - 1 and set(index.shape[1:]) <= {1}
    while (op := index.producer) and op.definition is ops.reshape:
        index = op.inputs[0]
    is_range = (
        op and op.definition is ops.arange and (op.attrs["start"], op.attrs["step"]) == (0, 1)
    )
    are_batches = all(isinstance(size, Size) and size.name for size in (*rows, x.shape[0]))
    return bool(is_first and is_range and are_batches)


@reads("index_put _unsafe_index_put")
def _index_put(
    result: Result, x: Variable, indices: Indices, values: Variable, accumulate: bool
) -> Variable:
    values = values.astype(x.dtype)
    (axis, mask), *others = [pair for pair in enumerate(indices) if pair[1] is not None]
    if not others and mask is not None and mask.dtype == BOOL:
        trailing = x.ndim - axis - mask.ndim
        if set(values.shape[: max(values.ndim - trailing, 0)]) - {1}:
            raise ValueError("how many values it writes depends on a mask's values")
        mask = reshaped(mask, mask.shape + (1,) * trailing)
        return ops.where(mask, x + values if accumulate else values, x)
    found = _Points(x, indices)
    values = stretched(values, tuple(found.shape[axis] for axis in found.result_order))
    updates = _permuted(values, np.argsort(found.result_order).tolist())
    y = ops.scatter_nd(
        found.table, found.points, updates, reduction="add" if accumulate else "last"
    )
    return _permuted(y, np.argsort(found.order).tolist())


@reads("scatter")
def _scatter(
    result: Result, x: Variable, axis: int, index: Variable, source: Any, reduce: str = "last"
) -> Variable:
    x, index = _with_an_axis(x), _with_an_axis(index)
    if isinstance(source, Variable) and source.ndim and source.shape != index.shape:
        source = source[tuple(slice(size) for size in index.shape)]
    updates = result._replace(shape=index.shape).filled(source)
    reduction = _REDUCTIONS.get(reduce, reduce)
    return ops.scatter_elements(x, index, updates, axis=axis, reduction=reduction)


reads("scatter_add")(partial(_scatter, reduce="add"))


@reads("scatter_reduce")
def _scatter_reduce(
    result: Result,
    x: Variable,
    axis: int,
    index: Variable,
    source: Variable,
    reduce: str,
    include_self: bool,
) -> Variable:
    if include_self:
        return _scatter(result, x, axis, index, source, reduce)
    reduction = "add" if reduce == "mean" else _REDUCTIONS[reduce]
    blank = result.filled(identity_of(COMBINERS[reduction], x.dtype))
    y = _scatter(result, blank, axis, index, source, reduction)
    counts = _scatter(result, result.filled(0), axis, index, 1, "add")
    if reduce == "mean":
        y = (ops.divide if x.dtype.kind == "f" else ops.floor_divide)(y, ops.maximum(counts, 1))
    return ops.where(counts > 0, y, x)

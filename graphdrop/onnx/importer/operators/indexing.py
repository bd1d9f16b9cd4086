"""Operators that read or write at positions given by a tensor. Negative ones count from the end."""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop import ops
from graphdrop.ir.sizes import Dim, Shape, product
from graphdrop.ir.types import BOOL, INT32, INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node, filled, positions, reads, supported
from graphdrop.onnx.importer.operators.reductions import reduce_product
from graphdrop.ops.checks import axis_of, same_shape, spliced
from graphdrop.ops.primitives.views import reshaped


@reads("Gather")
def _gather(node: Node, x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    position = node.scalar(index) if index.ndim == 0 else None  # Then it is only a view.
    return x[(slice(None),) * axis_of(axis, x.ndim) + (index if position is None else position,)]


@reads("GatherElements")
def _gather_elements(node: Node, x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    return ops.gather(reshaped(x, (product(x.shape),)), _element_offsets(x.shape, index, axis))


@reads("GatherND")
def _gather_nd(node: Node, x: Variable, index: Variable, *, batch_dims: int = 0) -> Variable:
    return ops.gather(*_rows_and_offsets(x, index, batch_dims))


@reads("ScatterElements")
def _scatter_elements(
    node: Node,
    x: Variable,
    index: Variable,
    updates: Variable,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Variable:
    flat, offsets = reshaped(x, (product(x.shape),)), _element_offsets(x.shape, index, axis)
    return reshaped(_scattered(flat, offsets, updates, reduction), x.shape)


@reads("ScatterND")
def _scatter_nd(
    node: Node, x: Variable, index: Variable, updates: Variable, *, reduction: str = "none"
) -> Variable:
    return reshaped(_scattered(*_rows_and_offsets(x, index, 0), updates, reduction), x.shape)


@reads("OneHot")
def _one_hot(
    node: Node, index: Variable, depth: Variable, values: Variable, *, axis: int = -1
) -> Variable:
    (count,), axis = node.sizes(depth), axis_of(axis, index.ndim + 1)
    index = index.astype(INT64)[(slice(None),) * axis + (None,)]
    classes = positions(spliced(index.shape, axis, count), axis)
    return ops.where(classes == ops.where(index < 0, index + count, index), values[1], values[0])


def _offsets(shape: Shape, coordinates: Sequence[Variable]) -> Variable:
    """The row-major position of each point, whose coordinates are checked against `shape`."""
    offset = filled((), INT64, 0)
    for size, index in zip(shape, coordinates, strict=True):
        index = ops.check_range(index.astype(INT64), low=-size, high=size - 1, what="index")
        offset = offset * size + ops.where(index < 0, index + size, index)
    return offset


def _element_offsets(shape: Shape, index: Variable, axis: int) -> Variable:
    coordinates = [positions(index.shape, i) for i in range(index.ndim)]
    coordinates[axis_of(axis, index.ndim)] = index
    return _offsets(shape, coordinates)


def _rows_and_offsets(x: Variable, index: Variable, batch_axes: int) -> tuple[Variable, Variable]:
    """`x` with the axes that the points in `index` address as one, and each point's row in it."""
    *points, depth = index.shape
    if not isinstance(depth, int) or not 0 <= batch_axes <= x.ndim - depth:
        raise ValueError(f"points of {depth} coordinates do not fit {x.type}")
    same_shape(x.shape[:batch_axes], index.shape[:batch_axes], "the batch axes differ")
    coordinates = [positions(tuple(points), axis) for axis in range(batch_axes)]
    coordinates += [index[..., i] for i in range(depth)]
    outer, inner = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    offsets = ops.broadcast_to(_offsets(outer, coordinates), shape=points)
    return reshaped(x, (product(outer), *inner)), offsets


def _scattered(rows: Variable, offsets: Variable, updates: Variable, reduction: str) -> Variable:
    supported("reduction", reduction, "none", "add", "mean", "mul", "max", "min")
    length, inner = rows.shape[0], rows.shape[1:]
    same_shape(updates.shape, offsets.shape + inner, "the updates do not match the indices")
    count = product(offsets.shape)
    offsets, updates = reshaped(offsets, (count,)), reshaped(updates, (count, *inner))
    if reduction in ("mul", "max", "min"):
        return _combined(rows, offsets, updates, reduction)
    if reduction == "none":
        return _replaced(rows, offsets, updates)
    total = rows + ops.scatter_add(updates, offsets, axis=0, length=length)
    if reduction == "add":
        return total
    terms = (1 + _hits(offsets, length, rows.ndim)).astype(rows.dtype)
    return total / terms if rows.dtype.kind == "f" else total // terms


def _hits(offsets: Variable, length: Dim, rank: int) -> Variable:
    hits = ops.scatter_add(filled(offsets.shape, INT32, 1), offsets, axis=0, length=length)
    return reshaped(hits, (length,) + (1,) * (rank - 1))


def _replaced(rows: Variable, offsets: Variable, updates: Variable) -> Variable:
    """The standard forbids writing to one place twice, so that fails the run."""
    hits = _hits(offsets, rows.shape[0], rows.ndim)
    hits = ops.check_range(hits, low=0, high=1, what="the number of updates to one place")
    numbers = updates.astype(INT32) if updates.dtype == BOOL else updates
    new = ops.scatter_add(numbers, offsets, axis=0, length=rows.shape[0])
    return ops.where(hits > 0, new.astype(rows.dtype), rows)


def _combined(rows: Variable, offsets: Variable, updates: Variable, reduction: str) -> Variable:
    """Only sums have a primitive, so here every row looks at every update: quadratic time."""
    pairs = (updates.shape[0], *rows.shape)
    is_hit = reshaped(offsets, offsets.shape + (1,) * rows.ndim) == positions(pairs, 1)
    if reduction == "mul":
        return rows * reduce_product(ops.where(is_hit, updates[:, None], 1), dim=(0,))
    candidates = ops.concat(rows[None], ops.where(is_hit, updates[:, None], rows))
    return (ops.reduce_max if reduction == "max" else ops.reduce_min)(candidates, dim=0)

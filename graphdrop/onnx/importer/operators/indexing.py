"""Operators that read or write at positions given by a tensor. Negative ones count from the end."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node, positions, reads, supported
from graphdrop.ops.checks import along, axis_of, spliced


@reads("Gather")
def _gather(node: Node, x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    position = node.scalar(index) if index.ndim == 0 else None  # Then it is only a view.
    return x[along(axis_of(axis, x.ndim), index if position is None else position)]


@reads("GatherElements")
def _gather_elements(node: Node, x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    return ops.gather_elements(x, index, axis=axis)


@reads("GatherND")
def _gather_nd(node: Node, x: Variable, index: Variable, *, batch_dims: int = 0) -> Variable:
    return ops.gather_nd(x, index, batch_dims=batch_dims)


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
    return ops.scatter_elements(x, index, updates, axis=axis, reduction=_reduction(reduction))


@reads("ScatterND")
def _scatter_nd(
    node: Node, x: Variable, index: Variable, updates: Variable, *, reduction: str = "none"
) -> Variable:
    return ops.scatter_nd(x, index, updates, reduction=_reduction(reduction))


@reads("OneHot")
def _one_hot(
    node: Node, index: Variable, depth: Variable, values: Variable, *, axis: int = -1
) -> Variable:
    (count,), axis = node.sizes(depth), axis_of(axis, index.ndim + 1)
    index = index.astype(INT64)[along(axis, None)]
    classes = positions(spliced(index.shape, axis, count), axis)
    return ops.where(classes == ops.where(index < 0, index + count, index), values[1], values[0])


def _reduction(name: str) -> str:
    return str(supported("reduction", name, "none", "add", "mean", "mul", "max", "min"))

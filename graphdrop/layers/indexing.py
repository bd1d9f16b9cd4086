"""Reading and writing at indices, and finding them. A negative index counts from the end."""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop import ops
from graphdrop.base.arguments import choice, flag
from graphdrop.base.errors import ShapeError
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer, without_unit_axis
from graphdrop.layers.tensors import fill_constant, zeros_like
from graphdrop.ops.checks import axis_of, spliced
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import as_variable

# Paddle's names for the reductions.
_REDUCTIONS = {"assign": "last", "add": "add", "mul": "mul", "multiply": "mul", "mean": "mean"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """`input[point]` for each point, whose coordinates lie along the last axis of `index`."""
    return ops.gather_nd(input, index, name=name)


def scatter(
    input: Variable,
    index: Variable,
    updates: Variable,
    name: str | None = None,
    overwrite: bool = True,
) -> Variable:
    """`input`, with `updates` in place of its rows at `index`.

    Of several updates to one row the last wins or, without `overwrite`, their sum replaces it.
    """
    with layer("scatter", input, index, updates):
        if (rows := without_unit_axis(index)).ndim != 1:
            raise ShapeError(f"the index must be a vector or a column, got {index!r}")
        points = reshaped(rows, (*rows.shape, 1))
        if flag("overwrite", overwrite):
            return ops.scatter_nd(input, points, updates, reduction="last", name=name)
        cleared = ops.scatter_nd(input, points, zeros_like(updates), reduction="last")
        return scatter_nd_add(cleared, points, updates, name)


def scatter_nd_add(
    ref: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """`ref`, with `updates` added at the points that `gather_nd` would read."""
    return ops.scatter_nd(ref, index, updates, reduction="add", name=name)


def scatter_nd(
    index: Variable, updates: Variable, shape: Sequence[Dim], name: str | None = None
) -> Variable:
    """`scatter_nd_add` into zeros of `shape`."""
    with layer("scatter_nd", index, updates):
        return scatter_nd_add(fill_constant(shape, updates.dtype, 0), index, updates, name)


def take_along_axis(
    arr: Variable, indices: Variable, axis: int, name: str | None = None
) -> Variable:
    """`numpy.take_along_axis`: an entry of `arr` along `axis` for each of `indices`."""
    with layer("take_along_axis", arr, indices):
        shape, axis = _common_shape(arr, indices, axis)
        arr = _broadcast(arr, spliced(shape, axis, arr.shape[axis]))
        return ops.gather_elements(arr, _broadcast(indices, shape), axis=axis, name=name)


def put_along_axis(
    arr: Variable,
    indices: Variable,
    values: Variable | float,
    axis: int,
    reduce: str = "assign",
    name: str | None = None,
) -> Variable:
    """`arr`, with `values` put where `take_along_axis` would read.

    With `reduce="assign"` the last value for a place wins. "add", "mul", "mean", "amax" and "amin"
    combine them all with the old one.
    """
    with layer("put_along_axis", arr, indices):
        reduction = _REDUCTIONS[choice("reduce", reduce, list(_REDUCTIONS))]
        shape, axis = _common_shape(arr, indices, axis)
        shape = spliced(arr.shape, axis, shape[axis])
        values = values if isinstance(values, Variable) else as_variable(values, arr.dtype)
        indices, values = _broadcast(indices, shape), _broadcast(values, shape)
        return ops.scatter_elements(arr, indices, values, axis=axis, reduction=reduction, name=name)


def _common_shape(arr: Variable, indices: Variable, axis: int) -> tuple[Shape, int]:
    """That of `indices`, broadcast against the other axes of `arr`; and `axis` from the front."""
    if arr.ndim != indices.ndim:
        raise ShapeError(f"{arr!r} and {indices!r} must have the same number of axes")
    axis = axis_of(axis, arr.ndim)
    pairs = zip(spliced(arr.shape, axis, 1), indices.shape, strict=True)
    return tuple(other if size == 1 else size for size, other in pairs), axis


def _broadcast(x: Variable, shape: Shape) -> Variable:
    return x if x.shape == shape else ops.broadcast_to(x, shape=shape)


def topk(
    input: Variable, k: Dim, name: str | None = None, *, axis: int = -1, largest: bool = True
) -> tuple[Variable, Variable]:
    """The `k` largest or smallest entries along `axis`, in order, and their indices.

    Ties go to the lower index, and NaN counts as the largest. `k` may be a run-time size.
    `name` goes to the values.
    """
    with layer("topk", input):
        if isinstance(k, Variable):
            raise TypeError("k cannot be a Variable's value; give a number or a run-time size")
        values, indices = ops.topk.apply(input, k=k, axis=axis, largest=largest, name=name)
        return values, indices

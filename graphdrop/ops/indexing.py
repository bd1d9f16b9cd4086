"""Indexing by values, the range check that makes it safe, and `x[...]`."""

from __future__ import annotations

from typing import Any

from graphdrop.base.arguments import flag, integer
from graphdrop.base.errors import ShapeError, blame_of, located
from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.scope import Building, current_origin, target_graph
from graphdrop.ir.sizes import Dim, Size
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import INTEGERS, NUMBERS, axis_of, common_dtype, dim_of
from graphdrop.ops.primitives import slices
from graphdrop.ops.primitives.effects import guard
from graphdrop.ops.primitives.indexed import put, take
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.views import MOVES_ELEMENTS, reshaped
from graphdrop.ops.promotion import as_variable


@op(grad=lambda g, y, x, **attrs: [g])
def check_range(
    x: Variable, *, low: float | Dim, high: float | Dim, what: str, exempt: int | None = None
) -> Variable:
    """`x`, once each element but `exempt` is known to lie in [low, high]. Else the run fails."""
    common_dtype(NUMBERS, x)
    is_valid = (x >= low) & (x <= high)
    if exempt is not None:
        is_valid |= x == exempt
    return guard(x, is_valid, what=what, low=low, high=high)


def _checked(index: Variable, length: Dim) -> Variable:
    common_dtype(INTEGERS, index)
    return check_range(index.astype(INT64), low=0, high=length - 1, what="index")


def from_front(index: Variable, length: Dim) -> Variable:
    """`index`, checked, where a negative one counts from the end."""
    common_dtype(INTEGERS, index)
    index = check_range(index, low=-length, high=length - 1, what="index").astype(INT64)
    return where(index < 0, index + length, index)


def _gather_gradient(g: Variable, y: Variable, x: Variable, index: Variable, axis: int) -> Any:
    return [scatter_add(g, index, axis=axis % x.ndim, length=x.shape[axis]), None]


@op(grad=_gather_gradient, **MOVES_ELEMENTS)
def gather(x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    """The entries of `x` at `index` along `axis`, as `numpy.take` gives them."""
    axis = axis_of(axis, x.ndim)
    return take(x, _checked(index, x.shape[axis]), axis=axis)


@op(
    grad=lambda g, y, x, index, axis, length: [gather(g, index, axis=axis), None],
    is_homogeneous=True,
)
def scatter_add(x: Variable, index: Variable, *, axis: int, length: Dim) -> Variable:
    """The transpose of `gather`: add each entry of `x` into zeros at its index, in order."""
    if integer("axis", axis, 0) + index.ndim > x.ndim:
        raise ShapeError(f"the indices do not fit at axis {axis}")
    after = x.ndim - axis - index.ndim
    places = reshaped(_checked(index, length), (1,) * axis + index.shape + (1,) * after)
    return put(x, places, axis=axis, span=index.ndim, length=length, reduction="add")


@op(**MOVES_ELEMENTS)
def embedding(
    table: Variable, ids: Variable, *, padding_idx: int | None = None, is_sparse: bool = False
) -> Variable:
    """The row of `table` for each of `ids`. That of `padding_idx` is zeros, and does not train.

    `is_sparse` marks the table for Adam's `lazy_mode`.
    """
    flag("is_sparse", is_sparse)
    if table.ndim != 2:
        raise ShapeError("the table must be a matrix")
    rows = gather(table, ids)
    if padding_idx is None:
        return rows
    require_at_least(table.shape[0] - 1, integer("padding_idx", padding_idx, 0), "no such row")
    return where(ids[..., None] == padding_idx, 0, rows)


def subscript(x: Variable, index: Any) -> Variable:
    """`x[index]` by NumPy's rules, for integers, slices, None, `...` and one integer array."""
    graph = target_graph([x])
    with Building(graph, current_origin()), graph.transaction():
        try:
            return _subscript(x, _one_item_per_axis(x, index))
        except ShapeError as error:
            if blame_of(error).location is None:
                located(error, current_origin().location, f"indexing {x!r}")
            raise


def _one_item_per_axis(x: Variable, index: Any) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError("too many indices")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * missing
    return items


def _subscript(x: Variable, items: list[Any]) -> Variable:
    picks = [i for i, item in enumerate(items) if item is not None and not isinstance(item, slice)]
    arrays = [i for i in picks if not _is_scalar(items[i])]
    if arrays and (len(arrays) > 1 or picks[-1] - picks[0] >= len(picks)):
        raise ShapeError("one array of indices is allowed, with any integers next to it")
    cuts: dict[int, slice] = {}
    for axis, item in enumerate(item for item in items if item is not None):
        if _is_scalar(item):
            cuts[axis] = _single_position(item, x.shape[axis])
        elif isinstance(item, slice) and item != slice(None):
            cuts[axis] = item
    if cuts:
        steps = [1 if cut.step is None else cut.step for cut in cuts.values()]
        x = slices.slice(
            x,
            axes=list(cuts),
            starts=[cut.start for cut in cuts.values()],
            ends=[cut.stop for cut in cuts.values()],
            strides=None if set(steps) == {1} else steps,
        )
    sizes = iter(x.shape)
    kept = [(item, 1 if item is None else next(sizes)) for item in items]
    kept = [(item, size) for item, size in kept if not _is_scalar(item)]
    x = reshaped(x, tuple(size for _, size in kept))
    for axis, (item, size) in enumerate(kept):
        if item is not None and not isinstance(item, slice):
            x = gather(x, from_front(as_variable(item), size), axis=axis)
    return x


def _is_scalar(item: Any) -> bool:
    return (
        isinstance(item, Size | int | float | str) or getattr(item, "size", None) == 1 > item.ndim
    )


def _single_position(item: Any, size: Dim) -> slice:
    position = dim_of("an index", item)
    is_negative = isinstance(position, int) and position < 0
    needed = -position if is_negative else position + 1
    require_at_least(size, needed, f"the axis is too short for index {position}")
    return slice(position, None if position == -1 else position + 1)

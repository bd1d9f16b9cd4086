"""Gathers and scatters of single elements and of points. A negative index counts from the end.

A scatter's `reduction` says what becomes of a place and the updates that meet there. They are
combined by "add", "mul", "max", "min" or "mean". With "last" the last update replaces the old
value, and with "none" the only one does: a second fails the run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.base.arguments import choice, integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.sizes import Dim, Shape, is_nonnegative, product, typical
from graphdrop.ir.types import BOOL, FLOAT32, INT32, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, INTEGERS, NUMBERS, axis_of, common_dtype, same_shape, spliced
from graphdrop.ops.indexing import check_range, from_front, gather
from graphdrop.ops.padding import padded
from graphdrop.ops.primitives import slices
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.effects import guard
from graphdrop.ops.primitives.indexed import COMBINERS, put, take, take_along
from graphdrop.ops.primitives.reductions import identity_of
from graphdrop.ops.primitives.scalar import maximum, where
from graphdrop.ops.primitives.sources import fill_constant, filled_like, iota
from graphdrop.ops.primitives.views import MOVES_ELEMENTS, broadcast_to, reshaped
from graphdrop.ops.shards import has_shard

REPLACEMENTS = ("none", "last")
REDUCTIONS = (*REPLACEMENTS, *COMBINERS, "mean")
# Up to this length, a device can hold a float64 sum for each place of a line.
SHORT_LINE = 4096


# Elements: `index` has an entry for each, which stands for its position along `axis`.


def _corner(x: Variable, index: Variable, axis: int) -> dict[str, Any] | None:
    """The slice of `x` that `index` reaches, if it may be the smaller on another axis."""
    if index.ndim != x.ndim:
        raise ShapeError(f"the indices must have {x.ndim} axes too, got {index.type}")
    axes = [i for i in range(x.ndim) if i != axis and index.shape[i] != x.shape[i]]
    for i in axes:
        require_at_least(x.shape[i], index.shape[i], f"the indices are too long on axis {i}")
    ends = [index.shape[i] for i in axes]
    return {"axes": axes, "starts": [0] * len(axes), "ends": ends} if axes else None


def _gather_elements_gradient(
    g: Variable, y: Variable, x: Variable, index: Variable, axis: int
) -> Any:
    axis = axis_of(axis, x.ndim)
    zeros = filled_like(g, 0, spliced(g.shape, axis, x.shape[axis]))
    sums = scatter(zeros, index, g, axis=axis, reduction="add")
    corner = _corner(x, index, axis)
    return [slices.unslice(sums, shape=x.shape, **corner) if corner else sums, None]


@op(grad=_gather_elements_gradient, **MOVES_ELEMENTS)
def gather_elements(x: Variable, index: Variable, *, axis: int = 0) -> Variable:
    """`y[i, j] = x[index[i, j], j]`, and likewise for another `axis` or rank."""
    axis = axis_of(axis, x.ndim)
    corner = _corner(x, index, axis)
    reached = slices.slice(x, **corner) if corner else x
    return take_along(reached, from_front(index, x.shape[axis]), axis=axis)


@op
def scatter_elements(
    x: Variable, index: Variable, updates: Variable, *, axis: int = 0, reduction: str = "none"
) -> Variable:
    """`x`, with `updates[i, j]` put at `[index[i, j], j]`. Likewise for another `axis` or rank."""
    axis = axis_of(axis, x.ndim)
    if not (corner := _corner(x, index, axis)):
        return scatter(x, index, updates, axis=axis, reduction=reduction)
    part = scatter(slices.slice(x, **corner), index, updates, axis=axis, reduction=reduction)
    is_inside = fill_constant(shape=part.shape, dtype="bool", value=True)
    is_inside, part = (slices.unslice(y, shape=x.shape, **corner) for y in (is_inside, part))
    return where(is_inside, part, x)


# Points: the last axis of `index` holds coordinates on the first axes of `x`.


def _row_numbers(x: Variable, index: Variable, batch_axes: int = 0) -> tuple[Variable, Dim, Shape]:
    """With the axes that the points address as one: their rows, its length, and a row's shape."""
    common_dtype(INTEGERS, index)
    depth = index.shape[-1] if index.ndim > batch_axes else None
    if not isinstance(depth, int) or batch_axes + depth > x.ndim:
        raise ShapeError(f"the last axis of {index.type} must hold coordinates in {x.type}")
    addressed = x.shape[batch_axes : batch_axes + depth]
    rows = fill_constant(shape=index.shape[:-1], dtype="int64", value=0)
    for axis, size in enumerate(addressed):
        rows = rows * size + from_front(index[..., axis], size)
    return rows, product(addressed), x.shape[batch_axes + depth :]


@op(**MOVES_ELEMENTS)
def gather_nd(x: Variable, index: Variable, *, batch_dims: int = 0) -> Variable:
    """`x[point]` for each point in `index`. Both share their first `batch_dims` axes."""
    rows, length, inner = _row_numbers(x, index, integer("batch_dims", batch_dims, 0))
    batch = same_shape(x.shape[:batch_dims], index.shape[:batch_dims], "the batch axes differ")
    table = reshaped(x, (*batch, length, *inner))
    if not batch:
        return gather(table, rows)
    points = (*batch, product(rows.shape[batch_dims:]))
    spread = broadcast_to(reshaped(rows, points + (1,) * len(inner)), shape=points + inner)
    return reshaped(gather_elements(table, spread, axis=batch_dims), rows.shape + inner)


@op
def scatter_nd(
    x: Variable, index: Variable, updates: Variable, *, reduction: str = "none"
) -> Variable:
    """`x`, with an entry of `updates` put at `x[point]` for each point in `index`."""
    rows, length, inner = _row_numbers(x, index)
    same_shape(updates.shape, rows.shape + inner, "the updates do not match the indices")
    count = product(rows.shape)
    flat = reshaped(x, (length, *inner)), reshaped(rows, (count,))
    updated = scatter(*flat, reshaped(updates, (count, *inner)), reduction=reduction)
    return reshaped(updated, x.shape)


# What both come to: `index` has an entry for each update, or is a vector along `axis`.


def _check_indices(updates: Variable, index: Variable, axis: int) -> None:
    expected = (updates.shape[axis],) if index.ndim == 1 else updates.shape
    same_shape(expected, index.shape, "the updates do not match the indices")


class _Segments:
    """The updates, grouped by the place that they go to."""

    def __init__(self, index: Variable, axis: int, length: Dim, rank: int) -> None:
        self.index, self.axis, self.length = index, axis, length
        # The shape in which `index` broadcasts against the updates.
        self.shape = index.shape if index.ndim == rank else spliced((1,) * rank, axis, *index.shape)

    def reduce(self, x: Variable, reduction: str = "add") -> Variable:
        return segment_reduce(
            x, self.index, axis=self.axis, length=self.length, reduction=reduction
        )

    def read(self, places: Variable) -> Variable:
        """For each update, the value at its place."""
        if self.index.ndim == places.ndim:
            return gather_elements(places, self.index, axis=self.axis)
        return gather(places, from_front(self.index, self.length), axis=self.axis)

    def counts(self) -> Variable:
        return self.reduce(fill_constant(shape=self.shape, dtype="int64", value=1))

    def turns(self) -> Variable:
        """Each update's position along the axis."""
        count = self.shape[self.axis]
        is_narrow = isinstance(count, int) and count < 2**31
        return iota(shape=self.shape, axis=self.axis).astype(INT32 if is_narrow else INT64)

    def last_turns(self) -> Variable:
        """For each place, the turn of its last update, or a negative number."""
        return self.reduce(self.turns(), "max")

    def winners(self, reduction: str) -> tuple[Variable, Variable]:
        """Which places are replaced, and which updates replace them."""
        if reduction == "none":
            what = "the number of updates to one place"
            counts = check_range(self.counts(), low=0, high=1, what=what)
            return counts > 0, fill_constant(shape=(), dtype="bool", value=True)
        last = self.last_turns()
        return last >= 0, self.read(last) == self.turns()

    def latest(self, updates: Variable) -> Variable:
        """For each place its last update, or any value if it has none."""
        if not is_nonnegative(updates.shape[self.axis] - 1):  # There must be one to read.
            updates = padded(updates, {self.axis: (0, 1)})
        turns = maximum(self.last_turns(), 0).astype(INT64)
        if self.index.ndim == updates.ndim:
            return take_along(updates, turns, axis=self.axis)
        return take(updates, reshaped(turns, (self.length,)), axis=self.axis)

    def peak_gradients(
        self, g: Variable, peaks: Variable, updates: Variable, other_ties: Variable | int = 0
    ) -> tuple[Variable, Variable]:
        """Ties share the gradient equally. Gives each place's share, and the updates' gradient."""
        is_peak = updates == self.read(peaks)
        ties = self.reduce(is_peak.astype(INT32)) + other_ties
        share = g / maximum(ties, 1).astype(widened(g).dtype)
        return share, where(is_peak, self.read(share), 0)

    def cofactors(self, x: Variable) -> Variable:
        """The product of the other entries in each one's segment, with the right slope at zeros."""
        is_zero = x == 0
        factors, zeros, counted = where(is_zero, 1, x), where(is_zero, x, 0), is_zero.astype(INT32)
        zeros_beside, zero_beside = (self.read(self.reduce(y)) - y for y in (counted, zeros))
        rest = self.read(self.reduce(factors, "mul")) / factors
        return where(zeros_beside == 0, rest, where(zeros_beside == 1, rest * zero_beside, 0))


def _segment_gradient(
    g: Variable, y: Variable, x: Variable, index: Variable, axis: int, length: Dim, reduction: str
) -> Any:
    segments = _Segments(index, axis_of(axis, x.ndim), length, x.ndim)
    if reduction in ("max", "min"):
        return [segments.peak_gradients(g, y, x)[1], None]
    spread = segments.read(g)
    return [spread * segments.cofactors(widened(x)) if reduction == "mul" else spread, None]


@op(grad=_segment_gradient)
def segment_reduce(
    x: Variable, index: Variable, *, length: Dim, axis: int = 0, reduction: str = "add"
) -> Variable:
    """The sum, product, maximum or minimum of the entries of `x` that have each index."""
    axis = axis_of(axis, x.ndim)
    _check_indices(x, index, axis)
    places = reshaped(from_front(index, length), _Segments(index, axis, length, x.ndim).shape)
    return put(x, places, axis=axis, span=1, length=length, reduction=reduction)


def _scatter_gradient(
    g: Variable, y: Variable, *inputs: Variable, axis: int, reduction: str
) -> Any:
    x, index, updates = inputs
    segments = _Segments(index, axis_of(axis, x.ndim), x.shape[axis], x.ndim)
    if reduction == "add":
        return [g, None, segments.read(g)]
    if reduction in REPLACEMENTS:
        is_replaced, wins = segments.winners(reduction)
        of_x = where(is_replaced, 0, g)
        if reduction == "none" and _goes_one_by_one(g, index, updates, axis, reduction):
            of_x = scatter(g, index, filled_like(updates, 0), axis=axis, reduction="last")
        return [of_x, None, where(wins, segments.read(g), 0)]
    if reduction in ("max", "min"):
        share, of_updates = segments.peak_gradients(g, y, updates, (x == y).astype(INT32))
        return [where(x == y, share, 0), None, of_updates]
    return None


@op(grad=_scatter_gradient)
def scatter(
    x: Variable, index: Variable, updates: Variable, *, axis: int = 0, reduction: str = "none"
) -> Variable:
    """`x`, with each of `updates` put at its index along `axis`."""
    axis, reduction = axis_of(axis, x.ndim), choice("reduction", reduction, REDUCTIONS)
    if common_dtype(NUMBERS if reduction == "mean" else ANY, x, updates) == BOOL:
        numbers = x.astype(INT32), index, updates.astype(INT32)
        return scatter(*numbers, axis=axis, reduction=reduction).astype(BOOL)
    length = x.shape[axis]
    same_shape(spliced(updates.shape, axis, length), x.shape, "the updates do not fit")
    _check_indices(updates, index, axis)
    if not _goes_one_by_one(x, index, updates, axis, reduction):
        return _scattered(x, index, updates, axis, reduction)
    y, is_valid = put_into.apply(x, index, updates, axis=axis, reduction=reduction)
    return guard(y, is_valid, what="index", low=-length, high=length - 1)


def _goes_one_by_one(
    x: Variable, index: Variable, updates: Variable, axis: int, reduction: str
) -> bool:
    """Whether `put_into` is the faster. It is not for whole rows, or many sums in long lines."""
    if index.ndim != x.ndim or has_shard((x.shape, index.shape)) or reduction in ("mul", "mean"):
        return False
    is_crowded = typical(x.shape[axis]) in range(SHORT_LINE + 1, 8 * typical(updates.shape[axis]))
    return not (is_crowded and reduction == "add" and x.dtype == FLOAT32)


@op(is_internal=True)
def put_into(
    x: Variable, index: Variable, updates: Variable, *, axis: int, reduction: str
) -> Sequence[Variable]:
    """`scatter` at an index for each update. A device may take it whole.

    Where this formula fails the run, such a device makes some of the second result false.
    """
    is_valid = fill_constant(shape=spliced(x.shape, axis, 1), dtype="bool", value=True)
    return _scattered(x, index, updates, axis, reduction), is_valid


def _scattered(
    x: Variable, index: Variable, updates: Variable, axis: int, reduction: str
) -> Variable:
    segments = _Segments(index, axis, x.shape[axis], x.ndim)
    if reduction in COMBINERS:
        return COMBINERS[reduction](x, segments.reduce(updates, reduction))
    if reduction == "mean":
        total, terms = x + segments.reduce(updates), (segments.counts() + 1).astype(x.dtype)
        return total / terms if x.dtype.kind == "f" else total // terms
    is_replaced, wins = segments.winners(reduction)
    if not has_shard(updates.shape[axis]):
        return where(is_replaced, segments.latest(updates), x)
    # Ranks can share a maximum, and that of one value is that value, to the sign of a zero.
    new = segments.reduce(where(wins, updates, identity_of(maximum, x.dtype)), "max")
    return where(is_replaced, new, x)

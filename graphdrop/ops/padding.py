"""Growing a tensor at its edges."""

from __future__ import annotations

from collections.abc import Mapping

from graphdrop.errors import ShapeError
from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import choice, number, shape_of
from graphdrop.ops.creation import fill_constant, iota
from graphdrop.ops.elementwise import maximum, minimum, where
from graphdrop.ops.indexing import gather
from graphdrop.ops.slicing import unslice

MODES = ("constant", "edge", "reflect", "wrap")
# By axis, how many positions to add before and after.
Margins = Mapping[int, tuple[Dim, Dim]]


@op(keeps_float16=True)
def pad(
    x: Variable, *, paddings: Shape, pad_value: float = 0.0, mode: str = "constant"
) -> Variable:
    """`numpy.pad`, where `paddings` lists the positions before and after each axis in turn."""
    if len(shape_of(paddings)) != 2 * x.ndim:
        raise ShapeError(f"paddings must have two sizes for each axis, got {list(paddings)}")
    margins = {axis: (paddings[2 * axis], paddings[2 * axis + 1]) for axis in range(x.ndim)}
    if choice("mode", mode, MODES) == "constant":
        return padded(x, margins, number("pad_value", pad_value))
    for axis, (before, after) in _nonzero(margins).items():
        require_at_least(x.shape[axis], 1, "an empty axis has nothing to repeat")
        position = iota(shape=(before + x.shape[axis] + after,)) - before
        x = gather(x, _folded_inside(position, x.shape[axis], mode), axis=axis)
    return x


def padded(x: Variable, margins: Margins, value: float = 0) -> Variable:
    """`x` with `value` in its margins."""
    if not (margins := _nonzero(margins)):
        return x
    framed = unslice(
        x,
        shape=[size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)],
        axes=list(margins),
        starts=[before for before, _ in margins.values()],
        ends=[before + x.shape[axis] for axis, (before, _) in margins.items()],
    )
    if value == 0:
        return framed
    outline = [size if axis in margins else 1 for axis, size in enumerate(x.shape)]
    is_inside = padded(fill_constant(shape=outline, dtype="bool", value=True), margins)
    return where(is_inside, framed, fill_constant(shape=(), dtype=x.dtype.name, value=value))


def _nonzero(margins: Margins) -> Margins:
    return {axis: margin for axis, margin in margins.items() if margin != (0, 0)}


def _folded_inside(position: Variable, size: Dim, mode: str) -> Variable:
    if mode == "edge":
        return minimum(maximum(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    return size - 1 - abs(position % (2 * size - 2) - (size - 1))

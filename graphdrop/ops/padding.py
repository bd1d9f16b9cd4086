"""Growing a tensor at its edges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphdrop.base.arguments import choice, exact_number, flag
from graphdrop.base.errors import ShapeError
from graphdrop.ir import sizes
from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, common_dtype, shape_of, spliced
from graphdrop.ops.indexing import gather
from graphdrop.ops.primitives import slices
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.slices import unslice
from graphdrop.ops.primitives.sources import fill_constant, iota
from graphdrop.ops.primitives.views import broadcast_to, reshaped

MODES = ("constant", "edge", "reflect", "wrap")
# By axis, how many positions to add before and after.
Margins = Mapping[int, tuple[Dim, Dim]]


@op(keeps_float16=True)
def pad(
    x: Variable,
    value: Variable | None = None,
    *,
    paddings: Shape,
    pad_value: float = 0.0,
    mode: str = "constant",
    reflects_once: bool = False,
) -> Variable:
    """`numpy.pad`, where `paddings` lists the positions before and after each axis in turn.

    A scalar `value` takes the place of `pad_value`. `reflects_once` insists that each margin is
    shorter than its axis, as ONNX Runtime does of a reflection.
    """
    if len(shape_of(paddings)) != 2 * x.ndim:
        raise ShapeError(f"paddings must have two sizes for each axis, got {list(paddings)}")
    margins = {axis: (paddings[2 * axis], paddings[2 * axis + 1]) for axis in range(x.ndim)}
    if choice("mode", mode, MODES) == "constant":
        if value is None:
            return padded(x, margins, exact_number("pad_value", pad_value))
        common_dtype(ANY, x, value)
        return where(_is_inside(x, margins), padded(x, margins), reshaped(value, ()))
    sliced = {}
    for axis, (before, after) in _nonzero(margins).items():
        require_at_least(x.shape[axis], 1, "an empty axis has nothing to repeat")
        for margin in (before, after) if flag("reflects_once", reflects_once) else ():
            require_at_least(x.shape[axis], margin + 1, "the axis is too short to reflect")
        is_short = all(sizes.is_nonnegative(x.shape[axis] - 1 - n) for n in (before, after))
        if mode == "edge" or is_short or (reflects_once and mode == "reflect"):
            sliced[axis] = before, after
        else:
            position = iota(shape=(before + x.shape[axis] + after,)) - before
            x = gather(x, _source_index(position, x.shape[axis], mode), axis=axis)
    return _padded_by_slices(x, sliced, mode)


def _padded_by_slices(x: Variable, margins: Margins, mode: str) -> Variable:
    """Margins that repeat no stretch of `x` twice are slices of it, which copy by whole vectors.

    The last axis's are cut from `x` itself, so that `x` is copied only once.
    """
    if not margins:
        return x
    *others, (axis, (before, after)) = margins.items()

    def margin(length: Dim, start: Dim) -> Variable:
        count = 1 if mode == "edge" else length
        part = slices.slice(x, axes=[axis], starts=[start], ends=[start + count])
        if mode == "reflect":
            part = slices.slice(part, axes=[axis], starts=[None], ends=[None], strides=[-1])
        shape = spliced(x.shape, axis, length)
        return broadcast_to(reshaped(part, spliced(x.shape, axis, count)), shape=shape)

    size = x.shape[axis]
    starts = {"edge": (0, size - 1), "reflect": (1, size - 1 - after), "wrap": (size - before, 0)}
    first, last = map(margin, (before, after), starts[mode])
    parts = (_padded_by_slices(part, dict(others), mode) for part in (first, x, last))
    return slices.concat(*parts, axis=axis)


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
    filling = fill_constant(shape=(), dtype=x.dtype.name, value=value)
    return where(_is_inside(x, margins), framed, filling)


def padded_or_cropped(x: Variable, margins: Margins, *value: Variable, **attrs: Any) -> Variable:
    """`pad`, where a negative margin crops: before padding that repeats `x`, or else after."""
    sides = [amount for axis in range(x.ndim) for amount in margins.get(axis, (0, 0))]
    paddings = [sizes.maximum(amount, 0) for amount in sides]
    repeats = attrs.get("mode", "constant") != "constant"
    x = _cropped(x, margins) if repeats else x
    if set(paddings) - {0}:
        x = pad(x, *value, paddings=paddings, **attrs)
    return x if repeats else _cropped(x, margins)


def _cropped(x: Variable, margins: Margins) -> Variable:
    for axis, sides in margins.items():
        front, back = (sizes.maximum(-amount, 0) for amount in sides)
        if (front, back) != (0, 0):
            end = sizes.maximum(x.shape[axis] - back, 0)
            x = slices.slice(x, axes=[axis], starts=[front], ends=[end])
    return x


def _is_inside(x: Variable, margins: Margins) -> Variable:
    margins = _nonzero(margins)
    outline = [size if axis in margins else 1 for axis, size in enumerate(x.shape)]
    return padded(fill_constant(shape=outline, dtype="bool", value=True), margins)


def _nonzero(margins: Margins) -> Margins:
    return {axis: margin for axis, margin in margins.items() if margin != (0, 0)}


def _source_index(position: Variable, size: Dim, mode: str) -> Variable:
    if mode == "wrap":
        return position % size
    return size - 1 - abs(position % (2 * size - 2) - (size - 1))

"""Ops that rearrange elements without computing any."""

from __future__ import annotations

from typing import Any

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, require_at_least, require_equal
from graphdrop.ir.sizes import Dim, Shape, Size, maximum
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axis_of, shape_of, spliced
from graphdrop.ops.primitives.slices import concat, cut
from graphdrop.ops.primitives.views import MOVES_ELEMENTS, broadcast_to, reshaped
from graphdrop.ops.shards import has_shard


@op(**MOVES_ELEMENTS)
def squeeze_all(x: Variable) -> Variable:
    """`x` without any axis of size 1. The rank is fixed, so no run-time size may be fed as 1."""
    complaint = "a Squeeze with no axes cannot remove a run-time size, so it must differ from 1"
    for size in x.shape:
        # One row on a rank is not a batch of one.
        if isinstance(size, Size) and not has_shard(size):
            require_at_least(maximum(size - 1, 1 - size), 1, complaint)
    return reshaped(x, tuple(size for size in x.shape if size != 1))


@op(**MOVES_ELEMENTS)
def with_sizes_of(x: Variable, *others: Variable) -> Variable:
    """`x`, in a run whose sizes suit the ops behind `others` too. Those are not computed."""
    return x


@op(**MOVES_ELEMENTS)
def assuming(x: Variable, *, margin: Dim, what: str) -> Variable:
    """`x`, in a run whose sizes make `margin` at least 0. Any other is refused with `what`."""
    require_at_least(margin, 0, what)
    return x


def _split_gradient(g: Any, y: Any, x: Variable, sections: Shape, axis: int) -> list[Variable]:
    return [concat(*g, axis=axis) if isinstance(g, tuple) else g]


@op(grad=_split_gradient, keeps_float16=True)
def split(x: Variable, *, sections: Shape, axis: int = -1) -> list[Variable]:
    """`x` cut along `axis` into parts whose sizes are `sections`."""
    axis = axis_of(axis, x.ndim)
    require_equal(sum(shape_of(sections)), x.shape[axis], "the parts do not add up to the axis")
    return [
        reshaped(part, spliced(x.shape, axis, size))
        for part, size in zip(cut(x, sections, axis), sections, strict=True)
    ]


@op(**MOVES_ELEMENTS)
def tile(x: Variable, *, repeats: Shape) -> Variable:
    """Copies of `x` side by side, as many along each axis as `repeats` says."""
    if len(shape_of(repeats)) != x.ndim:
        raise ShapeError(f"repeats must have a count for each axis, got {list(repeats)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshaped(x, tuple(size for _, old in pairs for size in (1, old)))
    copies = broadcast_to(spaced, shape=[size for pair in pairs for size in pair])
    return reshaped(copies, tuple(count * size for count, size in pairs))

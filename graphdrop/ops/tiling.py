"""Repeating a whole tensor."""

from __future__ import annotations

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Shape
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import shape_of
from graphdrop.ops.primitives.views import MOVES_ELEMENTS, broadcast_to, reshaped


@op(**MOVES_ELEMENTS)
def tile(x: Variable, *, repeats: Shape) -> Variable:
    """Copies of `x` side by side, as many along each axis as `repeats` says."""
    if len(shape_of(repeats)) != x.ndim:
        raise ShapeError(f"repeats must have a count for each axis, got {list(repeats)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshaped(x, tuple(size for _, old in pairs for size in (1, old)))
    copies = broadcast_to(spaced, shape=[size for pair in pairs for size in pair])
    return reshaped(copies, tuple(count * size for count, size in pairs))

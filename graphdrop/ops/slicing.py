"""Cutting tensors apart and putting them together, with Python's rules for slices."""

from __future__ import annotations

from typing import Any

from graphdrop.ir.definition import op, require_equal
from graphdrop.ir.sizes import Shape
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axis_of, shape_of, spliced
from graphdrop.ops.primitives.slices import concat, cut
from graphdrop.ops.primitives.views import reshaped


def _joined(g: Any, y: Any, x: Variable, sections: Shape, axis: int) -> list[Variable]:
    return [concat(*g, axis=axis) if isinstance(g, tuple) else g]


@op(grad=_joined, keeps_float16=True)
def split(x: Variable, *, sections: Shape, axis: int = -1) -> list[Variable]:
    """`x` cut along `axis` into parts whose sizes are `sections`."""
    axis = axis_of(axis, x.ndim)
    require_equal(sum(shape_of(sections)), x.shape[axis], "the parts do not add up to the axis")
    return [
        reshaped(part, spliced(x.shape, axis, size))
        for part, size in zip(cut(x, sections, axis), sections, strict=True)
    ]

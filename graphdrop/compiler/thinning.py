"""Keeps a mask of queries x keys in linear memory, if it repeats down its columns or its diagonals.

Exporters build a padding mask or a causal one in full, from a row or from positions. Such a mask is
computed for one row, or for each diagonal, and read through strides that repeat it. The diagonals
t = 0 .. 3 of a 2 x 3 matrix lie as [[1, 2, 3], [0, 1, 2]]: at offset 1, with strides (-1, 1).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache

from graphdrop import ops
from graphdrop.compiler.nodes import Node
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.primitive import Primitive, is_elementwise
from graphdrop.ir.sizes import Dim, maximum

_DEEPEST = 32
_COMPARISONS = (ops.equal, ops.not_equal, ops.less_than, ops.less_equal)


def thinned(x: View, producers: Mapping[Buffer, Node], compute: Callable[..., View]) -> View:
    """A view with the values of `x`. `compute(function, dtype, shape, *inputs)` adds a node."""
    if len(x.shape) < 2 or 1 in x.shape[-2:] or _source(x, producers) is None:
        return x
    *stack, rows, columns = x.shape

    @cache
    def slope(view: View, across: int, depth: int = 0) -> Dim | None:
        """How much it grows with a step down and so many across, or None if that varies."""
        down, along = view.strides[-2:]
        if view.buffer.kind == "index" or down == across * along == 0:
            return down + across * along
        if depth == _DEEPEST or (node := _source(view, producers)) is None:
            return None
        inputs = (slope(each.broadcast(x.shape), across, depth + 1) for each in node.arguments)
        return _combined(node, list(inputs))

    @cache
    def last_row(view: View, across: int) -> View:
        """It goes on past the last column, for as many diagonals as start above it."""
        down, along = view.strides[-2:]
        length = maximum(columns + across * (rows - 1), 0)
        if down == across * along == 0 or (node := _source(view, producers)) is None:
            return view.with_axes([*view.axes[:-2], (1, 0), (length, along)], (rows - 1) * down)
        inputs = (last_row(each.broadcast(x.shape), across) for each in node.arguments)
        return compute(node.function, node.buffer.dtype, (*stack, 1, length), *inputs)

    for across in (0, 1):
        if slope(x, across) == 0:
            line = last_row(x, across)
            along = line.strides[-1]
            axes = [*line.axes[:-2], (rows, -across * along), (columns, along)]
            return line.with_axes(axes, across * (rows - 1) * along)
    return x


def _source(view: View, producers: Mapping[Buffer, Node]) -> Node | None:
    node = producers.get(view.buffer)
    is_scalar = node and isinstance(node.function, Primitive) and is_elementwise(node.function)
    return node if node and is_scalar and node.is_read_in_step_by(view) else None


def _combined(node: Node, slopes: list[Dim | None]) -> Dim | None:
    if all(slope == 0 for slope in slopes):
        return 0
    first, last = slopes[0], slopes[-1]
    if first is None or last is None or node.arguments[0].buffer.dtype.kind != "i":
        return None
    if node.function in (ops.add, ops.subtract):
        return first + last if node.function is ops.add else first - last
    return 0 if node.function in _COMPARISONS and first == last else None

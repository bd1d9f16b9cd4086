"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.compiler.layout.builder import RULES, Layout, cut, from_last, literal, temporary
from graphdrop.compiler.nodes import Domain, Node, trimmed
from graphdrop.compiler.views import View
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Kind, Primitive
from graphdrop.ir.sizes import TYPICAL_SIZE, Dim, ceil_divide, product, typical
from graphdrop.ir.types import FLOAT64
from graphdrop.ops.checks import axes_of, spliced
from graphdrop.ops.primitives.reductions import reduced_shape

# A reduction along the first axis runs in chunks, in parallel, and then over their results.
# The chunks depend on the shape alone, so the thread count never changes a result.
CHUNK_ELEMENTS = 4096
CHUNK_ROWS = 32
SCAN_CHUNK = 1024


@RULES.of(Kind.REDUCTION)
def _reduction(layout: Layout, op: Op, x: View, dim: Any, **_: Any) -> View:
    (y,) = op.outputs
    function = op.definition
    assert isinstance(function, Primitive)
    axes = [axis for axis in axes_of(dim, len(x.shape)) if x.shape[axis] != 1]
    first = len(x.shape) - len(trimmed(x.shape))
    if first in axes and (chunk := _chunk_length(x, axes)):
        x, axes = reduced(layout, function, x, axes, chunk), [first]
    return layout.reshaped(reduced(layout, function, x, axes), y.shape)


def reduced(
    layout: Layout, function: Primitive, x: View, axes: Sequence[int], chunk: int = 0
) -> View:
    if not (serial := from_last(axes, x.shape)):
        return x
    shape = reduced_shape(x.shape, tuple(axes))
    if chunk:
        shape = spliced(shape, min(axes), ceil_divide(x.shape[min(axes)], chunk))
    out = temporary(x.buffer.dtype, shape, x)
    domain = Domain.over(x.shape, serial, chunk)
    return layout.append(Node(function, (x,), out, domain, layout.origin))


def _chunk_length(x: View, axes: Sequence[int]) -> int:
    """How many positions of the first axis make a chunk, or 0 if one chunk would hold all."""

    def per_position(others: Iterable[int]) -> int:
        sizes = (x.shape[axis] for axis in others if axis > min(axes))
        return max(math.prod(size if isinstance(size, int) else CHUNK_ROWS for size in sizes), 1)

    length = -(-CHUNK_ELEMENTS // per_position(range(len(x.shape))))
    length = max(length, -(-CHUNK_ROWS // per_position(axes)))
    first = x.shape[min(axes)]
    return 0 if isinstance(first, int) and first <= length else length


@RULES.of(ops.cumsum)
def _cumsum(layout: Layout, op: Op, x: View, axis: int, exclusive: bool, reverse: bool) -> View:
    (y,) = op.outputs
    target = out = temporary(y.dtype, y.shape, x)
    axis %= y.ndim
    if reverse:
        target, x = (cut(view, axis, None, None, -1) for view in (target, x))
    if exclusive:
        target, x = _after_zeros(layout, target, axis), cut(x, axis, None, -1)
    scan(layout, target, x, axis)
    return out


def scan(layout: Layout, target: View, x: View, axis: int) -> None:
    """Write the running sums of `x`. A few long ones run in parallel chunks."""
    wide = FLOAT64 if x.buffer.dtype.kind == "f" else x.buffer.dtype
    length, zero = x.shape[axis], literal(0, wide, ())
    is_short = isinstance(length, int) and length <= 4 * SCAN_CHUNK
    if is_short or typical(product(spliced(x.shape, axis))) >= TYPICAL_SIZE:
        _scan_from(layout, zero, target, x, axis)
        return
    count = length // SCAN_CHUNK
    # Each chunk starts from the total of those before it, and so does what is left over.
    (whole_target, rest_target), (whole, rest) = (_chunks(v, axis, count) for v in (target, x))
    terms = layout.compute(ops.cast, wide, whole.shape, whole)
    totals = reduced(layout, ops.reduce_sum, terms, [axis + 1])
    starts = temporary(wide, spliced(totals.shape, axis, count + 1))
    _scan_from(layout, zero, _after_zeros(layout, starts, axis), totals, axis)
    _scan_from(layout, cut(starts, axis, None, -1), whole_target, whole, axis + 1)
    _scan_from(layout, cut(starts, axis, count, None), rest_target, rest, axis + 1)


def _scan_from(layout: Layout, start: View, target: View, x: View, axis: int) -> None:
    domain = Domain.over(x.shape, from_last([axis], x.shape))
    inputs = x, start.broadcast(x.shape)
    layout.append(Node(ops.cumsum, inputs, target, domain, layout.origin, is_whole=False))


def _after_zeros(layout: Layout, target: View, axis: int) -> View:
    """Write zeros at the first position of `axis`, and give the rest."""
    first = cut(target, axis, None, 1)
    layout.write(first, literal(0, target.buffer.dtype, first.shape))
    return cut(target, axis, 1, None)


def _chunks(x: View, axis: int, count: Dim) -> tuple[View, View]:
    """`count` whole chunks of `axis`, and the rest as one. Both have two axes in its place."""
    before, (length, stride), after = x.axes[:axis], x.axes[axis], x.axes[axis + 1 :]
    whole = [(count, SCAN_CHUNK * stride), (SCAN_CHUNK, stride)]
    rest = [(1, 0), (length - count * SCAN_CHUNK, stride)]
    shift = count * SCAN_CHUNK * stride
    return x.with_axes([*before, *whole, *after]), x.with_axes([*before, *rest, *after], shift)

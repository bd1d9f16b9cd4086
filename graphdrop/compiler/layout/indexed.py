"""Reads and writes at indices."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.compiler.fusion import Group
from graphdrop.compiler.kernels import build_kernel
from graphdrop.compiler.layout.builder import RULES, Layout, literal, temporary
from graphdrop.compiler.layout.folds import scan
from graphdrop.compiler.nodes import Domain, Node
from graphdrop.compiler.sparse_updates import RowWrite
from graphdrop.compiler.views import View
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Dim, Shape, Size, minimum, product, typical
from graphdrop.ir.types import FLOAT32, FLOAT64, INT64, DType
from graphdrop.ops.checks import spliced
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.primitives.reductions import identity_of

# In a smaller or narrower table, finding the rows that get a term costs more than it saves.
_SPARSE_ELEMENTS, _SPARSE_WIDTH = 1 << 18, 8


@RULES.of(ops.take)
def _take(layout: Layout, op: Op, x: View, index: View, axis: int) -> View:
    after = len(x.shape) - axis - 1
    spread = index.with_axes([(1, 0)] * axis + index.axes + [(1, 0)] * after)
    return _taken(layout, x, spread.broadcast(op.outputs[0].shape), axis)


@RULES.of(ops.take_along)
def _take_along(layout: Layout, op: Op, x: View, index: View, axis: int) -> View:
    return _taken(layout, x, index, axis)


def _taken(layout: Layout, x: View, index: View, axis: int) -> View:
    """An element of `x` for each position of `index`."""
    x, shape = layout.in_memory(x), index.shape
    # Along one axis of an image, as in a resize, the channels stay where they are.
    like = [x] if len(shape) == len(x.shape) > 2 else []
    out, table = temporary(x.buffer.dtype, shape, *like), _held_still(x, axis, shape)
    node = Node(ops.take, (index,), out, Domain.over(shape), layout.origin, table=table)
    node.step = x.strides[axis]
    return layout.append(node)


@RULES.of(ops.put)
def _put(
    layout: Layout, op: Op, x: View, index: View, axis: int, span: int, length: Dim, reduction: str
) -> View:
    (y,), combiner = op.outputs, COMBINERS[reduction]
    if combiner is not ops.add or y.dtype != FLOAT32:
        return _folded_by_index(layout, y.dtype, y.shape, x, index, axis, combiner)
    # Any number of terms may meet at one index, so they are summed in float64.
    count = product(x.shape[axis : axis + span])
    if product(index.shape) == count and _is_sparse(y.shape, axis, count):
        sums = _sparse_sums(layout, y.shape, x, index, axis, count)
    else:
        sums = _folded_by_index(layout, FLOAT64, y.shape, x, index, axis, combiner)
    return layout.compute(ops.cast, y.dtype, y.shape, sums)


def _folded_by_index(
    layout: Layout, dtype: DType, shape: Shape, x: View, index: View, axis: int, combiner: Primitive
) -> View:
    out = temporary(dtype, shape)
    layout.write(out, literal(identity_of(combiner, dtype), dtype, shape))
    serial = range(axis, axis + len(x.shape) - len(shape) + 1)
    target, inputs = _held_still(out, axis, x.shape), (x, index.broadcast(x.shape))
    layout.accumulate(target, serial, *inputs, step=out.strides[axis], combiner=combiner)
    return out


def _is_sparse(shape: Shape, axis: int, count: Dim) -> bool:
    """Whether to expect that `count` indices reach few of a large table's rows, which are wide."""
    rows, width = typical(shape[axis]), typical(product(spliced(shape, axis)))
    is_large = width >= _SPARSE_WIDTH and rows * width >= _SPARSE_ELEMENTS
    return is_large and (isinstance(count, Size) or 2 * count <= rows)


def _sparse_sums(layout: Layout, shape: Shape, x: View, index: View, axis: int, count: Dim) -> View:
    """Sums by index, with memory only for the rows that get a term, and for one of zeros.

    The indices [3, 0, 3] hit the rows [1, 0, 0, 1] of four, whose slots are [1, 0, 0, 2].
    """
    line = spliced((1,) * len(shape), axis, shape[axis])
    ones = literal(1, INT64, index.shape)
    hits = _folded_by_index(layout, INT64, line, ones, index, axis, ops.add)
    is_hit = layout.compute(ops.minimum, INT64, line, hits, literal(1, INT64, ()))
    ranks = temporary(INT64, line)
    scan(layout, ranks, is_hit, axis)
    slots = layout.compute(ops.multiply, INT64, line, ranks, is_hit)
    compact = spliced(shape, axis, minimum(count, shape[axis]) + 1)
    own = _taken(layout, slots, index, axis)
    sums = _folded_by_index(layout, FLOAT64, compact, x, own, axis, ops.add)
    return _taken(layout, sums, slots.broadcast(shape), axis)


def add_row_write(layout: Layout, write: RowWrite) -> None:
    """Add these last. Nothing fuses with one, so that all reads of the old rows come first."""
    layout.origin = write.assign.origin
    target, index, rows = (layout.views[x] for x in write[:3])
    spread = index.with_axes(index.axes + [(1, 0)] * (len(rows.shape) - 1))
    inputs, held = (rows, spread.broadcast(rows.shape)), _held_still(target, 0, rows.shape)
    node = Node("copy", inputs, held, Domain.over(rows.shape), layout.origin, is_whole=False)
    node.step = target.strides[0]
    layout.work.append(build_kernel(Group(node.domain, [node], {node})))


def _held_still(table: View, axis: int, shape: Shape) -> View:
    """`table` over `shape`, which has the axes of some indices in place of `axis`."""
    span = len(shape) - len(table.shape) + 1
    strides = spliced(table.strides, axis, *[0] * span)
    return table.with_axes(list(zip(shape, strides, strict=True)))

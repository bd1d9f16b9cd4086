"""Gives each primitive's result a view, and lists the nodes and steps that fill the buffers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from graphdrop import ops
from graphdrop.base.philox import DRAWS_PER_BLOCK, STEP_BITS
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.cursors import Carry, Rows, has_rows
from graphdrop.compiler.fusion import Group
from graphdrop.compiler.kernels import build_kernel
from graphdrop.compiler.nodes import Domain, Node, Turns, Work, trimmed
from graphdrop.compiler.sparse_updates import RowWrite
from graphdrop.compiler.steps import Guard, Mask, MatMul, Opaque, TopK
from graphdrop.compiler.thinning import thinned
from graphdrop.compiler.views import (
    BIT_GROUP,
    Buffer,
    Storage,
    View,
    laid_out,
    memory_order,
    order_for_reshape,
    reindexed,
)
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op, Origin
from graphdrop.ir.primitive import Kind, Primitive, Rules, carried, kind_of, reaches_devices
from graphdrop.ir.sizes import (
    TYPICAL_SIZE,
    Dim,
    Shape,
    Size,
    ceil_divide,
    minimum,
    product,
    typical,
)
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, INT64, DType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of, spliced
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.ops.primitives.reductions import identity_of, reduced_shape
from graphdrop.ops.primitives.slices import Span, spans
from graphdrop.transforms.lowering import Lowered

# A reduction along the first axis runs in chunks, in parallel, and then over their results.
# The chunks depend on the shape alone, so the thread count never changes a result.
CHUNK_ELEMENTS = 4096
CHUNK_ROWS = 32
SCAN_CHUNK = 1024
# In a smaller or narrower table, finding the rows that get a term costs more than it saves.
_SPARSE_ELEMENTS, _SPARSE_WIDTH = 1 << 18, 8
# Around fewer elements, margins are not worth kernels of their own.
_WORTH_MARGINS = 1 << 15
_MOST_PARTS_MOVED = 8

# (layout, op, *views of its inputs, **attributes) -> the view of its result, or a loop's several.
RULES: Rules[Callable[..., Any]] = Rules("the layout", covers=reaches_devices)


class Layout:
    """`work` holds what computes the values added so far."""

    def __init__(self, abilities: Abilities) -> None:
        self._abilities = abilities
        self.work: list[Work] = []
        self.views: dict[Variable, View] = {}
        self._producers: dict[Buffer, Node] = {}
        # What each concatenation's buffer is made of: its view, and each part with its place.
        self._joined: dict[Buffer, tuple[View, list[tuple[list[Span], View]]]] = {}
        # The products to lay out by columns, since they are only ever used transposed.
        self.turned: Collection[Variable] = ()
        self._origin = Origin()

    def declare(self, variable: Variable, kind: Storage) -> Buffer:
        buffer = Buffer(kind, variable.dtype, product(variable.shape), variable.name)
        self.views[variable] = View.of(buffer, variable.shape)
        return buffer

    def add(self, op: Op) -> None:
        self._origin = op.origin
        inputs = [self.views[x] for x in op.inputs]
        is_whole = not op.definition.is_primitive or op.definition in self._abilities.takes_whole
        if self._abilities.reads_float16 and (is_whole or op.definition is ops.dot):
            widened = set(filter(_is_widened, op.inputs))
            if is_whole or widened == set(op.inputs):
                inputs = [self._narrow(x) if x in widened else self.views[x] for x in op.inputs]
        if not is_whole:
            made = RULES[op.definition](self, op, *inputs, **op.attrs)
            self.views.update(zip(op.outputs, made if op.body else [made], strict=False))
        else:
            self.views.update(zip(op.outputs, self._opaque(op, inputs), strict=True))

    def _narrow(self, x: Variable) -> View:
        """A float16 view of what `_is_widened`."""
        op = x.producer
        assert op is not None
        if op.definition is ops.cast:
            return self.views[op.inputs[0]]
        if kind_of(op) is Kind.VIEW:
            view: View = RULES[op.definition](self, op, self._narrow(op.inputs[0]), **op.attrs)
            return view
        return self._compute(ops.cast, FLOAT16, x.shape, self.views[x])

    def add_result(self, variable: Variable) -> View:
        """A view of `variable` whose buffer can be handed to the user."""
        view = self.views[variable]
        if view.buffer.kind != "temporary" or not view.is_whole or view.buffer.is_packed:
            view = self._copy(view)
        view.buffer.kind = "result"
        return view

    def add_row_write(self, write: RowWrite) -> None:
        """Add these last. Nothing fuses with one, so that all reads of the old rows come first."""
        self._origin = write.assign.origin
        target, index, rows = (self.views[x] for x in write[:3])
        spread = index.with_axes(index.axes + [(1, 0)] * (len(rows.shape) - 1))
        inputs, held = (rows, spread.broadcast(rows.shape)), _held_still(target, 0, rows.shape)
        node = Node("copy", inputs, held, Domain.over(rows.shape), self._origin, is_whole=False)
        node.step = target.strides[0]
        self.work.append(build_kernel(Group(node.domain, [node], {node})))

    @RULES.of(Kind.ELEMENTWISE)
    def _elementwise(self, op: Op, *inputs: View, **_: Any) -> View:
        (y,) = op.outputs
        assert isinstance(op.definition, Primitive)
        return self._compute(op.definition, y.dtype, y.shape, *inputs)

    @RULES.of(ops.assign)
    def _assign(self, op: Op, target: View, value: View) -> View:
        self._write(target, value)
        return target

    # Values that take no work.

    @RULES.of(Kind.HOST)
    def _host(self, op: Op, **_: Any) -> View:
        return View.of(Buffer("host", op.outputs[0].dtype, 1, (op.definition, op.attrs)), ())

    @RULES.of(ops.fill_constant)
    def _fill_constant(self, op: Op, shape: Shape, dtype: str, value: Any) -> View:
        (y,) = op.outputs
        if not isinstance(value, Size):
            return _literal(value, y.dtype, shape)
        size = View.of(Buffer("index", INT64, 0), (), value)
        return self._compute(ops.cast, y.dtype, (), size).broadcast(shape)

    @RULES.of(ops.constant)
    def _constant(self, op: Op, value: Any) -> View:
        (y,) = op.outputs
        return View.of(Buffer("constant", y.dtype, value.size, value), y.shape)

    @RULES.of(ops.iota)
    def _iota(self, op: Op, shape: Shape, axis: int) -> View:
        axes = [(size, int(i == axis % len(shape))) for i, size in enumerate(shape)]
        return View.of(Buffer("index", INT64, 0), ()).with_axes(axes)

    @RULES.of(ops.reshape)
    def _reshape(self, op: Op, x: View, shape: Shape) -> View:
        if not x.reshaped(shape) and (order := order_for_reshape(x, shape)):
            copy = self._copy(x.transposed(order))
            x = laid_out(copy.buffer, x.shape, order)
        return self._reshaped(x, shape)

    @RULES.of(ops.transpose)
    def _transpose(self, op: Op, x: View, perm: Sequence[int]) -> View:
        return x.transposed(perm)

    @RULES.of(ops.broadcast_to)
    def _broadcast_to(self, op: Op, x: View, shape: Shape) -> View:
        return x.broadcast(shape)

    @RULES.of(ops.slice)
    def _slice(self, op: Op, x: View, **slicing: Any) -> View:
        return x.sliced(spans(x.shape, **slicing))

    @RULES.of(ops.windows)
    def _windows(self, op: Op, x: View, axis: int, size: int, stride: int, dilation: int) -> View:
        (y,) = op.outputs
        return x.windowed(y.shape, axis % len(x.shape), stride, dilation)

    # Values written through views of their buffer.

    @RULES.of(ops.unslice)
    def _unslice(self, op: Op, x: View, shape: Shape, **slicing: Any) -> View:
        (y,) = op.outputs
        out, inside = _temporary(y.dtype, y.shape, x), spans(shape, **slicing)
        for margin in _margins(out, inside):
            self._write(margin, _literal(0, y.dtype, margin.shape))
        self._write(out.sliced(inside), x)
        return out

    @RULES.of(ops.concat)
    def _concat(self, op: Op, *parts: View, axis: int) -> View:
        (y,) = op.outputs
        out = _temporary(y.dtype, y.shape, *parts)
        place, placed = [Span(0, 1, size) for size in y.shape], []
        start: Dim = 0
        for part in parts:
            place[axis] = Span(start, 1, part.shape[axis])
            placed.append((list(place), part))
            self._write(out.sliced(place), part, is_apart=True)
            start += part.shape[axis]
        if not any(part.buffer in self._joined for part in parts):  # A chain would be quadratic.
            self._joined[out.buffer] = out, placed
        return out

    @RULES.of(ops.overlap_add)
    def _overlap_add(
        self, op: Op, x: View, axis: int, length: Dim, stride: int, dilation: int
    ) -> View:
        (y,) = op.outputs
        out, axis = self._zeros(y, x), axis % y.ndim
        target = out.windowed(x.shape, axis, stride, dilation)
        if (x.shape[-1] - 1) * dilation < stride or x.shape[-1] == 1:  # type: ignore[operator]
            self._write(target, x)
        else:
            self._accumulate(target, [axis, y.ndim], x)
        return out

    # Reads and writes at indices.

    @RULES.of(ops.take)
    def _take(self, op: Op, x: View, index: View, axis: int) -> View:
        after = len(x.shape) - axis - 1
        spread = index.with_axes([(1, 0)] * axis + index.axes + [(1, 0)] * after)
        return self._taken(x, spread.broadcast(op.outputs[0].shape), axis)

    @RULES.of(ops.take_along)
    def _take_along(self, op: Op, x: View, index: View, axis: int) -> View:
        return self._taken(x, index, axis)

    def _taken(self, x: View, index: View, axis: int) -> View:
        """An element of `x` for each position of `index`."""
        x, shape = self._in_memory(x), index.shape
        # Along one axis of an image, as in a resize, the channels stay where they are.
        like = [x] if len(shape) == len(x.shape) > 2 else []
        out, table = _temporary(x.buffer.dtype, shape, *like), _held_still(x, axis, shape)
        node = Node(ops.take, (index,), out, Domain.over(shape), self._origin, table=table)
        node.step = x.strides[axis]
        return self._append(node)

    @RULES.of(ops.put)
    def _put(
        self, op: Op, x: View, index: View, axis: int, span: int, length: Dim, reduction: str
    ) -> View:
        (y,), combiner = op.outputs, COMBINERS[reduction]
        if combiner is not ops.add or y.dtype != FLOAT32:
            return self._folded_by_index(y.dtype, y.shape, x, index, axis, combiner)
        # Any number of terms may meet at one index, so they are summed in float64.
        count = product(x.shape[axis : axis + span])
        if product(index.shape) == count and _is_sparse(y.shape, axis, count):
            sums = self._sparse_sums(y.shape, x, index, axis, count)
        else:
            sums = self._folded_by_index(FLOAT64, y.shape, x, index, axis, combiner)
        return self._compute(ops.cast, y.dtype, y.shape, sums)

    def _folded_by_index(
        self, dtype: DType, shape: Shape, x: View, index: View, axis: int, combiner: Primitive
    ) -> View:
        out = _temporary(dtype, shape)
        self._write(out, _literal(identity_of(combiner, dtype), dtype, shape))
        serial = range(axis, axis + len(x.shape) - len(shape) + 1)
        target, inputs = _held_still(out, axis, x.shape), (x, index.broadcast(x.shape))
        self._accumulate(target, serial, *inputs, step=out.strides[axis], combiner=combiner)
        return out

    def _sparse_sums(self, shape: Shape, x: View, index: View, axis: int, count: Dim) -> View:
        """Sums by index, with memory only for the rows that get a term, and for one of zeros.

        The indices [3, 0, 3] hit the rows [1, 0, 0, 1] of four, whose slots are [1, 0, 0, 2].
        """
        line = spliced((1,) * len(shape), axis, shape[axis])
        ones = _literal(1, INT64, index.shape)
        hits = self._folded_by_index(INT64, line, ones, index, axis, ops.add)
        is_hit = self._compute(ops.minimum, INT64, line, hits, _literal(1, INT64, ()))
        ranks = _temporary(INT64, line)
        self._scan(ranks, is_hit, axis)
        slots = self._compute(ops.multiply, INT64, line, ranks, is_hit)
        compact = spliced(shape, axis, minimum(count, shape[axis]) + 1)
        own = self._taken(slots, index, axis)
        sums = self._folded_by_index(FLOAT64, compact, x, own, axis, ops.add)
        return self._taken(sums, slots.broadcast(shape), axis)

    # Running sums.

    @RULES.of(ops.cumsum)
    def _cumsum(self, op: Op, x: View, axis: int, exclusive: bool, reverse: bool) -> View:
        (y,) = op.outputs
        target = out = _temporary(y.dtype, y.shape, x)
        axis %= y.ndim
        if reverse:
            target, x = (_cut(view, axis, None, None, -1) for view in (target, x))
        if exclusive:
            target, x = self._after_zeros(target, axis), _cut(x, axis, None, -1)
        self._scan(target, x, axis)
        return out

    def _scan(self, target: View, x: View, axis: int) -> None:
        """Write the running sums of `x`. A few long ones run in parallel chunks."""
        wide = FLOAT64 if x.buffer.dtype.kind == "f" else x.buffer.dtype
        length, zero = x.shape[axis], _literal(0, wide, ())
        is_short = isinstance(length, int) and length <= 4 * SCAN_CHUNK
        if is_short or typical(product(spliced(x.shape, axis))) >= TYPICAL_SIZE:
            self._scan_from(zero, target, x, axis)
            return
        count = length // SCAN_CHUNK
        # Each chunk starts from the total of those before it, and so does what is left over.
        (whole_target, rest_target), (whole, rest) = (_chunks(v, axis, count) for v in (target, x))
        terms = self._compute(ops.cast, wide, whole.shape, whole)
        totals = self._reduce(ops.reduce_sum, terms, [axis + 1])
        starts = _temporary(wide, spliced(totals.shape, axis, count + 1))
        self._scan_from(zero, self._after_zeros(starts, axis), totals, axis)
        self._scan_from(_cut(starts, axis, None, -1), whole_target, whole, axis + 1)
        self._scan_from(_cut(starts, axis, count, None), rest_target, rest, axis + 1)

    def _scan_from(self, start: View, target: View, x: View, axis: int) -> None:
        domain = Domain.over(x.shape, _from_last([axis], x.shape))
        inputs = x, start.broadcast(x.shape)
        self._append(Node(ops.cumsum, inputs, target, domain, self._origin, is_whole=False))

    def _after_zeros(self, target: View, axis: int) -> View:
        """Write zeros at the first position of `axis`, and give the rest."""
        first = _cut(target, axis, None, 1)
        self._write(first, _literal(0, target.buffer.dtype, first.shape))
        return _cut(target, axis, 1, None)

    # Loops.

    @RULES.of(ops.loop)
    def _loop(
        self, op: Op, *inputs: View, body: Body, length: Dim, reverse: bool, **counts: int
    ) -> list[View]:
        firsts, slices, wholes = inputs_of(inputs, counts)
        own, (nexts, stacked, _) = inputs_of(body.inputs, counts), results_of(body.results, counts)
        rows, turn = Rows(length, reverse), copy.copy(self)
        turn.work, turn._producers = [], {}
        turn.views = dict(zip(own.wholes, wholes, strict=True))
        for x, stack in zip(own.stacks, slices, strict=True):
            turn.views[x] = rows.read(stack if has_rows(stack) else self._copy(stack))
        carries = []
        for x, y, first in zip(own.carries, nexts, firsts, strict=True):
            carries.append(carry := Carry(rows, x.type, keeps_all=not {x, y}.isdisjoint(stacked)))
            self._write(carry.first, first)
            turn.views[x] = carry.read()
        for inner in body.ops:
            turn.add(inner)
        stacks: dict[Variable, View] = {}
        for x, y, carry in zip(own.carries, nexts, carries, strict=True):
            carry.write(turn._as_row(y, wholes))
            stacks |= dict(zip((x, y), carry.stacks(), strict=True))
        for y in (y for y in stacked if y not in stacks):
            stacks[y] = rows.write(turn._as_row(y, wholes))
        self.work.append(Turns(length, rows.cursors, turn.work, self._origin))
        return [*(carry.last for carry in carries), *(stacks[y] for y in stacked)]

    def _as_row(self, variable: Variable, outer: Sequence[View]) -> View:
        """`variable` in a buffer that a cursor can move: if possible, the one it is made in."""
        view = self.views[variable]
        is_own = view.buffer.kind == "temporary" and all(view.buffer is not x.buffer for x in outer)
        if not is_own or not view.is_whole or view.buffer.is_packed:
            view = self._copy(view)
        view.buffer.kind = "row"
        return view

    # Steps that do not fuse.

    def _opaque(self, op: Op, inputs: Sequence[View]) -> tuple[View, ...]:
        if masks := len(op.attrs.get("given", ())):
            thin = (thinned(x, self._producers, self._compute) for x in inputs[-masks:])
            inputs = [*inputs[:-masks], *thin]
        read = (self._in_memory(x) if x.shape else View.of(self._scalar(x), ()) for x in inputs)
        # Heads that were split off a row then lie side by side again, ready to be joined.
        order = [*memory_order(inputs[0].strides[:-1]), len(inputs[0].shape) - 1]
        outputs = tuple(
            laid_out(Buffer("temporary", y.dtype, product(y.shape)), y.shape, order)
            if y.ndim == len(order)
            else _temporary(y.dtype, y.shape)
            for y in op.outputs
        )
        self.work.append(Opaque(op.definition, op.attrs, tuple(read), outputs, (self._origin,)))
        return outputs

    @RULES.of(ops.guard)
    def _guard(self, op: Op, x: View, is_valid: View, **_: Any) -> View:
        every = self._reduce(ops.reduce_min, is_valid, range(len(is_valid.shape)))
        self.work.append(Guard(self._scalar(every), (self._origin,)))
        return x

    @RULES.of(ops.keep_mask)
    def _keep_mask(self, op: Op, rate: View, key: View, position: View, **attrs: Any) -> View:
        return self._random_draws(op, key, position, rate=self._scalar(rate), **attrs)

    @RULES.of(ops.random_draws)
    def _random_draws(
        self,
        op: Op,
        key: View,
        position: View,
        shape: Shape,
        stream: int,
        offset: Dim,
        rate: Buffer | None = None,
    ) -> View:
        (y,) = op.outputs
        rows = y.shape[: y.ndim - len(shape)]
        runs = product(rows)
        counter = [
            self._scalar(x) if runs == 1 else self._copy(x.broadcast(rows)).buffer
            for x in (key, position)
        ]
        first, skipped = offset // DRAWS_PER_BLOCK, offset % DRAWS_PER_BLOCK
        size = ceil_divide(product(shape) + skipped, BIT_GROUP) * BIT_GROUP
        out = Buffer("temporary", y.dtype, runs * size, is_packed=rate is not None)
        self.work.append(
            Mask(
                rate, counter[0], counter[1], stream << STEP_BITS, first, out, (self._origin,), runs
            )
        )
        row = View.of(out, shape, skipped)
        return row.with_axes([(n, step * size) for n, step in View.of(out, rows).axes] + row.axes)

    @RULES.of(ops.arg_topk)
    def _arg_topk(self, op: Op, x: View, k: Dim, axis: int, largest: bool) -> View:
        (y,) = op.outputs
        axis %= y.ndim
        order = [*range(axis), *range(axis + 1, y.ndim), axis]
        x = x.transposed(order)
        x = self._in_memory(x) if x.is_contiguous and x.offset == 0 else self._copy(x)
        out = Buffer("temporary", INT64, product(y.shape))
        rows, length = product(x.shape[:-1]), x.shape[-1]
        self.work.append(TopK(x.buffer, out, rows, length, k, largest, (self._origin,)))
        return laid_out(out, y.shape, order)

    @RULES.of(ops.dot)
    def _dot(self, op: Op, a: View, b: View) -> View:
        (y,) = op.outputs
        # A transposed matrix times one column is better read as one row times the matrix.
        if y in self.turned or (y.ndim == 2 and y.shape[1] == 1 and a.strides[0] == 1):
            a, b = b.transposed((1, 0)), a.transposed((1, 0))
            return self._product(a, b, y.dtype, y.shape[::-1]).transposed((1, 0))
        return self._product(a, b, y.dtype, y.shape)

    def _product(self, a: View, b: View, dtype: DType, shape: Shape) -> View:
        *stack, rows, columns = shape
        depth = a.shape[-1]
        if len(b.shape) == 2:  # A stack times one matrix is one tall product.
            stack, rows = [], product((*stack, rows))
            a = self._reshaped(a, (rows, depth))
        two = (product(stack[:-1]), product(stack[-1:]))
        a, b = (
            self._matrices(self._reshaped(x.broadcast((*stack, *sizes)), (*two, *sizes)))
            for x, sizes in ((a, (rows, depth)), (b, (depth, columns)))
        )
        out = _temporary(dtype, shape)
        stacked = View.of(out.buffer, (*two, rows, columns))
        self.work.append(MatMul(a, b, stacked, (self._origin,)))
        return out

    def _matrices(self, x: View) -> View:
        """`x` as a MatMul reads it. If it is a copy, its source will do where the device allows."""
        count, source = self._abilities.axes_per_span, self._producers.get(x.buffer)
        if source and source.function == "copy" and _is_in_memory(source.arguments[0]):
            spanned = x.through(source.arguments[0], [1, 1, count, count])
            if spanned and count > 1:
                return spanned
        has_unit_stride = any(size == 1 or stride == 1 for size, stride in x.axes[-2:])
        x = self._in_memory(x) if has_unit_stride else self._copy(x)
        spare: list[tuple[Dim, Dim]] = [(1, 0)] * (count - 1)
        return x.with_axes([*x.axes[:2], *spare, x.axes[2], *spare, x.axes[3]])

    # Reductions.

    @RULES.of(Kind.REDUCTION)
    def _reduction(self, op: Op, x: View, dim: Any, **_: Any) -> View:
        (y,) = op.outputs
        function = op.definition
        assert isinstance(function, Primitive)
        axes = [axis for axis in axes_of(dim, len(x.shape)) if x.shape[axis] != 1]
        first = len(x.shape) - len(trimmed(x.shape))
        if first in axes and (chunk := _chunk_length(x, axes)):
            x, axes = self._reduce(function, x, axes, chunk), [first]
        return self._reshaped(self._reduce(function, x, axes), y.shape)

    def _reduce(self, function: Primitive, x: View, axes: Sequence[int], chunk: int = 0) -> View:
        if not (serial := _from_last(axes, x.shape)):
            return x
        shape = reduced_shape(x.shape, tuple(axes))
        if chunk:
            shape = spliced(shape, min(axes), ceil_divide(x.shape[min(axes)], chunk))
        out = _temporary(x.buffer.dtype, shape, x)
        domain = Domain.over(x.shape, serial, chunk)
        return self._append(Node(function, (x,), out, domain, self._origin))

    # The means that the above share.

    def _compute(
        self, function: Primitive | Literal["copy"], dtype: DType, shape: Shape, *inputs: View
    ) -> View:
        inputs = tuple(x.broadcast(shape) for x in inputs)
        out = _temporary(dtype, shape, *(() if function == "copy" else inputs))
        node = Node(function, inputs, out, Domain.over(shape), self._origin)
        if function != "copy" or not node.gathers:  # A reduction would scatter its results.
            node.domain, node.target, node.arguments = self._after_reduction(out, inputs)
        self._append(node)
        return out

    def _after_reduction(
        self, target: View, inputs: tuple[View, ...]
    ) -> tuple[Domain, View, tuple[View, ...]]:
        """What follows a reduction can run in the same kernel, after its loop, over its axes."""
        for x in reversed(inputs):
            source = self._producers.get(x.buffer)
            if not source or not source.domain.serial or source.domain.chunk:
                continue
            if source.is_read_in_step_by(x) and source.domain.reduced_shape == trimmed(x.shape):
                return source.domain, target, inputs
            is_reduced = source.domain.reduced_shape == trimmed(source.target.shape)
            # An input from another reduction, such as the mean of this one's results, comes later.
            others = {node.domain for y in inputs if (node := self._producers.get(y.buffer))}
            is_reduced &= not any(other.serial for other in others - {source.domain})
            moved = is_reduced and reindexed([target, *inputs], x, source.target)
            if moved:
                return source.domain, moved[0], tuple(moved[1:])
        return Domain.over(target.shape), target, inputs

    def _append(self, node: Node) -> View:
        self.work.append(node)
        if node.is_whole:
            self._producers[node.buffer] = node
        return node.target

    def _write(self, target: View, x: View, is_apart: bool = False) -> None:
        # The parts of a concatenation go straight to their places.
        whole, placed = self._joined.get(x.buffer, (x, []))
        is_plain = 0 < len(placed) <= _MOST_PARTS_MOVED and target.buffer.kind == "temporary"
        if is_plain and (moved := reindexed([target], x, whole)):
            for place, part in placed:
                self._write(moved[0].sliced(place), part, is_apart)
            return
        domain, target, inputs = self._after_reduction(target, (x.broadcast(target.shape),))
        self._append(
            Node("copy", inputs, target, domain, self._origin, is_whole=False, is_apart=is_apart)
        )

    def _accumulate(
        self,
        target: View,
        serial: Sequence[int],
        *inputs: View,
        step: Dim | None = None,
        combiner: Primitive = ops.add,
    ) -> None:
        domain = Domain.over(target.shape, _from_last(serial, target.shape))
        node = Node("accumulate", inputs, target, domain, self._origin, is_whole=False)
        node.step, node.combiner = step, combiner
        self._append(node)

    def _zeros(self, y: Variable, *like: View) -> View:
        out = _temporary(y.dtype, y.shape, *like)
        self._write(out, _literal(0, y.dtype, y.shape))
        return out

    def _copy(self, x: View) -> View:
        """A row-major copy."""
        return self._compute("copy", x.buffer.dtype, x.shape, x)

    def _reshaped(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or View.of(self._copy(x).buffer, shape)

    def _in_memory(self, x: View) -> View:
        return x if _is_in_memory(x) else self._copy(x)

    def _scalar(self, x: View) -> Buffer:
        """A buffer whose first element is the one value in `x`."""
        buffer = x.buffer
        if buffer.kind == "literal":
            return Buffer("constant", buffer.dtype, 1, np.array(buffer.source, buffer.dtype))
        return (self._in_memory(x) if x.offset == 0 else self._copy(x)).buffer


def turned_gradients(lowered: Lowered) -> set[Variable]:
    """Those of matrices that a product reads transposed. They are to lie as the matrices do."""
    made = (
        op.outputs[0] for op in lowered.ops if op.definition is ops.dot and op.role == "backward"
    )
    others = {x for op in lowered.ops if op.definition is not ops.transpose for x in op.inputs}
    return {y for y in made if y.ndim == 2} - others - set(lowered.results)


def _temporary(dtype: DType, shape: Shape, *like: View) -> View:
    """Row-major or, given views with as many axes, in the order that those have in memory."""
    buffer = Buffer("temporary", dtype, product(shape))
    strides = [view.strides[: len(shape)] for view in like if _is_in_memory(view)]
    return laid_out(buffer, shape, memory_order(*strides)) if strides else View.of(buffer, shape)


def _literal(value: Any, dtype: DType, shape: Shape) -> View:
    with np.errstate(over="ignore"):
        return View.of(Buffer("literal", dtype, 0, dtype.type(value).item()), ()).broadcast(shape)


def _is_widened(x: Variable) -> bool:
    """Whether it is float32 that only holds elements of float16 values, and zeros."""
    pending, seen = [x], {x}
    while pending and x.dtype == FLOAT32 and (op := pending[-1].producer):
        if not (carried(op) or (op.definition is ops.cast and op.inputs[0].dtype == FLOAT16)):
            break
        pending[-1:] = set(carried(op)) - seen
        seen.update(carried(op))
    return not pending


def _is_in_memory(view: View) -> bool:
    return not view.buffer.is_virtual and not view.buffer.is_packed


def _from_last(axes: Sequence[int], shape: Shape) -> frozenset[int]:
    return frozenset(axis - len(shape) for axis in axes if shape[axis] != 1)


def _held_still(table: View, axis: int, shape: Shape) -> View:
    """`table` over `shape`, which has the axes of some indices in place of `axis`."""
    span = len(shape) - len(table.shape) + 1
    strides = spliced(table.strides, axis, *[0] * span)
    return table.with_axes(list(zip(shape, strides, strict=True)))


def _is_sparse(shape: Shape, axis: int, count: Dim) -> bool:
    """Whether to expect that `count` indices reach few of a large table's rows, which are wide."""
    rows, width = typical(shape[axis]), typical(product(spliced(shape, axis)))
    is_large = width >= _SPARSE_WIDTH and rows * width >= _SPARSE_ELEMENTS
    return is_large and (isinstance(count, Size) or 2 * count <= rows)


def _cut(x: View, axis: int, start: Dim | None, end: Dim | None, step: int = 1) -> View:
    return x.sliced(spans(x.shape, [axis], [start], [end], [step]))


def _margins(x: View, inside: Sequence[Span]) -> Iterator[View]:
    """Views that cover all of `x` but `inside`, and that too unless it is worth leaving out."""
    lengths = (span.length for span in inside)
    is_solid = all(span.step == 1 and isinstance(span.first, int) for span in inside)
    if not is_solid or typical(product(lengths)) < max(_WORTH_MARGINS, typical(x.buffer.size) // 2):
        yield x
        return
    for axis, (first, _, length) in enumerate(inside):
        size, stride = x.axes[axis]
        if first != 0 and size - length == 2 * first:  # Both sides at once.
            yield x.with_axes(
                [
                    *x.axes[:axis],
                    (2, (first + length) * stride),
                    (first, stride),
                    *x.axes[axis + 1 :],
                ]
            )
        else:
            yield from (_cut(x, axis, *ends) for ends in ((None, first), (first + length, None)))


def _chunks(x: View, axis: int, count: Dim) -> tuple[View, View]:
    """`count` whole chunks of `axis`, and the rest as one. Both have two axes in its place."""
    before, (length, stride), after = x.axes[:axis], x.axes[axis], x.axes[axis + 1 :]
    whole = [(count, SCAN_CHUNK * stride), (SCAN_CHUNK, stride)]
    rest = [(1, 0), (length - count * SCAN_CHUNK, stride)]
    shift = count * SCAN_CHUNK * stride
    return x.with_axes([*before, *whole, *after]), x.with_axes([*before, *rest, *after], shift)


def _chunk_length(x: View, axes: Sequence[int]) -> int:
    """How many positions of the first axis make a chunk, or 0 if one chunk would hold all."""

    def per_position(others: Iterable[int]) -> int:
        sizes = (x.shape[axis] for axis in others if axis > min(axes))
        return max(math.prod(size if isinstance(size, int) else CHUNK_ROWS for size in sizes), 1)

    length = -(-CHUNK_ELEMENTS // per_position(range(len(x.shape))))
    length = max(length, -(-CHUNK_ROWS // per_position(axes)))
    first = x.shape[min(axes)]
    return 0 if isinstance(first, int) and first <= length else length

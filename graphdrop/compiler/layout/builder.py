"""The layout so far, and the means by which a primitive's rule adds to it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np

from graphdrop import ops
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.nodes import Domain, Node, Work, trimmed
from graphdrop.compiler.steps import Opaque
from graphdrop.compiler.thinning import thinned
from graphdrop.compiler.views import Buffer, Storage, View, laid_out, memory_order, reindexed
from graphdrop.ir.op import Op, Origin
from graphdrop.ir.primitive import Kind, Primitive, Rules, carried, kind_of, reaches_devices
from graphdrop.ir.sizes import Dim, Shape, product
from graphdrop.ir.types import FLOAT16, FLOAT32, DType
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.slices import Span, spans

_MOST_PARTS_MOVED = 8

# (layout, op, *views of its inputs, **attributes) -> the view of its result, or a loop's several.
RULES: Rules[Callable[..., Any]] = Rules("the layout", covers=reaches_devices)


class Layout:
    """`work` holds what computes the values added so far."""

    def __init__(self, abilities: Abilities) -> None:
        self.abilities = abilities
        self.work: list[Work] = []
        self.views: dict[Variable, View] = {}
        self.producers: dict[Buffer, Node] = {}
        # What each concatenation's buffer is made of: its view, and each part with its place.
        self.joined: dict[Buffer, tuple[View, list[tuple[list[Span], View]]]] = {}
        # The products to lay out by columns, since they are only ever used transposed.
        self.turned: Collection[Variable] = ()
        self.origin = Origin()

    def declare(self, variable: Variable, kind: Storage) -> Buffer:
        buffer = Buffer(kind, variable.dtype, product(variable.shape), variable.name)
        self.views[variable] = View.of(buffer, variable.shape)
        return buffer

    def add(self, op: Op) -> None:
        self.origin = op.origin
        inputs = [self.views[x] for x in op.inputs]
        is_whole = not op.definition.is_primitive or op.definition in self.abilities.takes_whole
        if self.abilities.reads_float16 and (is_whole or op.definition is ops.dot):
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
        return self.compute(ops.cast, FLOAT16, x.shape, self.views[x])

    def add_result(self, variable: Variable) -> View:
        """A view of `variable` whose buffer can be handed to the user."""
        view = self.views[variable]
        if view.buffer.kind != "temporary" or not view.is_whole or view.buffer.is_packed:
            view = self.copy(view)
        view.buffer.kind = "result"
        return view

    @RULES.of(Kind.ELEMENTWISE)
    def _elementwise(self, op: Op, *inputs: View, **_: Any) -> View:
        (y,) = op.outputs
        assert isinstance(op.definition, Primitive)
        return self.compute(op.definition, y.dtype, y.shape, *inputs)

    @RULES.of(ops.assign)
    def _assign(self, op: Op, target: View, value: View) -> View:
        self.write(target, value)
        return target

    def _opaque(self, op: Op, inputs: Sequence[View]) -> tuple[View, ...]:
        if masks := len(op.attrs.get("given", ())):
            thin = (thinned(x, self.producers, self.compute) for x in inputs[-masks:])
            inputs = [*inputs[:-masks], *thin]
        read = (self.in_memory(x) if x.shape else View.of(self.scalar(x), ()) for x in inputs)
        # Heads that were split off a row then lie side by side again, ready to be joined.
        order = [*memory_order(inputs[0].strides[:-1]), len(inputs[0].shape) - 1]
        outputs = tuple(
            laid_out(Buffer("temporary", y.dtype, product(y.shape)), y.shape, order)
            if y.ndim == len(order)
            else temporary(y.dtype, y.shape)
            for y in op.outputs
        )
        self.work.append(Opaque(op.definition, op.attrs, tuple(read), outputs, (self.origin,)))
        return outputs

    # What the rules build with.

    def compute(
        self, function: Primitive | Literal["copy"], dtype: DType, shape: Shape, *inputs: View
    ) -> View:
        inputs = tuple(x.broadcast(shape) for x in inputs)
        out = temporary(dtype, shape, *(() if function == "copy" else inputs))
        node = Node(function, inputs, out, Domain.over(shape), self.origin)
        if function != "copy" or not node.gathers:  # A reduction would scatter its results.
            node.domain, node.target, node.arguments = self._after_reduction(out, inputs)
        self.append(node)
        return out

    def _after_reduction(
        self, target: View, inputs: tuple[View, ...]
    ) -> tuple[Domain, View, tuple[View, ...]]:
        """What follows a reduction can run in the same kernel, after its loop, over its axes."""
        for x in reversed(inputs):
            source = self.producers.get(x.buffer)
            if not source or not source.domain.serial or source.domain.chunk:
                continue
            if source.is_read_in_step_by(x) and source.domain.reduced_shape == trimmed(x.shape):
                return source.domain, target, inputs
            is_reduced = source.domain.reduced_shape == trimmed(source.target.shape)
            # An input from another reduction, such as the mean of this one's results, comes later.
            others = {node.domain for y in inputs if (node := self.producers.get(y.buffer))}
            is_reduced &= not any(other.serial for other in others - {source.domain})
            moved = is_reduced and reindexed([target, *inputs], x, source.target)
            if moved:
                return source.domain, moved[0], tuple(moved[1:])
        return Domain.over(target.shape), target, inputs

    def append(self, node: Node) -> View:
        self.work.append(node)
        if node.is_whole:
            self.producers[node.buffer] = node
        return node.target

    def write(self, target: View, x: View, is_apart: bool = False) -> None:
        # The parts of a concatenation go straight to their places.
        whole, placed = self.joined.get(x.buffer, (x, []))
        is_plain = 0 < len(placed) <= _MOST_PARTS_MOVED and target.buffer.kind == "temporary"
        if is_plain and (moved := reindexed([target], x, whole)):
            for place, part in placed:
                self.write(moved[0].sliced(place), part, is_apart)
            return
        domain, target, inputs = self._after_reduction(target, (x.broadcast(target.shape),))
        self.append(
            Node("copy", inputs, target, domain, self.origin, is_whole=False, is_apart=is_apart)
        )

    def accumulate(
        self,
        target: View,
        serial: Sequence[int],
        *inputs: View,
        step: Dim | None = None,
        combiner: Primitive = ops.add,
    ) -> None:
        domain = Domain.over(target.shape, from_last(serial, target.shape))
        node = Node("accumulate", inputs, target, domain, self.origin, is_whole=False)
        node.step, node.combiner = step, combiner
        self.append(node)

    def zeros(self, y: Variable, *like: View) -> View:
        out = temporary(y.dtype, y.shape, *like)
        self.write(out, literal(0, y.dtype, y.shape))
        return out

    def copy(self, x: View) -> View:
        """A row-major copy."""
        return self.compute("copy", x.buffer.dtype, x.shape, x)

    def reshaped(self, x: View, shape: Shape) -> View:
        return x.reshaped(shape) or View.of(self.copy(x).buffer, shape)

    def in_memory(self, x: View) -> View:
        return x if is_in_memory(x) else self.copy(x)

    def scalar(self, x: View) -> Buffer:
        """A buffer whose first element is the one value in `x`."""
        buffer = x.buffer
        if buffer.kind == "literal":
            return Buffer("constant", buffer.dtype, 1, np.array(buffer.source, buffer.dtype))
        return (self.in_memory(x) if x.offset == 0 else self.copy(x)).buffer


def temporary(dtype: DType, shape: Shape, *like: View) -> View:
    """Row-major or, given views with as many axes, in the order that those have in memory."""
    buffer = Buffer("temporary", dtype, product(shape))
    strides = [view.strides[: len(shape)] for view in like if is_in_memory(view)]
    return laid_out(buffer, shape, memory_order(*strides)) if strides else View.of(buffer, shape)


def literal(value: Any, dtype: DType, shape: Shape) -> View:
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


def is_in_memory(view: View) -> bool:
    return not view.buffer.is_virtual and not view.buffer.is_packed


def from_last(axes: Sequence[int], shape: Shape) -> frozenset[int]:
    return frozenset(axis - len(shape) for axis in axes if shape[axis] != 1)


def cut(x: View, axis: int, start: Dim | None, end: Dim | None, step: int = 1) -> View:
    return x.sliced(spans(x.shape, [axis], [start], [end], [step]))

"""Turns one run of a random program into many successive runs at once.

Each value that depends on the run's number gets a new first axis, with a row per run. No
primitive mixes those rows, so row r is what run r computes alone, whatever the program does
with its own batch. What the runs share is split off, to be computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from graphdrop import ops
from graphdrop.base import philox
from graphdrop.ir.formula import as_tuple
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.primitive import Kind, Rules, kind_of
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, symbol
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.attention import Given
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.transforms.lowering import Lowered, as_primitives

RUNS = symbol("#runs")
_ATTENTION = (ops.attention, ops.attention_gradient)

# What has no inputs is the same in all runs, but for `run_position`.
_RULES: Rules[Callable[..., Variable]] = Rules(
    "vmap", covers=lambda each: each.kind not in (Kind.SOURCE, Kind.HOST) and not each.writes_state
)


class Batched(NamedTuple):
    shared: Lowered
    # It is fed the original feeds and then the results of `shared`. `RUNS` is one of its sizes.
    varying: Lowered


def batch_runs(lowered: Lowered) -> Batched | None:
    """The runs from the current one on, or None if all would be alike. No state may be written."""
    varies = _downstream(lowered.ops, _run_numbers(lowered.ops))
    if not varies.issuperset(lowered.results):
        return None
    if any(_given(op).rate in varies for op in lowered.ops if op.definition in _ATTENTION):
        return batch_runs(as_primitives(lowered))  # The whole op has one rate for all its runs.
    shared = _handed_over(lowered, varies)
    graph = Graph()
    new = {x: graph.declare(x.name, x.type, x.kind, x.location) for x in lowered.state}
    for x in (*lowered.feeds, *shared):
        new[x] = graph.declare(x.name, x.type, "input", x.location)
    for op in lowered.ops:
        with Building(graph, op.origin):
            inputs = [new[x] for x in op.inputs]
            if op.outputs[0] in varies:
                outputs = _ForAllRuns(op, [x in varies for x in op.inputs]).apply(inputs)
            else:
                outputs = op.definition(*inputs, **op.attrs)
        for old, twin in zip(op.outputs, as_tuple(outputs), strict=True):
            new.setdefault(old, twin)
    feeds, results = ([new[x] for x in old] for old in (lowered.feeds + shared, lowered.results))
    state = [new[x] for x in lowered.state]
    return Batched(
        replace(lowered, ops=needed_ops(lowered.ops, shared), results=shared),
        Lowered(needed_ops(graph.ops, results), feeds, state, results, [], graph),
    )


def _run_numbers(work: Sequence[Op]) -> set[Variable]:
    return {op.outputs[0] for op in work if op.definition is ops.run_position}


def _downstream(work: Sequence[Op], sources: set[Variable]) -> set[Variable]:
    reached = set(sources)
    for op in work:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def _handed_over(lowered: Lowered, varies: set[Variable]) -> list[Variable]:
    """The shared values that take work, as views do not, and that the varying part reads."""
    from_data = _downstream(lowered.ops, {*lowered.feeds, *lowered.state})
    read, handed = set(lowered.results), []
    for op in reversed(lowered.ops):
        for y in (y for y in op.outputs if y in read):
            if y in from_data and y not in varies and kind_of(op) is not Kind.VIEW:
                handed.append(y)
            else:
                read.update(op.inputs)
    return handed[::-1]


def _given(attention: Op) -> Given:
    names = attention.attrs["given"]
    return Given.of(names, tuple(attention.inputs[len(attention.inputs) - len(names) :]))


class _ForAllRuns:
    """Builds one op for all the runs."""

    def __init__(self, op: Op, varies: Sequence[bool]) -> None:
        self.op, self.varies = op, varies
        self.shape = (RUNS, *op.outputs[0].shape)

    def apply(self, inputs: Sequence[Variable]) -> Variable:
        return _RULES[self.op.definition](self, *inputs, **self.op.attrs)

    def same(self, *inputs: Variable, **changes: Any) -> Variable:
        return self.op.definition(*inputs, **{**self.op.attrs, **changes})

    def aligned(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The inputs, with the runs on the axis where broadcasting finds the result's."""
        return [
            reshaped(x, (RUNS, *[1] * (len(self.shape) - x.ndim), *x.shape[1:])) if varies else x
            for x, varies in zip(inputs, self.varies, strict=True)
        ]

    def repeated(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The inputs, each with a row per run."""
        return [
            x if varies else ops.broadcast_to(x, shape=(RUNS, *x.shape))
            for x, varies in zip(inputs, self.varies, strict=True)
        ]

    def moved(self, axes: Any) -> tuple[int, ...]:
        """Axes of the original first input, as they are numbered now."""
        return tuple(axis + 1 for axis in axes_of(axes, self.op.inputs[0].ndim))

    # The stacks of `dot` broadcast, and a stack times one matrix is one tall product.
    @_RULES.of(Kind.ELEMENTWISE, ops.dot)
    def elementwise(self, *inputs: Variable, **_: Any) -> Variable:
        return self.same(*self.aligned(inputs))

    @_RULES.of(Kind.COLLECTIVE)
    def collective(self, x: Variable, **_: Any) -> Variable:
        return self.same(x)

    @_RULES.of(ops.run_position)
    def run_position(self) -> Variable:
        return self.same() + ops.iota(shape=(RUNS,))

    @_RULES.of(ops.random_draws)
    def random_draws(self, key: Variable, positions: Variable, **_: Any) -> Variable:
        return self.same(key, positions)

    @_RULES.of(ops.keep_mask)
    def keep_mask(
        self, rate: Variable, key: Variable, position: Variable, **attrs: Any
    ) -> Variable:
        if not self.varies[0]:
            return self.same(rate, key, position)
        # A mask has one rate for all its rows, so compare with the draws as it would.
        threshold = ops.floor(philox.threshold(self.aligned([rate, key, position])[0]))
        return threshold <= ops.random_draws(key, position, **attrs).astype(FLOAT64) + 2.0**31

    @_RULES.of(*_ATTENTION)
    def attention(self, *inputs: Variable, given: tuple[str, ...], **_: Any) -> Variable:
        """The runs are one more axis of the stack, each with its own position."""
        first, stack = len(inputs) - len(given), self.shape[:-2]
        operands = self.aligned(inputs)
        operands[:first] = (
            ops.broadcast_to(x, shape=(*stack, *x.shape[-2:])) for x in operands[:first]
        )
        if "position" in given:
            at = first + given.index("position")
            operands[at] = ops.broadcast_to(inputs[at], shape=(RUNS,))
        return self.same(*operands)

    @_RULES.of(ops.guard)
    def guard(self, x: Variable, is_valid: Variable, **_: Any) -> Variable:
        return self.same(*self.repeated([x, is_valid]))

    @_RULES.of(Kind.REDUCTION)
    def reduce(self, x: Variable, dim: Any, **_: Any) -> Variable:
        return self.same(x, dim=self.moved(dim))

    @_RULES.of(ops.reshape)
    def reshape(self, x: Variable, **_: Any) -> Variable:
        return self.same(x, shape=self.shape)

    @_RULES.of(ops.broadcast_to)
    def broadcast_to(self, x: Variable, **_: Any) -> Variable:
        return self.same(*self.aligned([x]), shape=self.shape)

    @_RULES.of(ops.transpose)
    def transpose(self, x: Variable, perm: Any) -> Variable:
        return self.same(x, perm=(0, *self.moved(perm)))

    @_RULES.of(ops.slice)
    def slice(self, x: Variable, axes: Any, **_: Any) -> Variable:
        return self.same(x, axes=self.moved(axes))

    @_RULES.of(ops.unslice)
    def unslice(self, x: Variable, axes: Any, **_: Any) -> Variable:
        return self.same(x, axes=self.moved(axes), shape=self.shape)

    @_RULES.of(ops.concat)
    def concat(self, *parts: Variable, axis: int) -> Variable:
        return self.same(*self.repeated(parts), axis=self.moved(axis)[0])

    @_RULES.of(ops.windows, ops.cumsum, ops.arg_topk)
    def along_axis(self, x: Variable, axis: int, **_: Any) -> Variable:
        return self.same(x, axis=self.moved(axis)[0])

    @_RULES.of(ops.overlap_add)
    def overlap_add(self, x: Variable, axis: int, **_: Any) -> Variable:
        return self.same(x, axis=axis % self.op.outputs[0].ndim + 1)

    @_RULES.of(ops.take)
    def take(self, x: Variable, index: Variable, axis: int) -> Variable:
        if not self.varies[1]:
            return self.same(x, index, axis=axis + 1)
        if self.varies[0]:  # Lay the runs' tables end to end, and send each run to its own.
            length, x = x.shape[axis + 1], moved_axis(x, 0, axis)
            x = reshaped(x, (*x.shape[:axis], RUNS * length, *x.shape[axis + 2 :]))
            index = _apart(index, length)
        return moved_axis(self.same(x, index), axis, 0)

    @_RULES.of(ops.take_along)
    def take_along(self, x: Variable, index: Variable, axis: int) -> Variable:
        return self.same(*self.repeated([x, index]), axis=axis + 1)

    @_RULES.of(ops.put)
    def put(self, x: Variable, index: Variable, axis: int, **_: Any) -> Variable:
        places = index if self.varies[1] else reshaped(index, (1, *index.shape))
        return self.same(self.repeated([x, index])[0], places, axis=axis + 1)


def _apart(index: Variable, length: Dim) -> Variable:
    return index + ops.iota(shape=index.shape) * length

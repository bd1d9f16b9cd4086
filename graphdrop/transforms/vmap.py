"""vmap: one op for many runs of a program, or for many turns of a loop.

Each value that differs between them gets a new first axis. No primitive mixes its rows, so row r
is what run r computes alone, whatever the program does with its own batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.base import philox
from graphdrop.ir.body import Body
from graphdrop.ir.formula import as_tuple
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, downstream
from graphdrop.ir.primitive import Kind, Rules
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import FLOAT64, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.ops.primitives.views import moved_axis, reshaped

ATTENTION = (ops.attention, ops.attention_gradient)

# What has no inputs is the same in all runs, but for `run_position`.
_RULES: Rules[Callable[..., Variable]] = Rules(
    "vmap", covers=lambda each: each.kind not in (Kind.SOURCE, Kind.HOST) and not each.writes_state
)


def vmapped(
    op: Op, inputs: Sequence[Variable], varies: Sequence[bool], count: Dim
) -> tuple[Variable, ...]:
    """`op` for `count` runs, or turns of a loop. The inputs that vary have a row for each."""
    return as_tuple(_Batcher(op, varies, count).apply(inputs))


def rebuild(
    op: Op, new: Mapping[Variable, Variable], varies: Container[Variable], count: Dim
) -> dict[Variable, Variable]:
    """Build `op` on the `new` forms of its inputs, vmapped if it varies. Maps its results."""
    inputs = [new[x] for x in op.inputs]
    if op.outputs[0] in varies:
        outputs = vmapped(op, inputs, [x in varies for x in op.inputs], count)
    else:
        outputs = op.definition.apply(*inputs, **op.attrs)
    return dict(zip(op.outputs, outputs, strict=True))


class _Batcher:
    """Builds one op for all the runs."""

    def __init__(self, op: Op, varies: Sequence[bool], count: Dim) -> None:
        self.op, self.varies, self.count = op, varies, count
        self.shape = (self.count, *op.outputs[0].shape)

    def apply(self, inputs: Sequence[Variable]) -> Variable:
        return _RULES[self.op.definition](self, *inputs, **self.op.attrs)

    def same(self, *inputs: Variable, **changes: Any) -> Variable:
        return self.op.definition(*inputs, **{**self.op.attrs, **changes})

    def aligned(self, inputs: Sequence[Variable], rank: int | None = None) -> list[Variable]:
        """The last inputs, with the runs on the first of `rank` axes, or of the result's."""
        rank = len(self.shape) if rank is None else rank
        return [
            reshaped(x, (self.count, *[1] * (rank - x.ndim), *x.shape[1:])) if varies else x
            for x, varies in zip(inputs, self.varies[-len(inputs) :], strict=True)
        ]

    def repeated(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The inputs, each with a row per run."""
        return [
            x if varies else ops.broadcast_to(x, shape=(self.count, *x.shape))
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
        return self.same() + ops.iota(shape=(self.count,))

    @_RULES.of(ops.random_draws)
    def random_draws(self, key: Variable, position: Variable, **_: Any) -> Variable:
        return self.same(*self.counter(key, position))

    def counter(self, key: Variable, position: Variable) -> list[Variable]:
        return self.aligned([key, position], len(self.shape) - len(self.op.attrs["shape"]))

    @_RULES.of(ops.keep_mask)
    def keep_mask(
        self, rate: Variable, key: Variable, position: Variable, **attrs: Any
    ) -> Variable:
        counter = self.counter(key, position)
        if not self.varies[0]:
            return self.same(rate, *counter)
        # A mask has one rate for all its rows, so compare with the draws as it would.
        threshold = ops.floor(philox.threshold(self.aligned([rate, key, position])[0]))
        return threshold <= ops.random_draws(*counter, **attrs).astype(FLOAT64) + 2.0**31

    @_RULES.of(*ATTENTION)
    def attention(self, *inputs: Variable, given: tuple[str, ...], **_: Any) -> Variable:
        """The runs are one more axis of the stack, each with its own position."""
        first, stack = len(inputs) - len(given), self.shape[:-2]
        operands = self.aligned(inputs)
        operands[:first] = (
            ops.broadcast_to(x, shape=(*stack, *x.shape[-2:])) for x in operands[:first]
        )
        if "position" in given:
            at = first + given.index("position")
            operands[at] = ops.broadcast_to(inputs[at], shape=(self.count,))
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
            x = reshaped(x, (*x.shape[:axis], self.count * length, *x.shape[axis + 2 :]))
            index = index + ops.iota(shape=index.shape) * length
        return moved_axis(self.same(x, index), axis, 0)

    @_RULES.of(ops.take_along)
    def take_along(self, x: Variable, index: Variable, axis: int) -> Variable:
        return self.same(*self.repeated([x, index]), axis=axis + 1)

    @_RULES.of(ops.put)
    def put(self, x: Variable, index: Variable, axis: int, **_: Any) -> Variable:
        places = index if self.varies[1] else reshaped(index, (1, *index.shape))
        return self.same(self.repeated([x, index])[0], places, axis=axis + 1)

    @_RULES.of(ops.put_into)
    def put_into(self, *inputs: Variable, axis: int, reduction: str) -> Sequence[Variable]:
        return ops.put_into.apply(*self.repeated(inputs), axis=axis + 1, reduction=reduction)

    @_RULES.of(ops.loop)
    def loop(self, *inputs: Variable, body: Body, **attrs: Any) -> list[Variable]:
        """One loop, in which every carry has a row for each run."""
        given, own = inputs_of(inputs, attrs), inputs_of(body.inputs, attrs)
        varies = {*own.carries, *itertools.compress(body.inputs, self.varies)}
        varies = downstream(body.ops, varies)
        slices = [
            moved_axis(x, 0, 1) if row in varies else x
            for x, row in zip(given.stacks, own.stacks, strict=True)
        ]
        outer = [*self.repeated(inputs)[: len(own.carries)], *slices, *given.wholes]
        turn = Graph()
        types = [TensorType(x.dtype, (self.count,) * (x in varies) + x.shape) for x in body.inputs]
        new = dict(zip(body.inputs, stand_ins := turn.stand_ins(types), strict=True))
        for op in body.ops:
            with Building(turn, op.origin):
                new |= rebuild(op, new, varies, self.count)
        with Building(turn):
            results = [
                new[y] if y in varies else ops.broadcast_to(new[y], shape=(self.count, *y.shape))
                for y in body.results
            ]
        made = ops.loop.apply(*outer, body=Body(stand_ins, turn.ops, results), **attrs)
        last, stacks, _ = results_of(made, attrs)
        return [*last, *(moved_axis(y, 1, 0) for y in stacks)]

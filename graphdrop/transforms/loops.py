"""Lowers a `scan` to a `loop` that holds only what must run turn by turn.

What is the same in all turns is computed once (loop-invariant code motion). Other work that no
carry waits for is vmapped over the turns: before the loop if it reads no carry, like an RNN's
input product, and otherwise after it. A sum of products over the turns, which is what a weight's
gradient is, becomes one product.

The loop offers a stack of every value in it. So scans with one recurrence lower to one loop,
whatever else they return, and a gradient shares the forward pass. `pruned` drops what is unread.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.base import philox
from graphdrop.ir.body import Body
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.primitive import Kind, Primitive, kind_of
from graphdrop.ir.scope import Building, current_origin, target_graph
from graphdrop.ir.sizes import Dim, product, typical
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.ops.primitives.sources import filled_like
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.transforms.pruning import pruned
from graphdrop.transforms.vmap import vmapped

# A value is never stacked if it is this many times larger than all that a turn takes and gives.
_MOST_GROWTH = 16
_ALWAYS_SMALL = 256


def lower_scan(
    inputs: Sequence[Variable], attrs: Mapping[str, Any], turn: Graph, key: Variable
) -> tuple[Variable, ...]:
    """Add the scan's work to the current graph. `turn` lowers the body, with `key` for a seed."""
    return _Lowering(inputs, attrs, turn, key).results()


class _Lowering:
    def __init__(
        self,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        turn: Graph,
        key: Variable,
    ) -> None:
        self.graph, self.origin = target_graph(), current_origin()
        self.length: Dim = attrs["length"]
        self.reverse: bool = attrs["reverse"]
        given = inputs_of(inputs, attrs)
        rows = [TensorType(x.dtype, x.shape[1:]) for x in given.stacks]
        types = [*(x.type for x in given.carries), *rows, *(x.type for x in given.wholes)]
        self.turn = turn
        stand_ins = self.turn.stand_ins(types)
        with Building(self.turn):
            made = attrs["body"].inline(stand_ins, self._origin_of)
        self.ops = pruned(self.turn.ops, made)
        own, self.made = inputs_of(stand_ins, attrs), results_of(made, attrs)
        self.carries = list(zip(own.carries, given.carries, self.made.carries, strict=True))
        # For each value of a turn, what stands for it outside: itself, its stack, or its sum.
        self.wholes = dict(zip(own.wholes, given.wholes, strict=True))
        self.stacks = dict(zip(own.stacks, given.stacks, strict=True))
        self.stacks[key] = philox.turn_key(ops.run_seed(), ops.iota(shape=(self.length,)))
        self.totals: dict[Variable, Variable] = {}
        sizes = map(_size, [*own.carries, *own.stacks, *self.made.stacks])
        self.limit = max([_ALWAYS_SMALL, *(_MOST_GROWTH * size for size in sizes)])
        # Stacked draws cost as much time, so they must not take a higher order of memory than `xs`.
        self.draw_limit = _MOST_GROWTH * max(map(_size, own.stacks), default=1)
        self.bulky: set[Variable] = set()

    def results(self) -> tuple[Variable, ...]:
        tied = self._lift()
        summed, terms = self._terms()
        accumulated = [y for y in terms if y in self.bulky]
        wanted = [*self.made.stacks, *(x for x in terms if x not in self.bulky)]
        # What reads or makes a bulky value cannot wait until after the loop.
        behind = set(needed_ops(tied, [*wanted, *(x for op in summed for x in self._factors(op))]))
        late = [op for op in tied if op in behind]
        roots = [y for op in late if self._is_bulky(op) for y in op.outputs]
        last = self._loop(roots, accumulated)
        for op in late:
            if not self._is_bulky(op) and any(y not in self.stacks for y in op.outputs):
                self._vmap(op)
        for y in terms:
            if y not in self.totals:
                self.totals[y] = ops.reduce_sum(self._stack(y), dim=0)
        for op in summed:
            with Building(self.graph, op.origin):
                self.totals[op.outputs[0]] = self._total(op)
        totals = [self.totals[y] for y in self.made.wholes]
        return (*last, *map(self._stack, self.made.stacks), *totals)

    def _origin_of(self, op: Op) -> Origin:
        return self.origin._replace(location=op.location)

    def _lift(self) -> list[Op]:
        """Compute what needs no carry ahead of the loop, and give the other ops."""
        tied = []
        for op in self.ops:
            if all(x in self.wholes for x in op.inputs):
                inputs = [self.wholes[x] for x in op.inputs]
                outputs = self.graph.append(op.definition, inputs, op.attrs, op.origin)
                self.wholes.update(zip(op.outputs, outputs, strict=True))
                continue
            if kind_of(op) is Kind.VIEW:
                self.bulky.update(op.outputs if op.inputs[0] in self.bulky else ())
            else:
                self.bulky.update(y for y in op.outputs if _size(y) > self.limit)
            is_known = all(x in self.wholes or x in self.stacks for x in op.inputs)
            is_large_draw = op.is_random and _size(op.outputs[0]) > self.draw_limit
            if is_known and not (self._is_bulky(op) or is_large_draw):
                self._vmap(op)
            else:
                tied.append(op)
        return tied

    def _is_bulky(self, op: Op) -> bool:
        return not self.bulky.isdisjoint((*op.inputs, *op.outputs))

    def _vmap(self, op: Op) -> None:
        varies = [x not in self.wholes for x in op.inputs]
        inputs = [self.wholes[x] if x in self.wholes else self.stacks[x] for x in op.inputs]
        with Building(self.graph, op.origin):
            outputs = vmapped(op, inputs, varies, self.length)
        self.stacks.update(zip(op.outputs, outputs, strict=True))

    def _stack(self, y: Variable) -> Variable:
        if y in self.wholes:
            return ops.broadcast_to(self.wholes[y], shape=(self.length, *y.shape))
        return self.stacks[y]

    # The sums over the turns.

    def _terms(self) -> tuple[list[Op], list[Variable]]:
        """The ops whose sum follows from their inputs, and the values that must be added up."""
        terms, summed = dict.fromkeys(self.made.wholes), []
        for op in reversed(self.ops):
            if op.outputs[0] in terms and (self._factors(op) or self._commutes_with_sum(op)):
                summed.append(op)
                del terms[op.outputs[0]]
                terms.update(dict.fromkeys(() if self._factors(op) else op.inputs))
        return summed[::-1], list(terms)

    def _factors(self, op: Op) -> Sequence[Variable]:
        """The inputs of an op that is itself a sum, which can run over the turns as well."""
        sums = op.definition is ops.dot or (
            op.definition is ops.put and op.attrs["reduction"] == "add"
        )
        are_stacked = not any(x in self.wholes or x in self.bulky for x in op.inputs)
        return op.inputs if sums and are_stacked else ()

    def _commutes_with_sum(self, op: Op) -> bool:
        y = op.outputs[0]
        rounds = op.definition is ops.cast and op.inputs[0].dtype.kind == y.dtype.kind == "f"
        is_linear = rounds or (isinstance(op.definition, Primitive) and op.definition.is_linear)
        return is_linear and y not in self.wholes and all(_size(x) <= _size(y) for x in op.inputs)

    def _total(self, op: Op) -> Variable:
        if not self._factors(op):
            return op.definition(*(self.totals[x] for x in op.inputs), **op.attrs)
        a, b = map(self._stack, op.inputs)
        if op.definition is ops.put:
            a, b = (moved_axis(x, 0, op.attrs["axis"]) for x in (a, b))
            return ops.put(a, b, **{**op.attrs, "span": op.attrs["span"] + 1})
        a, b, depth = moved_axis(a, 0, -2), moved_axis(b, 0, -3), self.length * a.shape[-1]
        a, b = reshaped(a, (*a.shape[:-2], depth)), reshaped(b, (*b.shape[:-3], depth, b.shape[-1]))
        return ops.dot(a, b)

    # The loop itself.

    def _loop(self, roots: Sequence[Variable], accumulated: Sequence[Variable]) -> list[Variable]:
        """Add a loop for the carries and `roots`, and give the carries' last values."""
        carries = list(self.carries)
        with Building(self.turn), self.turn.recording() as additions:
            for term in map(widened, accumulated):
                (total,) = self.turn.stand_ins([term.type])
                with Building(self.graph):
                    zeros = filled_like(term, 0)
                carries.append((total, zeros, total + term))
        nexts = [after for _, _, after in carries]
        # Elementwise work on a slice stays inside, where it fuses and needs no memory.
        fused = (Kind.ELEMENTWISE, Kind.VIEW)
        inside = [
            op
            for op in self.ops + additions
            if op.outputs[0] not in self.wholes
            and (op.outputs[0] not in self.stacks or kind_of(op) in fused)
        ]
        inside = needed_ops(inside, [*nexts, *roots])
        own = {*(x for x, _, _ in carries), *(y for op in inside for y in op.outputs)}
        read = dict.fromkeys([*(x for op in inside for x in op.inputs), *nexts])
        slices = [x for x in read if x not in own and x not in self.wholes]
        wholes = [x for x in read if x in self.wholes]
        offered = [x for x, _, _ in self.carries]
        offered += [y for op in inside if kind_of(op) is not Kind.VIEW for y in op.outputs]
        offered = [y for y in offered if y not in self.bulky and y not in self.stacks]
        if not (nexts or offered):
            return []
        outputs = ops.loop.apply(
            *(first for _, first, _ in carries),
            *(self.stacks[x] for x in slices),
            *(self.wholes[x] for x in wholes),
            body=Body([*(x for x, _, _ in carries), *slices, *wholes], inside, nexts + offered),
            length=self.length,
            carries=len(carries),
            slices=len(slices),
            reverse=self.reverse,
        )
        self.stacks.update(zip(offered, outputs[len(carries) :], strict=True))
        for term, total in zip(accumulated, outputs[len(self.carries) :], strict=False):
            self.totals[term] = total.astype(term.dtype)
        return list(outputs[: len(self.carries)])


def _size(value: Variable) -> int:
    return typical(product(value.shape))

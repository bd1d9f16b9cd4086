"""Computes ahead of time what no run can change.

Left alone: an op that is random, writes state, or depends on a run-time size or on the step; one
that would fail; and one whose result would take more bytes than what it replaces, so that a
broadcast stays a broadcast and a shared table is not stored twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from graphdrop import ops
from graphdrop.base.errors import blame_of
from graphdrop.ir.op import Op, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import symbols_in
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import constant
from graphdrop.ops.opaque import OPAQUE
from graphdrop.passes.weights import NODE_BYTES, TOO_LARGE, bytes_of, derived, is_too_large
from graphdrop.rewrite import IN_A_GRADIENT, Skip, analysis, is_private, program_of, rule
from graphdrop.runtime.executor import Executor
from graphdrop.transforms.lowering import lower

# By how much a value on the way to a folded result may exceed what it is computed from.
MAX_GROWTH = 4096
# What the values inside an op's formula may take, beyond the size of its own inputs and results.
MAX_WORKSPACE = 1 << 26
# The reference executor goes through a window's positions, and a loop's turns, in Python.
MAX_TURNS = 1024

_VARIES = Skip("its inputs are not all constant")


@rule(preserves_values=True)
def fold_constants(op: Op) -> Sequence[Variable] | Skip:
    """Replace an op on constants by its result. Weights are not constants: they can be assigned."""
    return _of_constants(program_of(op.outputs[0])).replacements(op)


@rule(preserves_values=True, reads_weights=True)
def fold_weights(op: Op) -> Sequence[Variable] | Skip:
    """Replace an op on weights that stay fixed by a new weight. Returns a snapshot."""
    return _of_weights(program_of(op.outputs[0])).replacements(op)


class _Folding:
    """Evaluates all that it can in one walk, so that a long chain folds in one sweep."""

    def __init__(self, program: Program, weights: Sequence[Variable]) -> None:
        self.state = program.state
        # For each value that is known ahead of time, the first weight behind it, if any is.
        self.known: dict[Variable, Variable | None] = {weight: weight for weight in weights}
        self.values: dict[Variable, Array] = {}
        self.obstacles: dict[Op, Skip] = {}
        # What a file spends on an op, and on all that only it needs.
        self.costs: dict[Op, int] = {}
        for op in program.ops:
            if obstacle := self._obstacle(op) or self._fold(op):
                self.obstacles[op] = obstacle
            else:
                self.costs[op] = self._cost(op)

    def replacements(self, op: Op) -> Sequence[Variable] | Skip:
        if op in self.obstacles:
            return self.obstacles[op]
        if not op.inputs:
            return Skip("it is a constant already")
        if not all(y in self.values for y in op.outputs):
            return Skip("it is folded along with its reader")
        if (growth := sum(map(bytes_of, op.outputs)) - self.costs[op]) > 0:
            return Skip(f"storing its result would take {growth:,} more bytes")
        return [self._declared(y) for y in op.outputs]

    def _cost(self, op: Op) -> int:
        if op.definition is ops.constant:
            return bytes_of(op.outputs[0])
        own = [x for x in set(op.inputs) if is_private(x)]
        costs = (
            self.costs[x.producer] // len(x.producer.outputs) if x.producer else bytes_of(x)
            for x in own
        )
        return NODE_BYTES + sum(costs)

    def _obstacle(self, op: Op) -> Skip | None:
        if not all(x in self.known for x in op.inputs):
            return _VARIES
        if op.definition in OPAQUE:
            return Skip("graphdrop cannot run it")
        if op.is_random or op.writes:
            return Skip("it makes new draws on each run" if op.is_random else "it updates state")
        if op.symbols or symbols_in(tuple(y.shape for y in op.outputs)):
            return Skip("it depends on a run-time size")
        if op.role == "backward":
            return IN_A_GRADIENT
        if op.definition is ops.identity and not op.inputs[0].is_temporary:
            return Skip("it only gives a constant another name")
        if any(map(is_too_large, op.inputs)):
            return TOO_LARGE
        freed = sum(bytes_of(x) for x in set(op.inputs) if is_private(x))
        growth = sum(map(bytes_of, op.outputs)) - freed
        if growth > MAX_GROWTH and op.definition is not ops.constant:
            return Skip(f"storing its result would take {growth:,} more bytes")
        return None

    def _fold(self, op: Op) -> Skip | None:
        if op.definition not in (ops.constant, ops.fill_constant):  # These wait until needed.
            results = _evaluated(op, [self._value(x) for x in op.inputs])
            if isinstance(results, Skip):
                return results
            self.values.update(zip(op.outputs, results, strict=True))
        weights = [weight for x in op.inputs if (weight := self.known[x]) is not None]
        self.known.update(dict.fromkeys(op.outputs, weights[0] if weights else None))
        for x in op.inputs:
            if is_private(x) and (x.producer is None or len(x.producer.outputs) == 1):
                self.values.pop(x, None)
        return None

    def _value(self, x: Variable) -> Array:
        if x in self.values:
            return self.values[x]
        if x.producer is None:
            return self.state[x.name]
        return cast(list[Array], _evaluated(x.producer, []))[0]

    def _declared(self, y: Variable) -> Variable:
        value, weight = self.values[y], self.known[y]
        return (
            derived(f"{weight.name}.folded", value, weight)
            if weight is not None
            else constant(value)
        )


@analysis
def _of_constants(program: Program) -> _Folding:
    return _Folding(program, [])


@analysis
def _of_weights(program: Program) -> _Folding:
    stored = [value for value in program.declarations if value.is_stored]
    return _Folding(program, [value for value in stored if not program.writer(value)])


def _turns(op: Op) -> int:
    if op.body:
        return cast(int, op.attrs["length"]) * max([1, *map(_turns, op.body.ops)])
    sides: dict[object, Sequence[Variable]] = {ops.windows: op.outputs, ops.overlap_add: op.inputs}
    windows = sides.get(op.definition)
    return cast(int, windows[0].shape[-1]) if windows else 0


def _evaluated(op: Op, arrays: Sequence[Array]) -> list[Array] | Skip:
    """The results of `op` alone, by the reference executor."""
    alone = Program(seed=0, is_test=True)
    inputs = alone.stand_ins([x.type for x in op.inputs])
    results = alone.append(op.definition, inputs, op.attrs, op.origin)
    primitives = lower(alone, results).ops
    if any(primitive.definition.host for primitive in primitives):
        return Skip("it depends on the step or the seed")
    # An empty result may still be built from a long line, so there an empty axis counts as 1.
    largest = max(
        [bytes_of(y, 1) for each in nested_ops(primitives) for y in each.outputs], default=0
    )
    if largest > MAX_WORKSPACE + 2 * sum(map(bytes_of, [*inputs, *results])):
        return Skip(f"computing it would take {largest:,} bytes")
    if long := [primitive for primitive in primitives if _turns(primitive) > MAX_TURNS]:
        return Skip(f"its {'loop' if long[0].body else 'window'} is too long")
    try:
        return Executor(jit=False).run(alone, dict(zip(inputs, arrays, strict=True)), results)
    except ValueError as error:
        return Skip(f"it would fail: {blame_of(error).reason}")

"""Runs primitives one at a time on NumPy or CuPy. This is the reference for compiled code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.base.errors import OutOfRangeError, located
from graphdrop.base.memory import Memory
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Rules, reaches_devices
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes, substitute
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.transforms.lowering import Lowered


class Interpreter:
    """A lowered program, ready to run node by node in `memory`."""

    def __init__(self, lowered: Lowered, memory: Memory) -> None:
        self._lowered = lowered
        self._memory = memory

    def __call__(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> list[Array]:
        lowered, memory = self._lowered, self._memory
        updates = {op.inputs[0].name: op.inputs[1] for op in lowered.ops if op.writes}
        wanted = [*lowered.results, *updates.values()]
        with memory.active():
            values = self.evaluate(
                [op for op in lowered.ops if not op.writes], wanted, feeds, sizes, run
            )
            results = [memory.copy_in(values[variable]) for variable in lowered.results]
            new_state = {name: memory.copy_in(values[value]) for name, value in updates.items()}
        if new_state:
            run.program.state.replace(new_state, memory, run.finish)
        return results

    def evaluate(
        self,
        work: Sequence[Op],
        wanted: Iterable[Variable],
        feeds: Sequence[Array],
        sizes: Sizes,
        run: Run,
    ) -> dict[Variable, Array]:
        """Run `work`, letting go of each value after its last reader unless it is `wanted`."""
        lowered = self._lowered
        state = run.program.state.resident([v.name for v in lowered.state], self._memory)
        declared = zip(lowered.feeds + lowered.state, [*feeds, *state], strict=True)
        values = {variable: array.reshape(sizes.of(variable.shape)) for variable, array in declared}
        with np.errstate(all="ignore"):
            return _Work(work, wanted, sizes, self._memory)(values, run)


class _Work:
    """Ops with their sizes filled in: a run's, or a loop's turn."""

    def __init__(
        self, work: Sequence[Op], wanted: Iterable[Variable], sizes: Sizes, memory: Memory
    ) -> None:
        self._memory = memory
        self._ops = [
            (op, {key: substitute(a, sizes.symbols) for key, a in op.attrs.items()}) for op in work
        ]
        self._last_reader: dict[Variable, Op | None] = {x: op for op in work for x in op.inputs}
        self._last_reader.update(dict.fromkeys(wanted))

    def __call__(self, values: dict[Variable, Array], run: Run | None) -> dict[Variable, Array]:
        memory = self._memory
        for op, attrs in self._ops:
            if op.definition.host:
                made: Any = op.definition.host(run, **op.attrs)
            else:
                made = apply_primitive(op, [values[x] for x in op.inputs], attrs, memory)
            for y, value in zip(op.outputs, made if op.body else [made], strict=True):
                values[y] = memory.placed(value, y.dtype)
            for x in op.inputs:
                if self._last_reader[x] is op:
                    values.pop(x, None)
        return values


def apply_primitive(
    op: Op, inputs: Sequence[Array], attrs: Mapping[str, Any], memory: Memory
) -> Array:
    """The result of one that depends on nothing but its inputs and attributes."""
    return _RULES[op.definition](op, memory, *inputs, **attrs)


def _by_reference(op: Op, memory: Memory, *inputs: Array, **attrs: Any) -> Array:
    return op.definition.reference(memory.xp, *inputs, **attrs)  # type: ignore[attr-defined]


# The host's scalars and the writes are the run's own business.
_RULES: Rules[Callable[..., Array]] = Rules(
    "the interpreter",
    covers=lambda each: reaches_devices(each) and not (each.host or each.writes_state),
    derived=lambda each: _by_reference if each.reference else None,
)


@_RULES.of(ops.guard)
def _guard(
    op: Op, memory: Memory, x: Array, is_valid: Array, what: str, low: float, high: float
) -> Array:
    if is_valid.all():
        return x
    position = tuple(np.argwhere(~memory.to_host(is_valid))[0].tolist())
    source = op.inputs[0]
    while source.producer and source.producer.definition in (ops.reshape, ops.cast):
        source = source.producer.inputs[0]
    place = f" at {list(position)}" if position else ""
    place += "" if source.kind == "result" else f" in {source.name!r}"
    value = memory.to_host(x)[position]
    reason = f"{what} {value!s}{place} is out of range: expected {low} to {high}"
    raise located(OutOfRangeError(reason, what, value.item()), op.location)


@_RULES.of(ops.loop)
def _loop(
    op: Op, memory: Memory, *inputs: Array, body: Body, length: int, reverse: bool, **counts: int
) -> list[Array]:
    carries, slices, wholes = inputs_of(inputs, counts)
    turn = _Work(body.ops, body.results, Sizes({}), memory)
    stacks = [
        memory.xp.empty((length, *y.shape), y.dtype)
        for y in results_of(body.results, counts).stacks
    ]
    for row in range(length)[:: -1 if reverse else 1]:
        given = [*carries, *(x[row, ...] for x in slices), *wholes]
        values = turn(dict(zip(body.inputs, given, strict=True)), None)
        carries, made, _ = results_of([values[y] for y in body.results], counts)
        for stack, value in zip(stacks, made, strict=True):
            stack[row] = value
    return [*carries, *stacks]

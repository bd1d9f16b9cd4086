"""Finds where a run's NaNs and infinities come from.

A copy of the program runs with a probe on each value, which gives its range. Blame then flows
forward: a value that is not finite inherits the cause of such an input, or else is the cause. Only
a cause that reaches an output or the state counts, which a masked score's -inf does not.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.ir.body import Body
from graphdrop.ir.nested import BODY
from graphdrop.ir.op import Op, Origin
from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.scope import Building, target_graph
from graphdrop.ir.types import BOOL, FLOAT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import results_of
from graphdrop.optimizer import losses
from graphdrop.runtime.executor import Executor, Runner

_SOFTMAXES = (ops.softmax, ops.log_softmax, ops.softmax_with_cross_entropy)


class Range(NamedTuple):
    """The least and the greatest of a value's elements other than NaN."""

    low: float
    high: float
    has_nan: bool

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_infinity)

    @property
    def may_be_a_mask(self) -> bool:
        return not self.has_nan and self.high != math.inf

    def __str__(self) -> str:
        span = [f"{self.low:.4g}" + f" to {self.high:.4g}" * (self.low != self.high)]
        return ", and ".join(span * (self.low <= self.high) + ["NaN"] * self.has_nan) or "empty"


@dataclass(frozen=True, eq=False, repr=False)
class NonFinite:
    """Where a NaN or infinity arises. `op` is None if the feed or weight `value` held one."""

    op: Op | None
    value: Variable
    range: Range
    # The ranges of the op's inputs, by name.
    inputs: Mapping[str, Range] = field(default_factory=dict)
    # For an op in a loop's body, the row that each loop around it was at, outermost first.
    turns: tuple[int, ...] = ()

    def __repr__(self) -> str:
        op, value = self.op, self.value
        what = "NaN" if self.range.has_nan else "an infinity"
        if op is None:
            kind = "feed" if value.kind == "input" else value.kind
            heading = f"the {kind} {value.name!r} already holds {what}"
            return f"{heading}\n  it is {self.range}\n  declared at {value.location}"
        place = f", in the gradient of %{op.origin.serves}" * (op.role == "backward")
        place += f", in the new value of {value.name!r}" * value.is_stored
        place += "".join(f", in turn {turn} of a loop" for turn in reversed(self.turns))
        lines = [f"{op.type} makes {what}{place}", repr(op).partition("\n")[0]]
        lines += [f"%{name} is {found}" for name, found in self.inputs.items()]
        return "\n  ".join([*lines, f"built at {op.location}"])


def find_non_finite(
    executor: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: FetchList = None,
) -> NonFinite | None:
    """Where the first NaN or infinity of the program's next run arises, or None. Nothing changes.

    >>> import graphdrop as gd
    >>> program = gd.parse("input %x: f32[2]\\n%0 = log(%x)\\n%y = mean(%0)")
    >>> find_non_finite(gd.Executor(), program, {"x": [0, 2]}).op
    %0: f32[2] = log(%x)
    """
    if not isinstance(executor, Executor) or not isinstance(program, Program):
        got = f"{type(executor).__name__} and {type(program).__name__}"
        raise TypeError(f"find_non_finite takes an Executor and a Program, got {got}")
    outputs = program.fetches(fetch_list) + losses(program)
    if fetch_list is None:  # The results of `gradients` are no outputs.
        ends = (op for op in program.ops if not any(map(program.readers, op.outputs)))
        outputs += [y for op in ends if op.role == "backward" for y in op.outputs]
    work = program.needed_ops(outputs)
    declared = program.needed_declarations(work, outputs)
    copy = program.blank(declared, snapshot=True)
    with Building(copy, Origin("find_non_finite")):
        probes = _probed(work, {x: copy.var(x) for x in declared})
    arrays = _run(Executor(executor.device, jit=False), copy, feed or {}, [*probes.values()])
    ranges = dict(zip(probes, arrays, strict=True))
    blame = _Blame()
    states = {x: blame.declared(x, _range(ranges[x])) for x in declared}
    blame.follow(work, states, ranges)
    harmful = [states[y] for y in outputs]
    for op in () if program.is_test else work:
        for x in op.writes:
            harmful.append(blame.computed(op, x, _range_of_array(copy.state[x.name]), states))
    for found in (harmful, blame.swallowed):
        if causes := [state.cause for state in found if state.cause]:
            return min(causes).finding
    return None


def _probed(work: Iterable[Op], twins: dict[Variable, Variable]) -> dict[Hashable, Variable]:
    """Add `work` on the `twins` of its inputs. A probe follows at once, so that values can go."""
    graph = target_graph()
    probes: dict[Hashable, Variable] = {x: _probe(twin) for x, twin in twins.items()}
    for op in work:
        attrs, inner = dict(op.attrs), list[Hashable]()
        if op.body:
            attrs[BODY], inner = _probed_body(op, op.body)
        results = [*graph.append(op.definition, [twins[x] for x in op.inputs], attrs, op.origin)]
        probes.update({(op, key): results.pop(attrs["carries"]) for key in inner})
        twins.update(zip(op.outputs, results, strict=True))
        probes.update({y: _probe(twins[y]) for y in op.outputs})
    return probes


def _probed_body(loop: Op, body: Body) -> tuple[Body, list[Hashable]]:
    """A body whose first stacked results are probes, and their keys."""
    probes: dict[Hashable, Variable] = {}

    def turn(*inputs: Variable) -> list[Variable]:
        twins = dict(zip(body.inputs, inputs, strict=True))
        probes.update(_probed(body.ops, twins))
        carries, stacks, sums = results_of([twins[y] for y in body.results], loop.attrs)
        return [*carries, *probes.values(), *stacks, *sums]

    return Body.traced(turn, [("turn_", x.type) for x in body.inputs])[0], [*probes]


def _probe(x: Variable) -> Variable:
    """The fields of its Range."""
    x = x if x.dtype.kind == "f" else x.astype(FLOAT64)
    is_nan = ops.isnan(x)
    low = ops.reduce_min(ops.where(is_nan, math.inf, x), allow_empty=True)
    high = ops.reduce_max(ops.where(is_nan, -math.inf, x), allow_empty=True)
    return ops.concat(*(y.astype(FLOAT64)[None] for y in (low, high, ops.reduce_any(is_nan))))


def _range(probed: Array) -> Range:
    return Range(float(probed[0]), float(probed[1]), bool(probed[2]))


def _range_of_array(array: Array) -> Range:
    numbers = array[~np.isnan(array)].astype(FLOAT64)
    extremes = numbers.min(initial=math.inf), numbers.max(initial=-math.inf)
    return _range([*extremes, numbers.size < array.size])


def _run(
    executor: Executor, program: Program, feed: Mapping[Any, Any], fetches: Sequence[Variable]
) -> list[Array]:
    """A run in which floats pass their range checks, since a NaN would end it there."""
    lowered = executor.lower(program, fetches)
    work = [
        replace(
            op, definition=ops.reshape, inputs=op.inputs[:1], attrs={"shape": op.inputs[0].shape}
        )
        if op.definition is ops.guard and op.inputs[0].dtype.kind == "f"
        else op
        for op in lowered.ops
    ]
    runner = Runner(program, replace(lowered, ops=work), executor, return_numpy=True)
    return runner.run(program, runner.feeder.arrange(feed))


class _Cause(NamedTuple):
    order: int
    finding: NonFinite


class _State(NamedTuple):
    range: Range
    # None if the value is finite, or its infinities were written as constants.
    cause: _Cause | None = None


class _Blame:
    def __init__(self) -> None:
        self._order, self._turns = count(), list[int]()
        # What an op such as tanh or argmax made finite again, without being meant to.
        self.swallowed: list[_State] = []

    def declared(self, x: Variable, found: Range) -> _State:
        return _State(found) if found.is_finite else self._new(NonFinite(None, x, found))

    def follow(
        self, work: Iterable[Op], states: dict[Variable, _State], ranges: Mapping[Hashable, Array]
    ) -> None:
        for op in work:
            ends = self._follow_loop(op, op.body, states, ranges) if op.body else {}
            for y in op.outputs:
                states[y] = self.computed(op, y, _range(ranges[y]), states, ends.get(y))

    def _follow_loop(
        self, op: Op, body: Body, states: Mapping[Variable, _State], ranges: Mapping[Any, Array]
    ) -> dict[Variable, list[_State]]:
        """What each of its results is made of: the last turn's for a carry, or else all turns'."""
        inner = {key[1]: ranges[key] for key in ranges if isinstance(key, tuple) and key[0] is op}
        given, carries = [states[x] for x in op.inputs], op.attrs["carries"]
        rows, made = range(len(next(iter(inner.values()), ()))), []
        for row in reversed(rows) if op.attrs["reverse"] else rows:
            found = {key: stack[row] for key, stack in inner.items()}
            own = {
                x: _State(_range(found[x]), s.cause)
                for x, s in zip(body.inputs, given, strict=True)
            }
            self._turns.append(row)
            self.follow(body.ops, own, found)
            self._turns.pop()
            made.append([own[y] for y in body.results])
            given[:carries] = made[-1][:carries]
        return {
            y: [given[at]] if at < carries else [results[at] for results in made]
            for at, y in enumerate(op.outputs)
        }

    def computed(
        self,
        op: Op,
        y: Variable,
        found: Range,
        states: Mapping[Variable, _State],
        sources: Sequence[_State] | None = None,
    ) -> _State:
        """The state of `y`, which is made of the op's inputs unless given other `sources`."""
        sources = [states[x] for x in op.inputs] if sources is None else sources
        inputs = [x for x in sources if not x.range.is_finite]
        if found.is_finite:
            if op.role == "forward" and not op.definition.selects and y.dtype != BOOL:
                self.swallowed += [x for x in inputs if not x.range.may_be_a_mask]
            return _State(found)
        if not found.has_nan:
            inputs = [x for x in inputs if x.range.has_infinity]
        elif op.definition in _SOFTMAXES:  # A row that is masked throughout is no fault of a mask.
            inputs = [x for x in inputs if not x.range.may_be_a_mask]
        if suspects := [x for x in inputs if x.cause]:
            return _State(found, min(suspects, key=lambda x: _innocence(x, found)).cause)
        if not found.has_nan and (inputs or _holds_an_infinity(op)):
            return _State(found)
        ranges = {x.name: states[x].range for x in op.inputs}
        return self._new(NonFinite(op, y, found, ranges, (*self._turns,)))

    def _new(self, finding: NonFinite) -> _State:
        return _State(finding.range, _Cause(next(self._order), finding))


def _innocence(suspect: _State, result: Range) -> tuple[bool, bool, int]:
    """A NaN comes from a NaN if it can, and least likely from a mask that was fed or stored."""
    assert suspect.cause
    is_given_mask = suspect.range.may_be_a_mask and suspect.cause.finding.op is None
    return result.has_nan and not suspect.range.has_nan, is_given_mask, suspect.cause.order


def _holds_an_infinity(op: Op) -> bool:
    numbers = (value for value in op.attrs.values() if isinstance(value, float | np.ndarray))
    return any(np.isinf(value).any() for value in numbers)

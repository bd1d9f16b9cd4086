"""`fit`'s training step, which fails, and so changes nothing, rather than store a NaN or infinity.

To check every new value before the first is written would double an optimizer's memory traffic.
So a step is first screened: if the gradients, the moments and the rate are all moderate, no update
of a finite weight can overflow, and the gradients are all that it need read. Only a step that
fails the screen is run again with the exact checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.base.errors import OutOfRangeError, blame_of
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.types import FLOAT16, Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.effects import guard
from graphdrop.optimizer import UPDATES, inputs_by_role, losses
from graphdrop.rewrite.rules import opened
from graphdrop.runtime.executor import CompiledProgram, Executor, Runner
from graphdrop.runtime.non_finite import NonFinite, find_non_finite
from graphdrop.transforms.lowering import Lowered

# Under these, a velocity stays below 2**81 for all of 2**40 steps, and a weight moves by less than
# 2**100. That is under half the spacing of the largest float32, so the sum never rounds to inf.
_MODERATE, _MODERATE_RATE = 2.0**40, 2.0**16
# Tells our guards from those of the program.
_ORIGIN = Origin("fit")


class NotFiniteError(Exception):
    """Says which of a step's values is not finite."""


class Steps:
    """Takes a program's steps. Their plans are kept with the program, for the next `fit`."""

    def __init__(self, executor: Executor, program: Program, fetches: Sequence[Variable]) -> None:
        self._executor, self._program, self._fetches = executor, program, fetches
        self._key = (Steps, executor.device, executor.jit, *(x.name for x in fetches))
        self._has_statistics = bool(running_statistics(program))
        self._may_screen, self._moderate_version = True, -1

    def take(self, feed: Mapping[str, Any], moves_statistics: bool) -> list[Array]:
        state = self._program.state
        if self._may_screen and self._moderate_version != state.version:
            self._may_screen = self._is_state_moderate()
        if self._may_screen:
            try:
                results = self._plan(False, moves_statistics)(**feed)
                self._moderate_version = state.version
                return results
            except OutOfRangeError as error:
                if not _may_be_ours(error):
                    raise
                self._may_screen = False
        try:
            return self._plan(True, moves_statistics)(**feed)
        except OutOfRangeError as error:
            if error.what is None or not _may_be_ours(error):
                raise
            raise NotFiniteError(f"the {error.what} is {error.value}") from None

    def cause(self, feed: Mapping[str, Any]) -> NonFinite | None:
        """Of a step that failed. In a job, every rank's did."""
        return find_non_finite(self._executor, self._program, feed, self._fetches)

    def _plan(self, is_exact: bool, moves_statistics: bool) -> CompiledProgram:
        program, variant = self._program, (is_exact, moves_statistics or not self._has_statistics)

        def build() -> Runner:
            lowered = _checked(self._executor, program, self._fetches, *variant)
            return Runner(program, lowered, self._executor, return_numpy=True)

        return CompiledProgram(program, program.plan((self._key, variant), build))

    def _is_state_moderate(self) -> bool:
        """Whether the state is as screened steps leave it, whoever has changed it since."""
        program, memory = self._program, self._executor.device.memory
        ranges = {
            x.name: _range_of(role, x)
            for op in _screened(program)
            for role, x in inputs_by_role(op).items()
            if x.name in {target.name for target in op.writes}
        }
        with program.state.lock, memory.active():
            arrays = program.state.resident(list(ranges), memory)
            return all(
                not array.size or (low <= float(array.min()) and float(array.max()) <= high)
                for array, (low, high) in zip(arrays, ranges.values(), strict=True)
            )


def running_statistics(program: Program) -> set[str]:
    """Batch norm's means and variances that a step moves. Its test form names them on any rank."""
    program = opened(program)
    read = (x for op in program.ops if op.definition is ops.batch_norm for x in op.inputs[3:])
    return {x.name for x in read if program.writer(x)}


class _Check(NamedTuple):
    what: str
    value: Variable
    limit: float = math.inf


def _checked(
    executor: Executor,
    program: Program,
    fetches: Sequence[Variable],
    is_exact: bool,
    moves_statistics: bool,
) -> Lowered:
    """The step, with guards that all come before its first write."""
    screened = [] if is_exact else _screened(program)
    checks = [_Check("loss", loss) for loss in losses(program)]
    for op in [op for op in program.ops if op.definition in UPDATES] if is_exact else screened:
        inputs = inputs_by_role(op)
        what = f"gradient of {inputs['param'].name!r}"
        checks.append(_Check(what, inputs["grad"], math.inf if is_exact else _MODERATE))
        if not is_exact:
            checks.append(_Check("rate", inputs["learning_rate"], _largest_rate(op)))
    lowered = executor.lower(program, [*fetches, *(check.value for check in checks)])
    results, values = lowered.results[: len(fetches)], lowered.results[len(fetches) :]
    checks = [check._replace(value=value) for check, value in zip(checks, values, strict=True)]
    frozen = set() if moves_statistics else running_statistics(program)
    writes = [op for op in lowered.ops if op.writes and op.inputs[0].name not in frozen]
    covered = {x.name for op in screened for x in op.writes}
    for target, value in (op.inputs for op in writes):
        if target.dtype.kind == "f" and target.name not in covered:
            checks.append(_Check(f"new value of {target.name!r}", value))
    with Building(lowered.graph, _ORIGIN), lowered.graph.recording() as added:
        guarded = [*map(_guard_finite, checks)] if is_exact else [_guard_all(checks)]
    needed = needed_ops([*lowered.ops, *added], [*results, *guarded], set(writes))
    work = [op for op in needed if not op.writes]
    return replace(lowered, ops=work + writes, results=results)


def _guard_finite(check: _Check) -> Variable:
    limit = float(np.finfo(check.value.dtype).max)
    return ops.check_range(check.value, low=-limit, high=limit, what=check.what)


def _guard_all(checks: Sequence[_Check]) -> Variable:
    """One guard, since a device waits at each."""
    verdicts = (ops.reduce_all(abs(x) < limit) for _, x, limit in checks)
    passes = functools.reduce(ops.logical_and, verdicts)
    return guard(passes, passes, what="step", low=True, high=True)


def _screened(program: Program) -> list[Op]:
    """The update ops that the screen vouches for. float16 overflows too soon for it."""
    updates = (op for op in program.ops if op.definition in UPDATES)
    return [op for op in updates if op.inputs[0].dtype != FLOAT16 and _largest_rate(op) > 0]


def _largest_rate(op: Op) -> float:
    if op.definition in (ops.sgd, ops.momentum):
        return _MODERATE_RATE
    if op.definition is ops.adagrad:  # A gradient is at most the root of the sum with its square.
        return _MODERATE_RATE if op.attrs["epsilon"] > 2.0**-80 else 0
    if op.definition is not ops.adam:
        return 0
    beta1, beta2, epsilon, decay = itemgetter("beta1", "beta2", "epsilon", "weight_decay")(op.attrs)
    if epsilon * math.sqrt(1 - beta2) < 2.0**-80:  # The least that the mean is divided by.
        return 0
    # A step is at most rate * moment1 / (epsilon * (1 - beta1)), and decay must not grow a weight.
    return min(_MODERATE_RATE, 2.0**60 * epsilon * (1 - beta1), 1 / decay if decay else math.inf)


def _range_of(role: str, x: Variable) -> tuple[float, float]:
    largest = float(np.finfo(x.dtype).max)
    ranges = {"param": (-largest, largest), "moment2": (0, largest / 2)}
    return ranges.get(role, (-_MODERATE, _MODERATE))


def _may_be_ours(error: OutOfRangeError) -> bool:
    return error.what is None or blame_of(error).location == _ORIGIN.location

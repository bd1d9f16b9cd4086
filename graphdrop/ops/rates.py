"""Rates, which may be typed, scheduled or fed, and are checked whichever they are."""

from __future__ import annotations

import math
import sys
import warnings
from typing import Any, TypeAlias

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import primitive
from graphdrop.ir.op import user_location
from graphdrop.ir.program import Program, Run
from graphdrop.ir.types import FLOAT64, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, common_dtype, number
from graphdrop.ops.indexing import check_range
from graphdrop.ops.shaping import reshaped
from graphdrop.schedules import Schedule

Rate: TypeAlias = float | Schedule | Variable

# Upper limits. No rate is below 0.
BELOW_ONE, FINITE = math.nextafter(1, 0), sys.float_info.max
_RANGES = {BELOW_ONE: "at least 0 and below 1", FINITE: "finite and not negative"}


def in_range(what: str, value: Any, high: float) -> float:
    """`value`, if it is a number from 0 to `high`."""
    if not 0 <= (checked := number(what, value)) <= high:
        expected = _RANGES.get(high) or f"from 0 to {high:g}"
        raise ValueError(f"{what} must be {expected}, got {value}")
    return checked


def scheduled_value(run: Run, *, schedule: Schedule, what: str, high: float = FINITE) -> float:
    """A training run's value of `schedule`. A test run has that of the last completed step."""
    program, state = run.program, run.program.state
    if program.is_test:
        iteration, epoch = state.last_step
    else:
        iteration, epoch = run.step, state.epoch
        if state.may_need_reminder and schedule.follows_epoch:
            _remind_of_epoch(program, schedule)
    try:
        return in_range(what, schedule.value_at(iteration, epoch), high)
    except ValueError as error:
        raise ValueError(
            f"{error}, from {schedule} at iteration {iteration}, epoch {epoch}\n"
            f"  built at {_location_of(program, schedule)}"
        ) from None


@primitive(host=scheduled_value)
def scheduled(*, schedule: Schedule, what: str = "the value", high: float = FINITE) -> TensorType:
    """The value of `schedule`. Unless it is from 0 to `high`, the run fails, naming `what`."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"expected a schedule, got {schedule!r}")
    number("high", high)
    return TensorType(FLOAT64, ())


def checked_rate(
    fed: Variable | None,
    typed: float | Schedule | None,
    what: str = "dropout_prob",
    high: float = 1.0,
) -> float | Variable:
    """An op's rate, from its input or else its attribute: a number or a float64 scalar."""
    if fed is None:
        if isinstance(typed, Schedule):
            return scheduled(schedule=typed, what=what, high=high)
        return in_range(what, typed, high)
    if typed is not None or any(size != 1 for size in fed.shape):
        raise ShapeError(
            f"expected one {what}: a number, a schedule, or a Variable of shape [] or [1]"
        )
    common_dtype(FLOATS, fed)
    # In float32, a limit just short of 1 or of infinity would round up to it.
    rate = reshaped(fed, ()).astype(FLOAT64) if high in _RANGES else reshaped(fed, ())
    return check_range(rate, low=0, high=high, what=what).astype(FLOAT64)


def _remind_of_epoch(program: Program, schedule: Schedule) -> None:
    program.state.may_need_reminder = False
    file, _, line = user_location().rpartition(":")
    message = (
        f"{schedule}, used at {_location_of(program, schedule)}, follows the epoch, but "
        "state.epoch was never set, so it stays at its first value; assign program.state.epoch "
        "at the start of each epoch, or train with fit()"
    )
    warnings.warn_explicit(message, UserWarning, file, int(line) if file else 0)


def _location_of(program: Program, schedule: Schedule) -> str:
    users = (op for op in program.ops if any(value is schedule for value in op.attrs.values()))
    return next((op.location for op in users), "an unknown line")

"""The primitive that gives a schedule's value."""

from __future__ import annotations

import warnings

from graphdrop.base.arguments import FINITE, in_range, number
from graphdrop.base.errors import located
from graphdrop.ir.formula import leaves
from graphdrop.ir.op import user_location
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.program import Program, Run
from graphdrop.ir.types import FLOAT64, TensorType
from graphdrop.schedules import Schedule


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
        reason = f"{error}, from {schedule} at iteration {iteration}, epoch {epoch}"
        raise located(ValueError(reason), _location_of(program, schedule)) from None


@primitive(Kind.HOST, host=scheduled_value)
def scheduled(*, schedule: Schedule, what: str = "the value", high: float = FINITE) -> TensorType:
    """The value of `schedule`. Unless it is from 0 to `high`, the run fails, naming `what`."""
    if not isinstance(schedule, Schedule):
        raise TypeError(f"expected a schedule, got {schedule!r}")
    number("high", high)
    return TensorType(FLOAT64, ())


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
    users = (op for op in leaves(program.ops) if any(v is schedule for v in op.attrs.values()))
    return next((op.location for op in users), "an unknown line")

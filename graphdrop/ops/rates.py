"""Rates, which may be typed, scheduled or fed, and are checked whichever they are."""

from __future__ import annotations

from typing import TypeAlias

from graphdrop.base.arguments import BELOW_ONE, FINITE, flag, in_range
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import BOOLS, FLOATS, common_dtype, same_shape
from graphdrop.ops.indexing import check_range
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.scheduled import scheduled
from graphdrop.ops.primitives.views import reshaped
from graphdrop.schedules import Schedule

Rate: TypeAlias = float | Schedule | Variable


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
    rate = reshaped(fed, ()).astype(FLOAT64) if high in (BELOW_ONE, FINITE) else reshaped(fed, ())
    return check_range(rate, low=0, high=high, what=what).astype(FLOAT64)


@op
def switched_rate(rate: Variable, is_on: Variable, *, is_test: bool | None = None) -> Variable:
    """A dropout's `rate` where `is_on`, and 0 elsewhere: a fed mode, like ONNX's `training_mode`.

    In test mode the switch is ignored, since the clone has then decided each dropout's mode.
    """
    common_dtype(FLOATS, rate)
    common_dtype(BOOLS, is_on)
    same_shape(is_on.shape, rate.shape, "the switch does not match the rate")
    return rate if flag("is_test", is_test) else where(is_on, rate, 0)

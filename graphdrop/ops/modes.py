"""Modes that are fed at run time, as an ONNX model's `training_mode` may be."""

from __future__ import annotations

from graphdrop.base.arguments import flag
from graphdrop.ir.definition import op
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import BOOLS, FLOATS, common_dtype, same_shape
from graphdrop.ops.primitives.scalar import where


@op
def switched_rate(rate: Variable, is_on: Variable, *, is_test: bool | None = None) -> Variable:
    """A dropout's `rate` where `is_on`, and 0 elsewhere.

    In test mode the switch is ignored, since the clone has then decided each dropout's mode.
    """
    common_dtype(FLOATS, rate)
    common_dtype(BOOLS, is_on)
    same_shape(is_on.shape, rate.shape, "the switch does not match the rate")
    return rate if flag("is_test", is_test) else where(is_on, rate, 0)

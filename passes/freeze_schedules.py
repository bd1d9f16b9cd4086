"""Replaces each schedule of a test program by its value at the last completed training step.

A number can fold into weights, where a schedule cannot. The result no longer follows training,
so it is a snapshot. A training program is left alone.
"""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Run
from graphdrop.ir.scope import target_program
from graphdrop.ir.variable import Variable
from graphdrop.ops.noise import FAMILY
from graphdrop.ops.primitives.scheduled import scheduled_value
from graphdrop.rewrite import Skip, rule
from graphdrop.schedules import Schedule


def _scheduled(op: Op) -> list[str]:
    return [key for key, value in op.attrs.items() if isinstance(value, Schedule)]


@rule(
    *FAMILY,
    ops.scheduled,
    preserves_values=True,
    reads_weights=True,
    inside=lambda op, program: program.is_test and bool(_scheduled(op)),
)
def freeze_schedules(op: Op) -> Variable | Skip:
    """Turn a test program's scheduled rates into numbers."""
    program = target_program()
    if not (keys := _scheduled(op)):
        return Skip("it has no schedule")
    if not program.is_test:
        return Skip("a training program's rate still changes")
    run = Run(program, 0)
    if op.definition is ops.scheduled:
        return ops.fill_constant(shape=(), dtype="float64", value=scheduled_value(run, **op.attrs))
    values = {key: scheduled_value(run, schedule=op.attrs[key], what=key) for key in keys}
    return op.definition(*op.inputs, **{**op.attrs, **values})

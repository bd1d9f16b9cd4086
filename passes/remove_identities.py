"""Removes the ops that return their input: x * 1, x + 0, a reshape to the same shape, and so on.

x + 0 turns -0.0 into 0.0; that is the one difference it makes.
Left alone: an `identity` that gives an output its name, and `stop_gradient`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.sources import is_filled_with
from graphdrop.ops.recurrent import RECURRENT, UPDATES, inputs_by_use
from graphdrop.rewrite import IN_A_GRADIENT, Skip, program_of, rule

# When an op whose result has the type of its first input also has its value.
_IS_IDLE: dict[OpDef, Callable[[Op], bool]] = {
    ops.identity: lambda op: True,
    ops.cast: lambda op: True,
    ops.reshape: lambda op: True,
    ops.broadcast_to: lambda op: True,
    ops.concat: lambda op: len(op.inputs) == 1,
    ops.scale: lambda op: (op.attrs["scale"], op.attrs["bias"]) == (1, 0),
    ops.slice: lambda op: all(stride > 0 for stride in op.attrs["strides"] or ()),
    ops.switched_rate: lambda op: bool(op.is_test),
    ops.transpose: lambda op: keeps_order(op.attrs["perm"]),
}
# The operand that changes nothing, and the sides on which it may stand.
_NEUTRAL: dict[OpDef, tuple[int, tuple[int, ...]]] = {
    ops.add: (0, (1, 0)),
    ops.subtract: (0, (1,)),
    ops.multiply: (1, (1, 0)),
    ops.divide: (1, (1,)),
}


@rule(*_IS_IDLE, *_NEUTRAL, ops.where, *RECURRENT, preserves_values=True)
def remove_identities(op: Op) -> Variable | Sequence[Variable] | Skip:
    """Replace an op that changes nothing by its input."""
    if op.definition in RECURRENT:
        return _without_idle_masks(op)
    x, (y,) = passed_on(op), op.outputs
    if x is None:
        return Skip("it changes its input")
    if op.role == "backward":
        return IN_A_GRADIENT
    program = program_of(y)
    can_take_the_name = x.is_temporary and not program.is_output(x)
    if op.definition is ops.identity and program.is_output(y) and not can_take_the_name:
        return Skip("it gives an output its name")
    return x


def _without_idle_masks(op: Op) -> Sequence[Variable] | Skip:
    """A mask of ones is what is left of a recurrent layer's dropout."""
    required, optional = inputs_by_use(op)
    masks = ("state_mask", *UPDATES)
    kept = {key: x for key, x in optional.items() if not (key in masks and is_filled_with(x, 1))}
    if len(kept) == len(optional):
        return Skip("it has no mask of ones")
    return op.definition.apply(*required, *kept.values(), **{**op.attrs, "given": [*kept]})


def keeps_order(perm: tuple[int, ...]) -> bool:
    return axes_of(perm, len(perm)) == tuple(range(len(perm)))


def passed_on(op: Op) -> Variable | None:
    """The input that is the op's result, if it changes nothing."""
    x = _same_values(op) if op.definition in (*_IS_IDLE, *_NEUTRAL, ops.where) else None
    return x if x is not None and x.type == op.outputs[0].type else None


def _same_values(op: Op) -> Variable | None:
    if op.definition in _IS_IDLE:
        return op.inputs[0] if _IS_IDLE[op.definition](op) else None
    if op.signature.requirements:  # Its operand's run-time size may be the one that counts.
        return None
    if op.definition is ops.where:
        return next((op.inputs[2 - i] for i in (1, 0) if is_filled_with(op.inputs[0], i)), None)
    neutral, sides = _NEUTRAL[op.definition]
    return next((op.inputs[1 - i] for i in sides if is_filled_with(op.inputs[i], neutral)), None)

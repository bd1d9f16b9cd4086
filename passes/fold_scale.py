"""Moves a constant factor into the weights next to it, so that inference pays nothing for it.

    (s * x) @ W + b  =  x @ (s * W) + b          s * (x @ W + b)  =  x @ (s * W) + s * b

On its way the factor may cross any op for which f(s * x) = s * f(x), such as relu or reshape.
Left alone: a scale with a bias, a negative factor that would have to cross an op, a weight that
the program updates, and anything that would have to be computed twice because others read it.
A scaled weight gets a new name, so a shared one stays as it was for its other readers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.scope import target_program
from graphdrop.ir.types import FLOAT16
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import parameter
from graphdrop.rewrite import Skip, rule

# Ops that multiply their first two inputs, and add the third if there is one.
LINEAR: tuple[OpDef, ...] = (ops.fc, ops.matmul)
MAX_FACTOR = 1e6


def fold_scale(program: Program) -> Program:
    """Fold scales into the weights after them, or else those before. Returns a snapshot."""
    return fold_scale_backward(fold_scale_forward(program))


@rule(*LINEAR, preserves_values=True, reads_weights=True)
def fold_scale_forward(op: Op) -> Variable | Skip:
    """Take the scale on a linear op's data into its weight."""
    side = _weight_side(op)
    if side is None:
        return Skip("it has no weight that stays fixed")
    source, crossed = _upstream(op.inputs[1 - side], shared_ok=True)
    factor = _factor(source, crossed)
    if source is None or factor is None:
        return Skip("no plain scale leads to it")
    inputs = list(op.inputs)
    inputs[1 - side] = _rebuilt(crossed, source.inputs[0])
    inputs[side] = _scaled(inputs[side], factor)
    return op.definition(*inputs, name=None, **op.attrs)


@rule(ops.scale, preserves_values=True, reads_weights=True)
def fold_scale_backward(op: Op) -> Variable | Skip:
    """Take a scale into the weight and bias of the linear op before it."""
    source, crossed = _upstream(op.inputs[0], shared_ok=False)
    factor = _factor(op, crossed)
    if factor is None:
        return Skip("it has a bias, or a factor that cannot be moved")
    if source is None or source.definition not in LINEAR:
        return Skip("no linear op leads to it and to nothing else")
    side = _weight_side(source)
    if side is None or not all(map(_is_fixed_weight, source.inputs[2:])):
        return Skip("the op before it has no weights that stay fixed")
    inputs = [x if i == 1 - side else _scaled(x, factor) for i, x in enumerate(source.inputs)]
    return _rebuilt(crossed, source.definition(*inputs, name=None, **source.attrs))


def _program_of(value: Variable) -> Program:
    assert isinstance(value.program, Program)
    return value.program


def _is_fixed_weight(value: Variable) -> bool:
    return value.is_stored and value.dtype.kind == "f" and not _program_of(value).writer(value)


def _weight_side(op: Op) -> int | None:
    return next((side for side in (1, 0) if _is_fixed_weight(op.inputs[side])), None)


def _upstream(value: Variable, shared_ok: bool) -> tuple[Op | None, list[Op]]:
    """The first op above `value` that a factor cannot cross, and those on the way, top first.

    With `shared_ok`, others may read that op's result too.
    """
    program, crossed = _program_of(value), list[Op]()
    while op := value.producer:
        is_private = len(program.readers(value)) == 1 and not program.is_output(value)
        if not op.definition.is_homogeneous:
            return op if is_private or shared_ok else None, crossed[::-1]
        if not is_private:
            break
        crossed.append(op)
        value = op.inputs[0]
    return None, []


def _factor(op: Op | None, crossed: Sequence[Op]) -> float | None:
    if op is None or op.definition is not ops.scale or op.attrs["bias"] != 0:
        return None
    factor = float(op.attrs["scale"])
    # float16 has so little range that a larger weight could overflow where the original did not.
    limit = 1 if op.inputs[0].dtype == FLOAT16 else MAX_FACTOR
    return factor if (0 if crossed else -limit) <= factor <= limit else None


def _rebuilt(crossed: Sequence[Op], value: Variable) -> Variable:
    for op in crossed:
        value = op.definition(value, *op.inputs[1:], name=None, **op.attrs)
    return value


def _scaled(weight: Variable, factor: float) -> Variable:
    program, name = target_program(), f"{weight.name}.scaled"
    value = (program.state[weight.name] * np.float64(factor)).astype(weight.dtype)
    name = program.fresh_name(name) if name in program.state else name
    return parameter(name, value, trainable=weight.kind == "parameter")

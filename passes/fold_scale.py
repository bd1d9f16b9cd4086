"""Moves a constant factor into the weights next to it, so that inference pays nothing for it.

    (s * x) @ W + b  =  x @ (s * W) + b          s * (x @ W + b)  =  x @ (s * W) + s * b

A convolution is such a product too, and a normalization ends in one. On its way the factor may
cross any op for which f(s * x) = s * f(x), such as relu, pooling or reshape.
Left alone: a scale with a bias, a negative factor that would have to cross an op, attention's own
scale, a weight that is shared, that the program updates or that its dtype could not hold once
scaled, and anything that would have to be computed twice because others read it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import dropwhile

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.types import FLOAT16
from graphdrop.ir.variable import Variable
from graphdrop.ops.normalization import uses_running_statistics
from graphdrop.passes.attention import leads_to_scores
from graphdrop.passes.weights import (
    LINEAR,
    derived,
    exact,
    is_fixed,
    must_stay,
    out_of_range,
    stored_name,
    weight_side,
)
from graphdrop.rewrite import Skip, is_private, program_of, rule

# Ops that end by multiplying with their second input and adding their third.
NORMS = (ops.batch_norm, ops.layer_norm, ops.instance_norm, ops.group_norm, ops.rms_norm)
MAX_FACTOR = 1e6


def fold_scale(program: Program) -> Program:
    """Fold scales into the weights after them, or else those before. Returns a snapshot."""
    folded = fold_scale_backward.settled(fold_scale_forward.settled(program))
    return fold_scale_backward.detached(folded, program)


@rule(*LINEAR, ops.batch_norm, preserves_values=True, reads_weights=True)
def fold_scale_forward(op: Op) -> Variable | Skip:
    """Take the scale on an op's data into its weights."""
    side = weight_side(op)
    if side is None:
        return Skip("it has no weight that stays fixed")
    source, crossed = _upstream(op.inputs[1 - side])
    if source is not None and _can_move(source, crossed):
        if not (is_private(source.outputs[0]) or isinstance(_receiver(source), Skip)):
            return Skip("the op before the scale can take it, for its other readers too")
        if _is_taken_by_every_reader(source.outputs[0]):
            crossed.insert(0, source)
    path = list(dropwhile(lambda step: step.definition is not ops.scale, crossed))
    if not path:
        return Skip("no plain scale leads to it")
    factor = _total_factor(path)
    factors = {side: factor}
    if op.definition is ops.batch_norm:  # scale * (s * x - mean) = (s * scale) * (x - mean / s)
        is_constant = uses_running_statistics(**op.attrs) and is_fixed(op.inputs[3])
        if not is_constant or op.inputs[3].dtype == FLOAT16 or abs(factor) < 1 / MAX_FACTOR:
            return Skip("its mean cannot be divided by the factor")
        factors[3] = 1 / factor
    if isinstance(inputs := _scaled(op.inputs, factors), Skip):
        return inputs
    inputs[1 - side] = _without_scales(path, path[0].inputs[0])
    return op.definition(*inputs, name=None, **op.attrs)


@rule(ops.scale, preserves_values=True, reads_weights=True)
def fold_scale_backward(op: Op) -> Variable | Skip:
    """Take a scale into the weight and bias of the op before it."""
    if leads_to_scores(op):
        return Skip("it is attention's own scale, which runtimes look for")
    if _is_carried_by_a_later_scale(op):
        return Skip("it moves only together with the scale after it")
    if isinstance(found := _receiver(op), Skip):
        return found
    source, side, crossed = found
    factor = _total_factor([*crossed, op])
    if isinstance(inputs := _scaled(source.inputs, {side: factor, 2: factor}), Skip):
        return inputs
    return _without_scales(crossed, source.definition(*inputs, name=None, **source.attrs))


def _receiver(scale: Op) -> tuple[Op, int, list[Op]] | Skip:
    """The op before `scale` that can take it, its weight's position, and the ops in between."""
    source, crossed = _upstream(scale.inputs[0])
    if not _can_move(scale, crossed):
        return Skip("it has a bias, or a factor that cannot be moved")
    if not source or source.definition not in LINEAR + NORMS or not is_private(source.outputs[0]):
        return Skip("no op with weights leads to it and to nothing else")
    side, bias = weight_side(source), source.inputs[2:3]
    if side is None or source.writes or not all(map(is_fixed, bias)):
        return Skip("the op before it has no weights that stay fixed")
    if reason := must_stay(source.inputs[side], *bias):
        return reason
    return source, side, crossed


def _is_taken_by_every_reader(value: Variable) -> bool:
    """Unless it is, the scale that gives `value` stays, and new weights gain nothing."""

    def takes(op: Op, x: Variable) -> bool:
        while op.inputs[0] is x and _lets_factor_through(op) and is_private(x := op.outputs[0]):
            (op,) = program.readers(x)
        side = weight_side(op) if op.definition in (*LINEAR, ops.batch_norm) else None
        return side is not None and op.inputs[1 - side] is x and not must_stay(op.inputs[side])

    program = program_of(value)
    return not program.is_output(value) and all(takes(op, value) for op in program.readers(value))


def _lets_factor_through(op: Op) -> bool:
    if op.definition in (ops.scale, ops.matmul, ops.einsum) and leads_to_scores(op):
        return False
    if op.definition is ops.scale:  # A product of these stays within MAX_FACTOR.
        return bool(op.attrs["bias"] == 0 and 0 <= op.attrs["scale"] <= 1)
    if op.definition is ops.pad:
        return bool(op.attrs["pad_value"] == 0) and len(op.inputs) == 1
    if op.definition is ops.resize:
        return bool(op.attrs["extrapolation_value"] == 0)
    # As in attention. In float16 the product could overflow.
    if op.definition in (ops.matmul, ops.einsum):
        return weight_side(op) is None and op.inputs[0].dtype != FLOAT16
    return op.definition.is_homogeneous


def _upstream(value: Variable) -> tuple[Op | None, list[Op]]:
    """The first op above `value` that a factor cannot cross, and those on the way, top first."""
    crossed: list[Op] = []
    while (op := value.producer) and _lets_factor_through(op) and is_private(value):
        crossed.append(op)
        value = op.inputs[0]
    return op, crossed[::-1]


def _is_carried_by_a_later_scale(op: Op) -> bool:
    """Only the last of a chain looks upstream, so that the chain is walked once."""
    while _lets_factor_through(op) and is_private(value := op.outputs[0]):
        (op,) = program_of(value).readers(value)
        if op.inputs[0] is not value:
            break
        if op.definition is ops.scale:
            return _lets_factor_through(op)
    return False


def _can_move(op: Op, crossed: Sequence[Op]) -> bool:
    if op.definition is not ops.scale or op.attrs["bias"] != 0 or leads_to_scores(op):
        return False
    # float16 has so little range that a larger weight could overflow where the original did not.
    limit = 1 if op.inputs[0].dtype == FLOAT16 else MAX_FACTOR
    return bool((0 if crossed else -limit) <= op.attrs["scale"] <= limit)


def _total_factor(path: Sequence[Op]) -> float:
    return math.prod(float(op.attrs["scale"]) for op in path if op.definition is ops.scale)


def _without_scales(path: Sequence[Op], value: Variable) -> Variable:
    for op in path:
        if op.definition is not ops.scale:
            value = op.definition(value, *op.inputs[1:], name=None, **op.attrs)
    return value


def _scaled(inputs: Sequence[Variable], factors: Mapping[int, float]) -> list[Variable] | Skip:
    """`inputs`, with a multiple in place of each weight whose position is in `factors`."""
    if reason := must_stay(*(x for i, x in enumerate(inputs) if i in factors)):
        return reason
    scaled = {i: exact(x) * factors[i] for i, x in enumerate(inputs) if i in factors}
    return out_of_range(inputs[min(scaled)].dtype, *scaled.values()) or [
        derived(f"{stored_name(x)}.scaled", scaled[i].astype(x.dtype), x) if i in scaled else x
        for i, x in enumerate(inputs)
    ]

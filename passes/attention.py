"""Finds attention's own scale, which runtimes look for when they fuse attention into one kernel."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.passes.weights import is_fixed
from graphdrop.rewrite import analysis, program_of

# What may lie between a projection and the product of queries and keys,
_BEFORE_PRODUCT = (
    *(ops.scale, ops.multiply, ops.divide, ops.cast, ops.identity),
    *(ops.reshape, ops.transpose, ops.broadcast_to, ops.slice, ops.concat),
)
# and between that product and the softmax.
_AFTER_PRODUCT = (*_BEFORE_PRODUCT, ops.add, ops.subtract, ops.where, ops.maximum, ops.clip)


def leads_to_scores(op: Op) -> bool:
    """Whether `op` is attention's product of queries and keys, or on the way to it."""
    return op in _scoring(program_of(op.outputs[0]))


@analysis
def _scoring(program: Program) -> set[Op]:
    scores: set[Variable] = set()
    operands: set[Variable] = set()
    found = set()
    for op in reversed(program.ops):
        is_score = not scores.isdisjoint(op.outputs)
        is_product = op.definition in (ops.matmul, ops.einsum) and not any(map(is_fixed, op.inputs))
        is_operand = op.definition in _BEFORE_PRODUCT and not operands.isdisjoint(op.outputs)
        if (is_score and is_product) or is_operand:
            operands.update(op.inputs)
            found.add(op)
        if op.definition in (ops.softmax, ops.masked_softmax):
            scores.add(op.inputs[0])
        elif is_score and op.definition in _AFTER_PRODUCT:
            scores.update(op.inputs)
    return found

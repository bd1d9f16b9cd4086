"""Gives a test mode to the random masks that a module applies without rescaling.

The trace shows only training. In eval mode the module may scale by the mask's mean, as the
original dropout does, or keep everything. Comparing with it tells which.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.ops.random import DOWNGRADE
from graphdrop.rewrite import rule
from graphdrop.rewrite.rules import Rule
from graphdrop.torch.translating import scalar
from graphdrop.transforms.idioms import mask_applied
from graphdrop.transforms.random_masks import mask_of

_MAKE_MASKS = (ops.less_than, ops.less_equal, ops.greater_than, ops.greater_equal, ops.floor)


def variants(program: Program) -> Iterator[Program]:
    """Programs that train alike, and differ in test mode."""
    if not any(op.definition is ops.uniform_random for op in program.ops):
        yield program
        return
    for base, is_one in product((_without_dead_ops(_downgraded(program)), program), (True, False)):
        yield _without_dead_ops(_constant_in_test_mode(is_one)(base))


def _without_dead_ops(program: Program) -> Program:
    return program.extract(
        program.needed_ops(program.outputs), program.declarations, program.outputs
    )


@rule(ops.multiply)
def _downgraded(op: Op) -> Variable | None:
    for x, other in (op.inputs, op.inputs[::-1]):
        if mask := mask_of(scalar, other):
            return mask_applied(x, mask, DOWNGRADE)
    return None


def _constant_in_test_mode(is_one: bool) -> Rule:
    @rule(*_MAKE_MASKS)
    def with_test_mode(op: Op) -> Variable | None:
        """The same mask, which in test mode is all ones or all zeros."""
        (y,) = op.outputs
        if not (mask := mask_of(scalar, y)):
            return None
        ones = ops.fill_constant(shape=y.shape, dtype="float32", value=1.0)
        kept = mask_applied(ones, mask if is_one else mask.inverted())
        return None if kept is None else (kept > 0 if is_one else kept == 0).astype(y.dtype)

    return with_test_mode

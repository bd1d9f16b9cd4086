"""In test mode, dropout is x if training scaled up, and x * (1 - p) if it did not.

Its relatives are all x. A rate that is fed or scheduled stays so, in a multiplication.
An op that still draws a mask is left alone, even in a test program: it was asked for.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.ops.noise import FAMILY
from graphdrop.ops.opaque import opaque_dropout
from graphdrop.ops.random import DOWNGRADE, downscaled
from graphdrop.ops.rates import checked_rate
from graphdrop.rewrite import Skip, rule


@rule(*FAMILY, opaque_dropout, preserves_values=True, inside=lambda op, program: bool(op.is_test))
def simplify_dropout(op: Op) -> Variable | Sequence[Variable] | Skip:
    """Remove each test-mode dropout, or rewrite it as a scale."""
    if not op.is_test:
        return Skip("it still draws a mask; clone(for_test=True) puts it in test mode")
    if op.definition is opaque_dropout:
        return opaque_dropout.expand(op.inputs, op.attrs)
    x, *fed = op.inputs
    if op.attrs.get("dropout_implementation") != DOWNGRADE:
        return x
    return downscaled(x, checked_rate(fed[0] if fed else None, op.attrs["dropout_prob"]))

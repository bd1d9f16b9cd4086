"""In test mode, dropout is x if training scaled up, and x * (1 - p) if it did not.

An op that still draws a mask is left alone, even in a test program: it was asked for.
"""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.ops.random import UPSCALE, downscaled
from graphdrop.ops.rates import checked_rate
from graphdrop.rewrite import Skip, rule


@rule(ops.dropout, preserves_values=True)
def simplify_dropout(op: Op) -> Variable | Skip:
    """Remove each test-mode dropout, or rewrite it as a scale."""
    if not op.is_test:
        return Skip("it still draws a mask; clone(for_test=True) puts it in test mode")
    x, *fed = op.inputs
    if op.attrs["dropout_implementation"] == UPSCALE:
        return x
    return downscaled(x, checked_rate(fed[0] if fed else None, op.attrs["dropout_prob"]))

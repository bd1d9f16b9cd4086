"""Ops that rearrange elements without computing any."""

from __future__ import annotations

from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.sizes import Dim, Size, maximum
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.views import (
    MOVES_ELEMENTS,
    reshaped,
)
from graphdrop.ops.shards import has_shard


@op(**MOVES_ELEMENTS)
def squeeze_all(x: Variable) -> Variable:
    """`x` without any axis of size 1. The rank is fixed, so no run-time size may be fed as 1."""
    complaint = "a Squeeze with no axes cannot remove a run-time size, so it must differ from 1"
    for size in x.shape:
        # One row on a rank is not a batch of one.
        if isinstance(size, Size) and not has_shard(size):
            require_at_least(maximum(size - 1, 1 - size), 1, complaint)
    return reshaped(x, tuple(size for size in x.shape if size != 1))


@op(**MOVES_ELEMENTS)
def with_sizes_of(x: Variable, *others: Variable) -> Variable:
    """`x`, in a run whose sizes suit the ops behind `others` too. Those are not computed."""
    return x


@op(**MOVES_ELEMENTS)
def assuming(x: Variable, *, margin: Dim, what: str) -> Variable:
    """`x`, in a run whose sizes make `margin` at least 0. Any other is refused with `what`."""
    require_at_least(margin, 0, what)
    return x

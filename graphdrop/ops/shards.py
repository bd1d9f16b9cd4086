"""The run-time sizes of a data-parallel program, which the ops that count rows must know."""

from __future__ import annotations

from graphdrop.ir.sizes import IMPLIED_SIZES, symbols_in

# This rank's rows, those of the ranks before it, and those of all.
SHARD, SHARD_START, SHARD_TOTAL = "shard", "shard_start", "shard_total"
IMPLIED_SIZES[SHARD] = frozenset({SHARD_START, SHARD_TOTAL})


def has_shard(value: object) -> bool:
    """Whether a size, or one in a tuple, depends on this rank's rows."""
    return SHARD in symbols_in(value)

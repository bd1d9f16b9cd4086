"""Shares memory between temporaries whose lifetimes do not overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphdrop.compiler.steps import Step
from graphdrop.compiler.views import Buffer, typical


def allocate(steps: Sequence[Step]) -> list[list[Buffer]]:
    """Slots of memory, each with the temporaries that take turns in it."""
    used = [[b for b in step.reads + step.writes if b.kind == "temporary"] for step in steps]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    homes: dict[Buffer, list[Buffer]] = {}
    free: dict[int, list[list[Buffer]]] = defaultdict(list)
    for i, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in homes:
                size = _magnitude(buffer)
                # The slot freed last is the likeliest to be in the cache still.
                spare = free[size] or free[size + 1] or free[size + 2]
                if not spare:
                    slots.append([])
                homes[buffer] = spare.pop() if spare else slots[-1]
                homes[buffer].append(buffer)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == i:
                free[_magnitude(homes[buffer][0])].append(homes[buffer])
    return slots


def _magnitude(buffer: Buffer) -> int:
    return typical(buffer.nbytes).bit_length()

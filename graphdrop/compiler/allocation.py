"""Shares memory between temporaries whose lifetimes do not overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from graphdrop.compiler.steps import Kernel, Step
from graphdrop.compiler.views import Buffer, typical


def allocate(steps: Sequence[Step]) -> list[list[Buffer]]:
    """Slots of memory, each with the temporaries that take turns in it."""
    used = [[b for b in step.reads + step.writes if b.kind == "temporary"] for step in steps]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    homes: dict[Buffer, list[Buffer]] = {}
    free: dict[int, list[list[Buffer]]] = defaultdict(list)
    for i, buffers in enumerate(used):
        dying = [buffer for buffer in dict.fromkeys(buffers) if last_use[buffer] == i]
        for buffer in buffers:
            if buffer in homes:
                continue
            # Lines that a kernel has just read are the cheapest for it to write.
            overwritable = (old for old in dying if _can_overwrite(steps[i], old, buffer))
            if old := next(overwritable, None):
                dying.remove(old)
                homes[buffer] = homes[old]
            else:
                size = _magnitude(buffer)
                # The slot freed last is the likeliest to be in the cache still.
                spare = free[size] or free[size + 1]
                if not spare:
                    slots.append([])
                homes[buffer] = spare.pop() if spare else slots[-1]
            homes[buffer].append(buffer)
        for buffer in dying:
            free[_magnitude(homes[buffer][0])].append(homes[buffer])
    return slots


def _can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether each position reads just the element of `old` where it stores that of `new`."""
    if not isinstance(step, Kernel) or (old.dtype, old.nbytes) != (new.dtype, new.nbytes):
        return False
    uses = {(s.function, s.access) for s in step.body if s.access and s.access.buffer in (old, new)}
    place = next(access for _, access in uses)._replace(buffer=old, step=None)
    is_paired = uses == {("load", place), ("store", place._replace(buffer=new))}
    return is_paired and 0 not in place.strides and not old.is_packed


def _magnitude(buffer: Buffer) -> int:
    return typical(buffer.nbytes).bit_length()

"""Liveness analysis, by which temporaries whose lifetimes do not overlap share memory."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphdrop.base.memory import CACHE_LINE
from graphdrop.compiler.steps import Kernel, MatMul, Step
from graphdrop.compiler.views import Buffer
from graphdrop.ir.sizes import Sizes

_BRIEF_STEPS, _LARGEST_CACHED = 6, 8 << 20


@dataclass(slots=True)
class Lifetime:
    """Temporaries of one size, each written over the one before, and the steps that use them."""

    buffers: list[Buffer]
    first: int
    last: int


def lifetimes(steps: Sequence[Step]) -> list[Lifetime]:
    """In the order in which they begin."""
    used = [[b for b in step.reads + step.writes if b.kind == "temporary"] for step in steps]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    found: dict[Buffer, Lifetime] = {}
    for i, buffers in enumerate(used):
        for new in (buffer for buffer in buffers if buffer not in found):
            # Lines that a kernel has just read are the cheapest for it to write.
            ending = (old for old in buffers if old in found and found[old].last == i)
            old = next((old for old in ending if _can_overwrite(steps[i], old, new)), None)
            found[new] = found[old] if old else Lifetime([], i, i)
            found[new].buffers.append(new)
            found[new].last = last_use[new]
    return [life for buffer, life in found.items() if life.buffers[0] is buffer]


class Arena(NamedTuple):
    """Where each temporary begins, in one block of memory."""

    offsets: dict[Buffer, int]
    nbytes: int


def allocate(lives: Sequence[Lifetime], sizes: Sizes) -> Arena:
    """Those that come and go within the caches take turns in slots. The rest are packed tight."""
    brief: list[tuple[Lifetime, int]] = []
    lasting: list[tuple[Lifetime, int]] = []
    for life in lives:
        # The spare lines keep buffers whose size is a power of two out of each other's sets.
        length = (sizes[life.buffers[0].nbytes] // CACHE_LINE + 2) * CACHE_LINE
        is_brief = life.last - life.first <= _BRIEF_STEPS and length <= _LARGEST_CACHED
        (brief if is_brief else lasting).append((life, length))
    return _centred(brief, _packed(lasting))


def _centred(lives: Sequence[tuple[Lifetime, int]], before: Arena) -> Arena:
    """`before`, and then the slots, with each tenant in the middle of the smallest that is free.

    Threads share a buffer by halves. So each then writes over lines that it last used itself,
    which it need not first take from another core's cache.
    """
    offsets, top = before
    # Each one's start, its length, and the steps in which it is taken.
    slots: list[tuple[int, int, set[int]]] = []
    for life, length in sorted(lives, key=lambda each: -each[1]):
        steps = range(life.first, life.last + 1)
        slot = next((slot for slot in reversed(slots) if slot[2].isdisjoint(steps)), None)
        if slot is None:
            slots.append(slot := (top, length, set()))
            top += length
        start, room, taken = slot
        taken.update(steps)
        margin = (room - length) // (2 * CACHE_LINE) * CACHE_LINE
        offsets.update(dict.fromkeys(life.buffers, start + margin))
    return Arena(offsets, top)


def _packed(lives: Sequence[tuple[Lifetime, int]]) -> Arena:
    """Each takes the smallest gap that it fits, or else the end of the block."""
    offsets, top, nbytes = dict[Buffer, int](), 0, 0
    # The gaps below `top`: each one's stop by its start, and its start by its stop.
    stops, starts = dict[int, int](), dict[int, int]()
    taken: list[tuple[int, int, int]] = []  # A heap of (last step, start, stop).
    for life, length in lives:
        while taken and taken[0][0] < life.first:
            _, start, stop = heapq.heappop(taken)
            start, stop = starts.pop(start, start), stops.pop(stop, stop)
            stops[start], starts[stop] = stop, start
        if top in starts:
            del stops[top := starts.pop(top)]
        fits = ((stop - start, start) for start, stop in stops.items() if stop - start >= length)
        room, start = min(fits, default=(0, top))
        if not room:
            top += length
        else:
            del starts[stop := stops.pop(start)]
            if room > length:
                stops[start + length], starts[stop] = stop, start + length
        offsets.update(dict.fromkeys(life.buffers, start))
        heapq.heappush(taken, (life.last, start, start + length))
        nbytes = max(nbytes, top)
    return Arena(offsets, nbytes)


def _can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether each position reads just the element of `old` where it stores that of `new`."""
    if isinstance(step, MatMul) and step.epilogue and old not in step.operands:
        step = step.epilogue
    if not isinstance(step, Kernel) or (old.dtype, old.nbytes) != (new.dtype, new.nbytes):
        return False
    uses = {(s.function, s.access) for s in step.body if s.access and s.access.buffer in (old, new)}
    place = next(access for _, access in uses)._replace(buffer=old, step=None)
    is_paired = uses == {("load", place), ("store", place._replace(buffer=new))}
    return is_paired and 0 not in place.strides and not old.is_packed

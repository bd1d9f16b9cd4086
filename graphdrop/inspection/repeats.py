"""Finds blocks that follow each other, as a network's layers do: tandem repeats."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_BLOCK = 1000
# Folding fewer items away would hide more than it clears.
_LEAST_SAVING = 6


class Repeat(NamedTuple):
    start: int
    length: int  # Of one block.
    times: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.times

    @property
    def saving(self) -> int:
        return self.length * (self.times - 1)


def find_repeats(
    keys: Sequence[Hashable], fitted: Callable[[Repeat, int], Repeat] = lambda found, slack: found
) -> list[Repeat]:
    """Repeats that do not overlap, in order. Those that save the most are chosen first.

    `fitted(repeat, slack)` may start one up to `slack` items later, or give it fewer `times`.

    >>> find_repeats("x" + "abc" * 4 + "aby")
    [Repeat(start=1, length=3, times=4)]
    """
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    is_free, chosen = np.ones(len(codes), bool), []
    periodic = [
        (Repeat(start, length, (end - start) // length + 1), end + length)
        for length in range(1, min(len(codes) // 2, _LONGEST_BLOCK) + 1)
        for start, end in _runs(codes[:-length] == codes[length:], max(length, _LEAST_SAVING))
    ]
    for whole, end in sorted(periodic, key=lambda each: -each[0].saving):
        for first, last in _runs(is_free[whole.start : end], 2 * whole.length):
            start = whole.start + first
            while (room := whole.start + last - start) >= 2 * whole.length:
                times, slack = divmod(room, whole.length)
                repeat = fitted(Repeat(start, whole.length, times), slack)
                if repeat.saving >= _LEAST_SAVING:
                    is_free[repeat.start : repeat.end] = False
                    chosen.append(repeat)
                start = repeat.end
    return sorted(chosen)


def _runs(flags: np.ndarray, shortest: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of True."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return map(tuple, edges[edges[:, 1] - edges[:, 0] >= shortest].tolist())

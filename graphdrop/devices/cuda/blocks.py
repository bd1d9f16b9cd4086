"""Cuts work into blocks, so that the scratch memory it needs does not grow with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """`length` places of `axis` from `start` on, with all of the axes after it."""

    axis: int
    start: tuple[int, ...]
    length: int
    # In row-major order, the number of its first position, and how many it has.
    first: int
    size: int

    def offset(self, strides: Sequence[int]) -> int:
        return sum(at * stride for at, stride in zip(self.start, strides, strict=False))


def blocks(shape: Sequence[int], most: int) -> Iterator[Block]:
    """`shape` in blocks of at most `most` positions, and at least one. None of its sizes is 0.

    With at most 8, [2, 3, 4] comes as [0, 0:2], [0, 2:3], [1, 0:2] and [1, 2:3].
    """
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axis = next(axis for axis, step in enumerate(steps) if step <= max(most, 1))
    count, first = max(most // steps[axis], 1), 0
    for start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], count)):
        own = min(count, shape[axis] - start[-1])
        yield Block(axis, start, own, first, own * steps[axis])
        first += own * steps[axis]

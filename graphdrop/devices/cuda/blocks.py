"""Cuts work into blocks, so that the scratch memory it needs does not grow with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple


class Block(NamedTuple):
    """A box that is consecutive in row-major order: it has all of each axis after `axis`."""

    axis: int
    start: tuple[int, ...]
    shape: tuple[int, ...]
    # The row-major number of its first position.
    first: int


def blocks(shape: tuple[int, ...], most: int) -> Iterator[Block]:
    """`shape` in blocks of at most `most` positions, or else of one.

    With at most 8, [2, 3, 4] comes as [0, 0:2], [0, 2:3], [1, 0:2] and [1, 2:3].
    """
    if 0 in shape:
        yield Block(0, (0,) * len(shape), shape, 0)
        return
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axis = next(axis for axis, step in enumerate(steps) if step <= max(most, 1))
    length, inner, first = max(most // steps[axis], 1), shape[axis + 1 :], 0
    for start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], length)):
        own = min(length, shape[axis] - start[-1])
        yield Block(axis, start + (0,) * len(inner), (*[1] * axis, own, *inner), first)
        first += own * steps[axis]

"""Memory that runs use again: all plans' scratch arenas, and the blocks under large results.

Fresh pages cost as much to touch as a kernel takes to fill them, so blocks are kept while runs
go on needing them. One that a few rounds of runs have not needed is given back.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from graphdrop.base.memory import Memory

_ROUNDS_KEPT = 8
_SMALLEST_RECYCLED = 1 << 15
# A block this large is kept only once its size has been asked for again.
_LARGE = 1 << 24
_BYTE = np.dtype(np.uint8)


class Block:
    """Bytes that one run, or one result, has to itself at a time."""

    __slots__ = ("address", "array", "is_kept", "lease", "needed_in", "size")

    def __init__(self, memory: Memory, size: int, is_kept: bool) -> None:
        self.array, self.size, self.is_kept = memory.empty((size,), _BYTE), size, is_kept
        self.address = memory.address(self.array)
        # Gives what a result and all its views refer to, or None once they are gone.
        self.lease: Callable[[], object] = type(None)
        self.needed_in = 0


class Recycler:
    """The blocks of one memory. Taking one off its list claims it, so threads need no lock."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # A round ends when some plan runs again, however many plans take turns in it.
        self.round = 0
        self.idle_arenas: list[Block] = []
        # By the bit length of their size.
        self._results: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._asked_in: dict[tuple[str, int], int] = {}

    def arena(self, size: int) -> Block:
        """At least `size` bytes. If the block `is_kept`, add it to `idle_arenas` after the run."""
        try:
            block = self.idle_arenas.pop()
            if size <= block.size:
                if 2 * size > block.size:
                    block.needed_in = self.round
                return block
            del block  # Let go of the old before asking for the new.
        except IndexError:
            pass
        return self._new("arena", size)

    def results(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
        """What makes a host array for a result, run after run."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_RECYCLED:
            return partial(np.empty, shape, dtype)
        blocks, bytes_at = self._results[size.bit_length()], (ctypes.c_char * size).from_address

        def allocate() -> Any:
            block = _claim(blocks, size) or self._new("result", size)
            # NumPy lets a view skip over arrays to their owner, but not over any other object.
            lease: Any = bytes_at(block.address)
            lease.owner = block.array
            block.lease, block.needed_in = weakref.ref(lease), self.round
            if block.is_kept:
                blocks.append(block)
            return np.ndarray(shape, dtype, lease)

        return allocate

    def end_round(self) -> None:
        self.round = round = self.round + 1
        # Sweeping costs a small model's run a few percent, and a lone arena in use would stay.
        if not round % _ROUNDS_KEPT and not self._has_nothing_idle(round - _ROUNDS_KEPT):
            self.release(round - _ROUNDS_KEPT)

    def _has_nothing_idle(self, needed_before: int) -> bool:
        arenas = self.idle_arenas[:]
        return not self._results and len(arenas) == 1 and arenas[0].needed_in >= needed_before

    def release(self, needed_before: float = math.inf) -> None:
        """Let go of the blocks last needed before that round. A result keeps its own alive."""
        for blocks in [self.idle_arenas, *self._results.values()]:
            taken = []
            try:
                while True:
                    taken.append(blocks.pop())
            except IndexError:
                blocks.extend([block for block in taken[::-1] if block.needed_in >= needed_before])

    def _new(self, purpose: str, size: int) -> Block:
        key = purpose, size.bit_length()
        is_repeated = self.round - self._asked_in.get(key, -math.inf) <= _ROUNDS_KEPT
        self._asked_in[key] = self.round
        block = Block(self._memory, size, size < _LARGE or is_repeated)
        block.needed_in = self.round
        return block


def _claim(blocks: deque[Block], size: int) -> Block | None:
    try:
        for _ in range(len(blocks)):
            block = blocks.popleft()
            if block.lease() is not None:
                blocks.append(block)
            elif size <= block.size:
                return block
    except IndexError:  # Another thread took the last.
        pass
    return None

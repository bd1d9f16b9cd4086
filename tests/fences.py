"""A CPU whose every buffer has pages of its own, between two that fault when touched."""

import ctypes
import math
import mmap
from dataclasses import dataclass

import numpy as np

from graphdrop.base.memory import Memory
from graphdrop.devices.cpu.device import Cpu, CpuPlan

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class FencedMemory(Memory):
    """An array touches the fence after its end or, if not `at_end`, the one before its start."""

    def __init__(self, at_end):
        self.at_end = at_end

    def together(self, lengths):
        return (self.empty((n,), np.dtype("uint8")) for n in lengths)

    def empty(self, shape, dtype):
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        spare = -size % page
        block = np.frombuffer(mmap.mmap(-1, size + spare + 2 * page), np.uint8)
        block[:] = 0xFF  # NaN or -1, so that a read of what nothing wrote spoils the result.
        for fence in (0, block.size - page):
            assert _protect(self.address(block) + fence, page, 0) == 0
        return np.ndarray(shape, dtype, block, page + spare * self.at_end)

    def is_ready(self, value, dtype):
        return False

    def adopt(self, array, dtype):
        return self.copy_in(np.asarray(array, dtype))

    def upload(self, source, adopted):
        adopted[...] = source

    def allocator(self, shape, dtype):
        return lambda: self.empty(shape, dtype)


@dataclass(frozen=True, eq=False)
class FencedCpu(Cpu):
    fenced: FencedMemory

    @property
    def memory(self):
        return self.fenced

    def compile(self, lowered):
        return _FencedPlan(lowered, self)


class _FencedPlan(CpuPlan):
    def _place_temporaries(self, binding, arena):
        """They have their own places already."""

    def _bind(self, sizes):
        """Takes the temporaries out of their common arena."""
        binding, memory = super()._bind(sizes), self._memory
        for buffer in (buffer for buffer in self.places if buffer.kind == "temporary"):
            block = memory.empty((sizes[buffer.nbytes],), np.dtype(np.uint8))
            vars(self).setdefault("blocks", []).append(block)
            binding.addresses[self.places[buffer]] = memory.address(block)
        return binding

"""Shares a fused kernel's loop nest out among a GPU's threads.

An item is a position on the independent axes. One axis is the lane axis: neighbouring threads
take neighbouring runs of it, so that their loads coalesce, and a run is one vector.

Without serial axes, a thread takes an item. With them, a team within a block does, and its
members take turns along them. If items are few and long, several teams share each. A scan keeps
its order, so one thread takes an item. Where windows add into the same elements, each of those has
one owner, which visits the positions that lead to it.

All of this depends on the sizes alone, so every GPU adds in the same order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from graphdrop.compiler.steps import WRITES, Instruction, Kernel, access_of
from graphdrop.devices.cuda.prelude import BLOCK_THREADS, VECTOR_BYTES, WARP_THREADS
from graphdrop.ir.sizes import Dim, Sizes, product

# About as many as the largest GPUs hold at once. More sharing than that only adds overhead.
THREADS_TO_FILL = 1 << 18
# Teams on columns stay this many abreast, so that they still read whole cache lines.
_COLUMNS_ABREAST = 8
_MAX_LANES = 8
_TEAMS_WORTH_LAUNCHES, _MAX_TEAMS = 8, 256


class Sharing(NamedTuple):
    """Each item goes to `teams` groups of `sharers` threads, which are `spacing` apart."""

    sharers: int = 1
    spacing: int = 0
    teams: int = 1


class Overlap(NamedTuple):
    """Serial position (i, j) adds into element `i * first + j * second`. The two are coprime.

    With windows 2 apart and taps 1 apart, the owner of element 5 visits (2, 1), (1, 3) and (0, 5).
    """

    first: int
    second: int
    # Whether those elements are consecutive in memory.
    is_dense: bool


@dataclass(frozen=True)
class Division:
    """One way to divide `kernel`, with `lanes` elements of `lane_axis` to a thread."""

    kernel: Kernel
    lane_axis: int | None
    lanes: int
    overlap: Overlap | None = None

    @classmethod
    def widest(cls, kernel: Kernel) -> Division:
        """The division with the widest vectors. `at` fits it to sizes."""
        narrow = cls(kernel, _lane_axis(kernel), 1)
        widths = [step.dtype.itemsize for step in kernel.body if narrow.is_run(step)]
        lanes = min(VECTOR_BYTES // max(widths, default=VECTOR_BYTES), _MAX_LANES)
        return cls(kernel, narrow.lane_axis, lanes)

    def at(self, sizes: Sizes) -> Division:
        """This one for `sizes`. It has vectors only if each is whole, and aligned in memory."""
        fits = all(sizes[dim] % self.lanes == 0 for dim in self._multiples_of_lanes)
        return replace(self, lanes=self.lanes if fits else 1, overlap=_overlap(self.kernel, sizes))

    def is_run(self, step: Instruction) -> bool:
        """Whether `step` touches consecutive elements of memory along the lane axis."""
        access, axis = step.access, self.lane_axis
        if access is None or axis is None or access.buffer.is_virtual:
            return False
        is_scattered = access.step is not None and axis in self.kernel.varies[step.arguments[-1]]
        return access.strides[axis] == 1 and not is_scattered

    def axes(self, serial: bool) -> list[int]:
        """The serial or the independent axes, the fastest last."""
        axes = [a for a in range(len(self.kernel.shape)) if (a in self.kernel.serial) == serial]
        return sorted(axes, key=lambda axis: axis == self.lane_axis)

    def steps(self, axis: int) -> Dim:
        size = self.kernel.shape[axis]
        return size // self.lanes if axis == self.lane_axis and self.lanes > 1 else size

    @cached_property
    def items(self) -> Dim:
        return product(map(self.steps, self.axes(serial=False)))

    @cached_property
    def has_teams(self) -> bool:
        return bool(self.kernel.serial) and not _is_ordered(self.kernel)

    @cached_property
    def writes_once_per_item(self) -> bool:
        """Whether anything is written after the serial loops."""
        return any(self.kernel.body[i].function in WRITES for i in self.kernel.phases[-1].before)

    def sharing(self, sizes: Sizes) -> Sharing:
        items, turns = sizes[self.items], self._turns(sizes)
        if self.overlap:
            extents = sizes.of(map(self.steps, self.axes(serial=True)))
            last = sum((n - 1) * step for n, step in zip(extents, self.overlap, strict=False))
            return Sharing(last + 1 if turns else 0)
        if not self.has_teams:
            return Sharing()
        if self.lane_axis in self.kernel.serial:
            least = min(_power_of_two_from(turns // 4), WARP_THREADS)
            size, spacing = _doubled(least, BLOCK_THREADS, items, turns), 1
        else:
            most = BLOCK_THREADS // min(_power_of_two_from(items), _COLUMNS_ABREAST)
            size = _doubled(1, most, items, turns)
            spacing = BLOCK_THREADS // size
        teams = _doubled(1, _MAX_TEAMS, items * size, turns // size // 4)
        return Sharing(size, spacing, teams if teams >= _TEAMS_WORTH_LAUNCHES else 1)

    def _turns(self, sizes: Sizes) -> int:
        """The most steps that one item takes along the serial axes."""
        shape = list(sizes.of(self.kernel.shape))
        if self.kernel.limit is not None:
            shape[1] = min(shape[1], sizes[self.kernel.limit])
        positions = math.prod(shape[axis] for axis in self.kernel.serial)
        return positions // self.lanes if self.lane_axis in self.kernel.serial else positions

    @cached_property
    def _multiples_of_lanes(self) -> set[Dim]:
        kernel, axis = self.kernel, self.lane_axis
        if axis is None:
            return set()
        dims = {kernel.shape[axis], kernel.limit or 0 if axis == 1 else 0}
        for access in map(access_of, filter(self.is_run, kernel.body)):
            dims.update(access.strides[:axis], access.strides[axis + 1 :])
            dims.update([access.offset, access.step or 0])
            buffer = access.buffer
            while buffer.moves_in:
                buffer, stride = buffer.moves_in
                dims.add(stride)
        return dims


def _overlap(kernel: Kernel, sizes: Sizes) -> Overlap | None:
    sums = [access_of(step) for step in kernel.body if step.function == "accumulate"]
    if not sums or not kernel.serial:
        return None
    (target,) = sums
    strides = [max(sizes[target.strides[axis]], 1) for axis in sorted(kernel.serial)]
    unit = math.gcd(*strides)
    first, second = [stride // unit for stride in strides] + [1] * (2 - len(strides))
    return Overlap(first, second, unit == 1)


def _is_ordered(kernel: Kernel) -> bool:
    return any(step.is_scan or step.function == "accumulate" for step in kernel.body)


def _lane_axis(kernel: Kernel) -> int | None:
    """The axis along which the most accesses are consecutive, among those that are safe."""
    accesses = [s.access for s in kernel.body if s.access and not s.access.buffer.is_virtual]

    def merit(axis: int) -> tuple[int, int]:
        # An access that stands still along the other axes is read once, and then is in the cache.
        runs = [access.strides for access in accesses if access.strides[axis] == 1]
        return sum(stride != 0 for strides in runs for stride in strides), axis

    axes = range(kernel.limit is not None, len(kernel.shape))  # Chunks are told apart by a scalar.
    safe = [axis for axis in axes if axis not in kernel.serial or not _is_ordered(kernel)]
    return max(safe, key=merit, default=None)


def _doubled(sharers: int, most: int, items: int, turns: int) -> int:
    """`sharers`, doubled while the GPU has idle threads and each would have two turns."""
    while sharers < most and items * sharers < THREADS_TO_FILL and turns >= 4 * sharers:
        sharers *= 2
    return sharers


def _power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()

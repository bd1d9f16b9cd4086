"""Renders a kernel that sums products over a sliding window, as a depthwise convolution does.

A tile of neighbouring sums stays in registers. They share the loads of one factor, and where
their windows overlap, those of the other too. The terms are added as a matrix product's are:
fused with their multiplication, and in float64 once they are many.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from graphdrop import ops
from graphdrop.compiler.steps import WRITES, Instruction, Kernel, access_of
from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.rendering import Renderer, Variant
from graphdrop.devices.cpu.scalars import cast
from graphdrop.devices.cpu.segments import SEGMENT
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Dim, ceil_divide, product, typical
from graphdrop.ir.types import FLOAT64

# Enough sums to keep the adders busy, and few enough to leave registers for a row of taps.
_MOST_SUMS, _MOST_UNROLLED = 9, 7
_TERMS_AT_ONCE = 256

# By axis, how far from where the loops stand.
_Shift: TypeAlias = Mapping[int, int]


def tiled_axes(kernel: Kernel, axis: int | None) -> list[int]:
    """Those along which sums share a factor, innermost first, if a window slides."""
    body, (first, *later) = kernel.body, kernel.phases
    folds = [step for step in body if step.is_fold]
    if (
        axis is None
        or axis in kernel.serial
        or [step.function for step in folds] != [ops.reduce_sum]
    ):
        return []
    term, loop = body[folds[0].arguments[0]], [body[i] for i in first.loop]
    is_plain = not any(phase.loop for phase in later) and all(
        s.function not in WRITES for s in loop
    )
    if term.function is not ops.multiply or term.dtype.kind != "f" or not is_plain:
        return []
    if not any(_slides(kernel, step) for step in loop if step.function == "load"):
        return []
    left, right = (kernel.varies[i] for i in term.arguments)
    return sorted((left ^ right) - kernel.serial - {axis}, reverse=True)


def _slides(kernel: Kernel, load: Instruction) -> bool:
    """Whether it meets some elements more than once, on axes along which it does move."""
    _buffer, _, strides, step = access_of(load)
    moves = [
        (typical(stride), typical(size)) for stride, size in zip(strides, kernel.shape, strict=True)
    ]
    moves = sorted((abs(stride), size) for stride, size in moves if stride)
    return step is None and any(a * size > b for (a, size), (b, _) in itertools.pairwise(moves))


def tile_of(
    kernel: Kernel, axes: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """How many positions of each of `axes` a tile takes, at the run-time `shape`."""
    tile, room = [], _MOST_SUMS
    for axis in axes:
        size = max(shape[axis], 1)
        if isinstance(kernel.shape[axis], int):
            count = ceil_divide(size, ceil_divide(size, room))
        else:  # Few variants serve all sizes.
            count = 1 << min(size, room).bit_length() - 1
        tile.append((axis, int(typical(count))))
        room //= tile[-1][1]
    return tuple((axis, count) for axis, count in tile if count > 1)


class WindowRenderer(Renderer):
    def __init__(self, kernel: Kernel, target: Target, axis: int | None, variant: Variant) -> None:
        self.tile = dict(variant.tile)
        super().__init__(kernel, target, axis, variant)
        (self.total,) = self.folds(kernel.phases[0].loop)
        self.dtype = kernel.body[self.total].dtype
        places = itertools.product(*map(range, self.tile.values()))
        self.places = [dict(zip(self.tile, place, strict=True)) for place in places]
        sweep = product(kernel.shape[each] for each in self.serial)
        self.is_wide = not isinstance(sweep, int) or sweep > SEGMENT
        self.totals = self.code.scratch(
            FLOAT64 if self.is_wide else self.dtype, _MOST_SUMS * self.lanes
        )
        self.shift: _Shift = {}

    def extent(self, axis: int) -> int:
        return self.tile.get(axis) or super().extent(axis)

    def item(self) -> None:
        for axis, count in self.tile.items():
            self.position[axis] *= count
        self.along_the_run()(self.whole_tile)

    def whole_tile(self) -> None:
        """A last tile moves back to fit, and then finishes only the positions that are its own."""
        outside, kernel = dict(self.position), self.kernel
        ends = {
            a: (outside[a] + n).at_most(self.integer(kernel.shape[a])) for a, n in self.tile.items()
        }
        firsts = {axis: end - self.tile[axis] for axis, end in ends.items()}
        self.position |= firsts
        self.sum_tile()
        with ExitStack() as loops:
            place = self.integer(0)
            for axis, count in self.tile.items():
                self.position[axis] = loops.enter_context(self.code.loop(outside[axis], ends[axis]))
                place = place * count + (self.position[axis] - firsts[axis])
            total = (self.totals + place * self.lanes).load(self.lanes)
            self.values[self.total] = cast(total, self.dtype, self.target)
            for phase in kernel.phases:
                self.instructions(phase.before, {})
        self.position = outside

    def sum_tile(self) -> None:
        code, (*outer, inner) = self.code, self.serial
        zeros = code.value(0, self.dtype, self.lanes)
        sums, pending = [Cell(zeros) for _ in self.places], Cell(self.integer(0))
        slots = [self.totals + i * self.lanes for i in range(len(sums))]

        def flush() -> None:
            for slot, cell in zip(slots, sums, strict=True):
                slot.store(slot.load(self.lanes) + cast(cell.value, FLOAT64, self.target))
                cell.value = zeros
            pending.value = self.integer(0)

        def terms(start: Value, stop: Value) -> None:
            size = self.kernel.shape[inner]
            taps = size if size in range(1, _MOST_UNROLLED + 1) and not self.is_cut(inner) else 1
            with code.loop(start, stop, typical(taps)) as self.position[inner]:
                self.add_terms(sums, typical(taps))

        def long_row() -> None:
            with code.loop(0, stop := self.stop_of(inner), _TERMS_AT_ONCE) as start:
                terms(start, end := (start + _TERMS_AT_ONCE).at_most(stop))
                pending.value += end - start
                with code.when(pending.value >= _TERMS_AT_ONCE, likely=False):
                    flush()

        if self.is_wide:
            for slot in slots:
                slot.store(code.value(0, FLOAT64, self.lanes))
            self.serial_loops(outer, long_row)
            flush()
        else:
            self.serial_loops(outer, lambda: terms(self.integer(0), self.stop_of(inner)))
            for slot, cell in zip(slots, sums, strict=True):
                slot.store(cell.value)

    def add_terms(self, sums: Sequence[Cell], taps: int) -> None:
        """Those at `taps` positions of the last serial axis, in the order of their memory."""
        body, known = self.kernel.body, dict[Hashable, Value]()
        factors = body[body[self.total].arguments[0]].arguments
        loads = [body[i] for i in self.kernel.phases[0].loop if body[i].function == "load"]
        sliding = next(load for load in loads if _slides(self.kernel, load))
        backward = typical(access_of(sliding).strides[self.serial[-1]]) < 0
        terms = [
            (place | {self.serial[-1]: tap}, cell)
            for tap in range(taps)
            for place, cell in zip(self.places, sums, strict=True)
        ]
        terms.sort(key=lambda term: typical(_distance(sliding, term[0])), reverse=backward)
        for shift, cell in terms:
            left, right = (self.shifted(i, shift, known) for i in factors)
            cell.value = left.intrinsic("fmuladd", right, cell.value)
            self.code.settle([cell.value], self.target.vector_register)

    def shifted(self, number: int, shift: _Shift, known: dict[Hashable, Value]) -> Value:
        """An instruction's value at `shift`. `known` has those at hand."""
        step = self.kernel.body[number]
        inputs = [self.shifted(i, shift, known) for i in step.arguments]
        key = number, *inputs, step.access and _distance(step, shift)
        if key not in known:
            self.values.update(zip(step.arguments, inputs, strict=True))
            self.shift = shift
            known[key] = self.computed(step, inputs)
            self.shift = {}
        return known[key]

    def elements(self, step: Instruction) -> tuple[Value, bool]:
        element, is_run = super().elements(step)
        for axis, count in self.shift.items():
            element += self.integer(access_of(step).strides[axis]) * count
        return element, is_run


def _distance(step: Instruction, shift: _Shift) -> Dim:
    return sum(access_of(step).strides[axis] * count for axis, count in shift.items())

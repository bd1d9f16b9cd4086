"""Renders a kernel that reads across the direction in which it writes, as a transpose does.

Such a load would gather its lanes one by one. Here it takes a square of elements by whole
vectors instead, and turns it in registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop.compiler.steps import WRITES, Instruction, Kernel, access_of
from graphdrop.devices.cpu.emit import Value
from graphdrop.devices.cpu.loops import LONGEST_SHUFFLED_STRIDE
from graphdrop.devices.cpu.panels import transposed
from graphdrop.devices.cpu.rendering import Renderer, Variant
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import product, typical
from graphdrop.ir.types import FLOAT32

# A smaller kernel does not repay the time to compile its shuffles.
_FEWEST_ELEMENTS = 1 << 14
_LONGEST_JOINED = 64


def turned_axes(kernel: Kernel) -> tuple[int, int] | None:
    """The axis along which all is stored, and another along which something is loaded."""
    stores = [access_of(step).strides for step in kernel.body if step.function in WRITES]
    axes = [a for a, size in enumerate(kernel.shape) if typical(size) > LONGEST_SHUFFLED_STRIDE]
    if kernel.serial or typical(product(kernel.shape)) < _FEWEST_ELEMENTS:
        return None
    along = (a for a in axes if all(strides[a] == 1 for strides in stores))
    pairs = ((a, b) for a in along for b in axes)
    return next((p for p in pairs if any(_turns(kernel, s, *p) for s in kernel.body)), None)


def _turns(kernel: Kernel, step: Instruction, along: int, across: int) -> bool:
    if step.function != "load" or step.dtype != FLOAT32:
        return False
    if any(kernel.varies[index] & {along, across} for index in step.arguments):
        return False
    strides = access_of(step).strides
    return strides[across] == 1 and strides[along] not in range(LONGEST_SHUFFLED_STRIDE + 1)


def _ancestors(kernel: Kernel, step: Instruction) -> list[int]:
    needed = set(step.arguments)
    for i in reversed(range(len(kernel.body))):
        needed.update(kernel.body[i].arguments if i in needed else ())
    return sorted(needed)


class TurningRenderer(Renderer):
    """Short lines that lie end to end, as a filter's taps do, are then worked on as one."""

    def __init__(self, kernel: Kernel, target: Target, axis: int | None, variant: Variant) -> None:
        ((self.across, _),) = variant.tile
        super().__init__(kernel, target, axis, variant)
        assert axis is not None
        self.along, size = axis, kernel.shape[axis]
        turned = [step for step in kernel.body if _turns(kernel, step, axis, self.across)]
        others = (s.access.strides for s in kernel.body if s.access and s not in turned)
        self.is_joined = size in range(_LONGEST_JOINED + 1) and all(
            strides[self.across] == size * strides[axis] for strides in others
        )
        self.pitch = typical(size) if self.is_joined else self.lanes
        room = (self.pitch + 1) * self.lanes
        self.squares = {step: self.code.scratch(FLOAT32, room) for step in turned}

    def extent(self, axis: int) -> int:
        return self.lanes if axis == self.across else super().extent(axis)

    def item(self) -> None:
        self.first = self.position[self.across] * self.lanes
        self.count = (self.integer(self.kernel.shape[self.across]) - self.first).at_most(self.lanes)
        if self.is_joined:
            self.joined_lines()
        else:
            self.along_the_run()(self.square)

    def square(self) -> None:
        self.turn(self.integer(0))
        with self.code.loop(0, self.count) as line:
            self.position[self.across], self.place = self.first + line, line * self.lanes
            self.phases()

    def joined_lines(self) -> None:
        code, lanes, length = self.code, self.lanes, self.count * self.pitch
        # From the last part, whose spare lanes the first then writes over.
        with code.loop(0, self.pitch, lanes) as done:
            self.position[self.along] = start = (self.pitch - 1) // lanes * lanes - done
            self.active = self.pitch - start
            self.turn(start)
        is_ragged = self.kernel.shape[self.across] % lanes != 0
        for at, mask in code.vectors(0, length, lanes, part=is_ragged):
            self.position[self.along] = self.place = at
            self.mask, self.active = mask, length - at if mask else self.integer(lanes)
            self.phases()

    def turn(self, place: Value) -> None:
        lanes, is_ragged = self.lanes, self.kernel.shape[self.across] % self.lanes != 0
        mask = self.code.first_lanes(self.count, lanes) if is_ragged else None
        self.position[self.across] = self.first
        for step, square in self.squares.items():
            access = access_of(step)
            corner = self.pointers[access.buffer] + self.first_element(access)
            if access.step is not None:
                self.instructions(_ancestors(self.kernel, step), {})
                corner += self.values[step.arguments[-1]].lane(0) * self.integer(access.step)
            stride = self.integer(access.strides[self.along])
            # Lines past the end repeat the last.
            lines = [corner + (self.active - 1).at_most(i) * stride for i in range(lanes)]
            for i, line in enumerate(transposed([each.load(lanes, mask) for each in lines])):
                (square + (place + i * self.pitch)).store(line)

    def computed(self, step: Instruction, inputs: Sequence[Value]) -> Value:
        if step.function != "load" or step not in self.squares:
            return super().computed(step, inputs)
        return (self.squares[step] + self.place).load(self.lanes)

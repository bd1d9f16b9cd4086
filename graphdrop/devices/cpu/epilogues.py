"""Renders a product's epilogue as a routine, which finishes a block while it is in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from graphdrop.base.memory import CACHE_LINE
from graphdrop.compiler.steps import Instruction, Kernel, access_of
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.calling import Argument, Integers, Record, Routine, Table, WithScratch
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.fused import widest_lanes
from graphdrop.devices.cpu.rendering import Renderer, Variant
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Dim, Sizes

_ROWS_AHEAD = 4
# A record's last field: the routine's address, or 0 for none, and then its own arguments.
EpilogueWords: TypeAlias = Annotated[Pointer, 0]


class _Block(Record):
    """`rows` of the stack's matrices end to end, from `row` on, and `width` from `column` on."""

    arguments: Integers
    addresses: Integers
    sums: Pointer
    pitch: Value
    row: Value
    rows: Value
    column: Value
    width: Value


def finish(words: Pointer, addresses: Pointer, **block: Pointer | Value) -> None:
    """Call the epilogue in `words`. `block` has the other fields of `_Block`."""
    assert isinstance(words.code, WithScratch)
    words.code.invoke(words.load(), _Block, arguments=words + 1, addresses=addresses, **block)


class Epilogue:
    """Gives the words for any epilogue of one pattern."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._rendered: dict[int, tuple[str, list[Dim]]] = {}

    def words(self, buffers: Sequence[Buffer], sizes: Sizes) -> list[Argument]:
        kernel, axis = self._kernel, len(self._kernel.shape) - 1
        lanes = widest_lanes(kernel, self._target, axis, sizes.of(kernel.shape))
        if lanes not in self._rendered:
            renderer = _Renderer(kernel, self._target, axis, Variant(lanes))
            self._rendered[lanes] = renderer.render(), list(renderer.sizes)
        source, dims = self._rendered[lanes]
        return [source, *buffers, *sizes.of(dims)]


class _Renderer(Renderer):
    def begin(self) -> Table:
        self.code = Routine()
        dtype = next(step.dtype for step in self.kernel.body if step.function == "product")
        self.block = _Block(self.code, dtype)
        return Table(self.block.arguments, self.block.addresses)

    def render(self) -> str:
        code, block, (*outer, inner, last) = self.code, self.block, range(len(self.kernel.shape))
        length, done = self.integer(self.kernel.shape[inner]), Cell(self.integer(0))
        is_ragged = self.kernel.shape[last] % self.lanes != 0 or self.lanes > self.target.lanes(
            block.sums.dtype
        )
        with code.repeat(lambda: done.value < block.rows):
            row = block.row + done.value
            first = row % length if outer else row
            self.locate(outer, row // length)
            count = (block.rows - done.value).at_most(length - first)
            with code.loop(0, count) as i:
                self.position[inner] = first + i
                self.sums = block.sums + ((done.value + i) * block.pitch - block.column)
                for at, mask in code.vectors(0, block.width, self.lanes, part=is_ragged):
                    self.position[last], self.mask = block.column + at, mask
                    self.active = block.width - at if self.mask else self.integer(self.lanes)
                    self.phases()
            done.value += count
        code.give_back(block.rows)
        return str(code)

    def read(self, step: Instruction) -> Value:
        """What it updates in place, as an optimizer does, comes from far off in short rows."""
        buffer, _, strides, _ = access = access_of(step)
        if buffer in self.kernel.writes:
            ahead = self.first_element(access) + self.integer(strides[-2]) * _ROWS_AHEAD
            for at in range(0, self.lanes, CACHE_LINE // buffer.dtype.itemsize):
                (self.pointers[buffer] + (ahead + at)).prefetch(to_write=True)
        return super().read(step)

    def computed(self, step: Instruction, inputs: Sequence[Value]) -> Value:
        if step.function != "product":
            return super().computed(step, inputs)
        return (self.sums + self.position[len(self.kernel.shape) - 1]).load(self.lanes)

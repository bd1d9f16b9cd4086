"""Renders a fused kernel as LLVM IR, with one of its axes across the lanes of a vector."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from graphdrop import ops
from graphdrop.compiler.steps import WRITES, Access, Instruction, Kernel, access_of, total_dtype
from graphdrop.devices.cpu.calling import KernelFunction, Table, WithScratch
from graphdrop.devices.cpu.emit import UINT8, UINT32, UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.loops import LONGEST_SHUFFLED_STRIDE, computed_once
from graphdrop.devices.cpu.scalars import FUNCTIONS, cast, folded
from graphdrop.devices.cpu.series import exp
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Dim, Size, ceil_divide, product
from graphdrop.ir.types import BOOL, INT64, DType
from graphdrop.ops.primitives.reductions import identity_of

# How much of an independent vector axis makes one item.
_SHORT_RUN, _LONG_RUN = 256, 1024
# Serial axes with no more positions than this are swept one vector at a time, in registers.
_SHORT_SWEEP = 16
_ROWS_AT_ONCE, _SHORT_BODY = 4, 4
# Along a row no longer than this, what one phase computes is kept for the next.
LONGEST_KEPT_ROW = 4096

# Larger sizes and strides are arguments, so that layers of other widths share their code.
_LARGEST_CONSTANT = 16

# Writes a loop around the code that its argument writes.
_Loop: TypeAlias = Callable[[Callable[[], None]], None]
_Totals: TypeAlias = "Mapping[int, Cell | _Kept]"


class Variant(NamedTuple):
    """What a kernel's code depends on of its run-time sizes."""

    lanes: int
    keeps_rows: bool = False
    # For some axes, how many positions are worked on together.
    tile: tuple[tuple[int, int], ...] = ()


class Renderer:
    def __init__(self, kernel: Kernel, target: Target, axis: int | None, variant: Variant) -> None:
        self.kernel, self.target, self.axis = kernel, target, axis
        self.lanes, self.keeps_rows = variant.lanes, variant.keeps_rows
        table = self.begin()
        self.serial = sorted(kernel.serial, key=lambda each: (each == axis, each))
        sweep = product(kernel.shape[each] for each in self.serial)
        self.is_long_sweep = not isinstance(sweep, int) or sweep > _SHORT_SWEEP
        has_few_items = self.is_long_sweep and kernel.limit is None
        self.run = _SHORT_RUN if has_few_items else _LONG_RUN
        self.item_counts = {
            axis: ceil_divide(size, self.extent(axis))
            for axis, size in enumerate(kernel.shape)
            if axis not in kernel.serial
        }
        accesses = [step.access for step in kernel.body if step.access]
        dims = [*kernel.shape, kernel.limit, *self.item_counts.values()]
        dims += [dim for a in accesses for dim in (a.offset, *a.strides, a.step)]
        # A tile's offsets and the divisors that locate an item are worth having as constants.
        fixed = dims if variant.tile else list(self.item_counts.values())[1:]
        sizes = dict.fromkeys(
            dim
            for dim in dims
            if isinstance(dim, Size) or (dim and dim > _LARGEST_CONSTANT and dim not in fixed)
        )
        self.pointers = {b: table.next_buffer(_stored_as(b.dtype)) for b in kernel.buffers}
        self.sizes: dict[Dim, Value] = {size: table.next_integer() for size in sizes}
        # Where the code being written stands: its loops' counters, the lanes in range, and
        # the instructions' latest values. Those in `kept` outlive a loop over the vector axis.
        self.position: dict[int, Value] = {}
        self.mask: Value | None = None
        self.values: dict[int, Value] = {}
        self.kept: dict[int, _Kept] = {}
        self.start, self.active = self.integer(0), self.integer(self.lanes)

    def begin(self) -> Table:
        """Start the function, and give what has its arguments."""
        self.code: WithScratch = (code := KernelFunction())
        return code

    def extent(self, axis: int) -> int:
        """How many positions of an independent axis one item has."""
        return self.run if axis == self.axis else 1

    def render(self) -> str:
        code = self.code
        assert isinstance(code, KernelFunction)
        with code.loop(code.begin, code.end) as item:
            self.locate(list(self.item_counts), item)
            self.item()
        return str(code)

    def locate(self, axes: Sequence[int], number: Value) -> None:
        """Stand at the item of this `number`, among those along `axes`."""
        for axis in reversed(axes[1:]):
            count = self.integer(self.item_counts[axis])
            self.position[axis], number = number % count, number // count
        self.position.update(dict.fromkeys(axes[:1], number))

    def item(self) -> None:
        if self.axis is None or self.axis in self.serial:
            self.phases()
        elif self.is_long_sweep:
            self.phases_by_rows(self.along_the_run())
        else:
            self.along_the_run()(self.phases)

    def along_the_run(self) -> _Loop:
        """Over this item's part of an independent vector axis."""
        assert self.axis is not None
        self.start = self.position[self.axis] * self.run
        stop = (self.start + self.run).at_most(self.integer(self.kernel.shape[self.axis]))
        return partial(self.vector_loop, self.axis, self.start, stop)

    def phases(self) -> None:
        """Every phase for one position of the independent axes, or for one vector of them."""
        kernel, loops = self.kernel, [phase.loop for phase in self.kernel.phases]
        if self.keeps_rows:
            loops, handed_on = computed_once(kernel)
            self.keep(handed_on)
        for (before, _), loop in zip(kernel.phases, loops, strict=True):
            self.instructions(before, {})
            totals = {i: Cell(self.identity(kernel.body[i])) for i in self.folds(loop)}
            if loop:
                self.serial_loops(self.serial, partial(self.instructions, loop, totals))
            for i, cell in totals.items():
                step, total = kernel.body[i], cell.value
                if self.axis in self.serial:
                    total = total.folded(partial(folded, step.combiner)).repeated(self.lanes)
                self.values[i] = cast(total, step.dtype, self.target)

    def phases_by_rows(self, along: _Loop) -> None:
        """The same with the serial loops outside the vector loop, so memory is read in order."""
        body, totals = self.kernel.body, dict[int, _Kept]()

        def begin(before: Sequence[int], ended: dict[int, _Kept]) -> None:
            for i, total in ended.items():
                self.kept[i].value = cast(total.value, body[i].dtype, self.target)
            self.instructions(before, {})
            for i, total in totals.items():
                total.value = self.identity(body[i])

        for before, loop in self.kernel.phases:
            ended = totals
            totals = {i: self.array(self.identity(body[i]).dtype) for i in self.folds(loop)}
            self.keep(i for i in [*ended, *before] if body[i].function not in ("literal", *WRITES))
            along(partial(begin, before, ended))
            if loop:
                self.serial_loops(self.serial[:-1], partial(self.rows, along, loop, totals))

    def rows(self, along: _Loop, loop: Sequence[int], totals: _Totals) -> None:
        """Along the last serial axis. A short body takes several rows for each visit to a total."""
        axis, stop = self.serial[-1], self.stop_of(self.serial[-1])
        is_unrolled = totals and len(loop) <= _SHORT_BODY
        whole = stop & -_ROWS_AT_ONCE if is_unrolled else 0

        def several(first: Value) -> None:
            cells = {i: Cell(total.value) for i, total in totals.items()}
            for row in range(_ROWS_AT_ONCE):
                self.position[axis] = first + row
                self.instructions(loop, cells)
            for i, total in totals.items():
                total.value = cells[i].value

        if is_unrolled:
            with self.code.loop(0, whole, _ROWS_AT_ONCE) as first:
                along(partial(several, first))
        with self.code.loop(whole, stop) as self.position[axis]:
            along(partial(self.instructions, loop, totals))

    def folds(self, loop: Sequence[int]) -> list[int]:
        return [i for i in loop if self.kernel.body[i].is_fold]

    def keep(self, numbers: Iterable[int]) -> None:
        for i in sorted(numbers):
            self.kept[i] = self.array(self.kernel.body[i].dtype)

    def array(self, dtype: DType) -> _Kept:
        assert self.axis is not None
        axis, length = self.axis, LONGEST_KEPT_ROW if self.keeps_rows else self.run
        # The spare elements keep the arrays out of each other's cache sets.
        array = self.code.scratch(_stored_as(dtype), length + 80)
        return _Kept(lambda: array + (self.position[axis] - self.start), dtype, self.lanes)

    def serial_loops(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        if not axes:
            body()
            return
        axis, stop = axes[0], self.stop_of(axes[0])
        if axis == self.axis:
            self.vector_loop(axis, self.integer(0), stop, body)
            return
        with self.code.loop(0, stop) as self.position[axis]:
            self.serial_loops(axes[1:], body)

    def is_cut(self, axis: int) -> bool:
        """Whether it runs within a chunk, and so may end early in the last."""
        return axis == 1 and self.kernel.limit is not None

    def stop_of(self, axis: int) -> Value:
        stop = self.integer(self.kernel.shape[axis])
        if self.kernel.limit is None or axis != 1:
            return stop
        return stop.at_most(self.integer(self.kernel.limit) - self.position[0] * stop)

    def vector_loop(self, axis: int, start: Value, stop: Value, body: Callable[[], None]) -> None:
        """Whole vectors, then a masked one. A size known in advance may need only one kind."""
        size = self.kernel.shape[axis]
        whole = not isinstance(size, int) or size >= self.lanes
        part = not isinstance(size, int) or size % self.lanes != 0 or self.is_cut(axis)
        for position, mask in self.code.vectors(start, stop, self.lanes, whole, part):
            self.position[axis], self.mask = position, mask
            self.active = stop - position if mask else self.integer(self.lanes)
            body()
        self.mask = None

    def instructions(self, numbers: Sequence[int], totals: _Totals) -> None:
        here = set(numbers)
        for i in numbers:
            step = self.kernel.body[i]
            for j in (self.kept.keys() & step.arguments) - here:
                self.values[j] = self.kept[j].value
            inputs = [self.values[argument] for argument in step.arguments]
            if i in totals:
                self.values[i] = self.fold(step, totals[i], *inputs)
            elif step.function in WRITES:
                self.write(step, inputs[0])
            else:
                self.values[i] = self.computed(step, inputs)
                if step.dtype == BOOL and self.axis not in self.kernel.varies[i]:
                    self.values[i] = self.uniform_flags(self.values[i])
                if i in self.kept:
                    self.kept[i].value = self.values[i]

    def computed(self, step: Instruction, inputs: Sequence[Value]) -> Value:
        if step.function == "load":
            return self.read(step)
        if step.function == "index":
            return self.code.value(self.elements(step)[0], INT64, self.lanes)
        if step.function == "literal":
            return self.code.value(step.value, step.dtype, self.lanes)
        assert isinstance(step.function, Primitive)
        if step.function is ops.cast:
            return cast(inputs[0], step.dtype, self.target)
        if step.function is ops.exp:
            return exp(inputs[0], self.target)
        return FUNCTIONS[step.function](*inputs)

    def uniform_flags(self, flags: Value) -> Value:
        """The same, from all of an integer's bits. For AVX-512, LLVM would shift one bit along."""
        if self.target.vector_bytes < 64 or flags.lanes < 8:
            return flags
        bits = flags.lane(0).converted("sext", np.dtype(f"int{flags.lanes}"))
        return bits.bits_as(BOOL, flags.lanes)

    def identity(self, step: Instruction) -> Value:
        dtype = total_dtype(step)
        return self.code.value(identity_of(step.combiner, dtype), dtype, self.lanes)

    def fold(self, step: Instruction, total: Cell | _Kept, value: Value) -> Value:
        old = total.value
        new = folded(step.combiner, old, cast(value, old.dtype, self.target))
        total.value = self.mask.select(new, old) if self.mask else new
        return new

    def elements(self, step: Instruction) -> tuple[Value, bool]:
        """The element that each lane accesses, or just the first's if that says it all.

        The flag tells whether the lanes then take consecutive elements, or all the same one.
        """
        access = access_of(step)
        element = self.first_element(access)
        if access.step is not None:
            index = self.values[step.arguments[-1]]
            is_uniform = self.axis not in self.kernel.varies[step.arguments[-1]]
            element += (index.lane(0) if is_uniform else index) * self.integer(access.step)
        stride = 0 if self.axis is None else access.strides[self.axis]
        if stride == 0 or (stride == 1 and not element.lanes and step.function != "index"):
            return element, stride == 1
        return self.code.vector(range(self.lanes), INT64) * self.integer(stride) + element, False

    def first_element(self, access: Access) -> Value:
        element = self.integer(access.offset)
        for axis, stride in enumerate(access.strides):
            if stride != 0:
                element += self.position[axis] * self.integer(stride)
        return element

    def read(self, step: Instruction) -> Value:
        buffer, _, strides, _ = access_of(step)
        element, is_run = self.elements(step)
        if buffer.is_packed:
            return self.read_bits(self.pointers[buffer], element, is_run)
        if element.lanes and step.arguments:
            self.prefetch_next_row(access_of(step))
        stride = 0 if self.axis is None or step.arguments else strides[self.axis]
        if isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
            value = self.load_every(stride, self.pointers[buffer] + element.lane(0))
        elif stride == -1:
            last = self.pointers[buffer] + element.lane(self.lanes - 1)
            value = _reversed(last.load(self.lanes, self.mask and _reversed(self.mask)))
        else:
            value = self.load(self.pointers[buffer] + element, is_run)
        return value.differs(0) if step.dtype == BOOL else value

    def prefetch_next_row(self, access: Access) -> None:
        """A gather within a row reads it in an order that the processor cannot foresee."""
        if self.axis and access.step == 1 and (pitch := access.strides[self.axis - 1]) != 0:
            ahead = self.first_element(access) + self.integer(pitch) + self.position[self.axis]
            (self.pointers[access.buffer] + ahead).prefetch()

    def load(self, address: Pointer, is_run: bool) -> Value:
        if is_run or address.lanes:
            return address.load(self.lanes, self.mask)
        return address.load().repeated(self.lanes)

    def load_every(self, stride: int, address: Pointer) -> Value:
        """One load that spans all the lanes' elements, and stops at the last of them."""
        span = self.lanes << (stride - 1).bit_length()
        reach = (self.active - 1) * stride + 1
        wide = address.load(span, self.code.first_lanes(reach, span))
        return wide.shuffled(range(0, stride * self.lanes, stride))

    def read_bits(self, bits: Pointer, element: Value, is_run: bool) -> Value:
        address, shift = bits + (element >> 3), element & 7
        if not is_run:
            return ((self.load(address, False) >> shift.resized(UINT8)) & 1).differs(0)
        word = address.to(UINT64).load() >> shift
        if self.target.vector_bytes == 64:  # AVX-512 takes its masks as bits.
            return word.resized(np.dtype(f"uint{self.lanes}")).bits_as(BOOL, self.lanes)
        each = self.code.vector([1 << lane for lane in range(self.lanes)], UINT32)
        return (word.resized(UINT32) & each).equals(each)

    def write(self, step: Instruction, value: Value) -> None:
        element, is_run = self.elements(step)
        address = self.pointers[access_of(step).buffer] + element
        if step.function == "accumulate":
            value = FUNCTIONS[step.combiner](self.load(address, is_run), value)
        value = value.resized(UINT8) if step.dtype == BOOL else value
        buffer, _, strides, index_step = access_of(step)
        if self.axis is not None and index_step is None and strides[self.axis] == -1:
            last = self.pointers[buffer] + element.lane(self.lanes - 1)
            last.store(_reversed(value), self.mask and _reversed(self.mask))
        elif is_run or address.lanes:
            address.store(value, self.mask)
        else:
            address.store(value.lane(0))

    def integer(self, dim: Dim) -> Value:
        is_constant = isinstance(dim, int) and dim not in self.sizes
        return self.code.value(dim, INT64) if is_constant else self.sizes[dim]  # type: ignore[arg-type]


class _Kept:
    """Like a Cell, with a value for each position along the vector axis."""

    def __init__(self, address: Callable[[], Pointer], dtype: DType, lanes: int) -> None:
        self._address, self._is_bool, self._lanes = address, dtype == BOOL, lanes

    @property
    def value(self) -> Value:
        value = self._address().load(self._lanes)
        return value.differs(0) if self._is_bool else value

    @value.setter
    def value(self, value: Value) -> None:
        self._address().store(value.resized(UINT8) if self._is_bool else value)


def _reversed(value: Value) -> Value:
    return value.shuffled(reversed(range(value.lanes)))


def _stored_as(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype

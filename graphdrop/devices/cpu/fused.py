"""Renders a fused kernel as LLVM IR, with one of its axes across the lanes of a vector."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from graphdrop.compiler.fusion import COSTLY
from graphdrop.compiler.steps import REDUCTIONS, WRITES, Access, Instruction, Kernel, identity_of
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.calling import Call, KernelFunction
from graphdrop.devices.cpu.emit import UINT8, UINT16, UINT32, Cell, Pointer, Value
from graphdrop.devices.cpu.scalars import FUNCTIONS, cast
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Dim, Size, Sizes, ceil_divide, product
from graphdrop.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType

# How much of an independent vector axis makes one item: with and without a long sweep under it.
_SHORT_RUN, _LONG_RUN = 256, 2048
# Serial axes with no more positions than this are swept one vector at a time, in registers.
_SHORT_SWEEP = 16
# Along a row no longer than this, what one phase computes is kept for the next.
_LONGEST_KEPT_ROW = 4096
_READ_AGAIN = ("literal", "load", "index")


class FusedKernel:
    """A kernel's source, and the call that runs it at given sizes."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._axis = _vector_axis(kernel)
        self._rendered: dict[bool, tuple[str, list[Buffer | Size], Dim]] = {}
        steps = [
            kernel.body[i].function for phase in kernel.phases for i in phase.before + phase.loop
        ]
        weights = {"literal": 0, "load": 2, **dict.fromkeys(WRITES, 3), **dict.fromkeys(COSTLY, 10)}
        self._work_per_vector = sum(weights.get(function, 1) for function in steps)

    def call(self, sizes: Sizes) -> Call:
        shape, axis = sizes.of(self._kernel.shape), self._axis
        keeps = (
            axis is not None and self._kernel.serial == {axis} and shape[axis] <= _LONGEST_KEPT_ROW
        )
        if keeps not in self._rendered:
            renderer = _Renderer(self._kernel, self._target, axis, keeps)
            counts = renderer.item_counts.values()
            self._rendered[keeps] = renderer.render(), renderer.arguments, product(counts)
        source, arguments, count = self._rendered[keeps]
        items, lanes = sizes[count], 1 if axis is None else self._target.lanes(FLOAT32)
        work = (math.prod(shape) // max(items * lanes, 1) + 1) * self._work_per_vector
        return Call(
            source, [a if isinstance(a, Buffer) else sizes[a] for a in arguments], items, work
        )


class _Renderer:
    def __init__(self, kernel: Kernel, target: Target, axis: int | None, keeps_rows: bool) -> None:
        self.kernel, self.target, self.axis, self.keeps_rows = kernel, target, axis, keeps_rows
        self.code = KernelFunction()
        self.lanes = 1 if axis is None else target.lanes(FLOAT32)
        self.serial = sorted(kernel.serial, key=lambda each: (each == axis, each))
        sweep = product(kernel.shape[each] for each in self.serial)
        self.is_long_sweep = not isinstance(sweep, int) or sweep > _SHORT_SWEEP
        self.run = _SHORT_RUN if self.is_long_sweep else _LONG_RUN
        if self.is_long_sweep and kernel.limit is not None:  # The chunks make items enough.
            self.run *= 4
        self.item_counts = {
            axis: ceil_divide(size, self.run) if axis == self.axis else size
            for axis, size in enumerate(kernel.shape)
            if axis not in kernel.serial
        }
        accesses = [step.access for step in kernel.body if step.access]
        buffers = dict.fromkeys(a.buffer for a in accesses if not a.buffer.is_virtual)
        dims = [*kernel.shape, kernel.limit, *self.item_counts.values()]
        dims += [dim for a in accesses for dim in (a.offset, *a.strides, a.step)]
        sizes = dict.fromkeys(dim for dim in dims if isinstance(dim, Size))
        self.arguments: list[Buffer | Size] = [*buffers, *sizes]
        self.pointers = {b: self.code.next_buffer(_stored_as(b.dtype)) for b in buffers}
        self.sizes: dict[Dim, Value] = {size: self.code.next_integer() for size in sizes}
        # Where the code being written stands: its loops' counters, the lanes in range, and
        # the instructions' latest values. Those in `kept` outlive a loop over the vector axis.
        self.position: dict[int, Value] = {}
        self.mask: Value | None = None
        self.values: dict[int, Value] = {}
        self.kept: dict[int, _Kept] = {}
        self.start = self.integer(0)

    def render(self) -> str:
        code, axes = self.code, list(self.item_counts)
        with code.loop(code.begin, code.end) as item:
            for axis in reversed(axes[1:]):
                count = self.integer(self.item_counts[axis])
                self.position[axis], item = item % count, item // count
            self.position.update(dict.fromkeys(axes[:1], item))
            if self.axis is None or self.axis in self.kernel.serial:
                self.phases()
            else:
                self.start = self.position[self.axis] * self.run
                stop = (self.start + self.run).at_most(self.integer(self.kernel.shape[self.axis]))
                along = partial(self.vector_loop, self.axis, self.start, stop)
                self.phases_by_rows(along) if self.is_long_sweep else along(self.phases)
        return str(code)

    def phases(self) -> None:
        """Every phase for one position of the independent axes, or for one vector of them."""
        loops = [phase.loop for phase in self.kernel.phases]
        if self.keeps_rows:
            loops, shared = _computed_once(self.kernel)
            self.kept = {i: self.keep(self.kernel.body[i].dtype, _LONGEST_KEPT_ROW) for i in shared}
        for (before, _), loop in zip(self.kernel.phases, loops, strict=True):
            self.instructions(before, {})
            totals = {i: Cell(self.identity(self.kernel.body[i])) for i in self.folds(loop)}
            if loop:
                self.serial_loops(self.serial, partial(self.instructions, loop, totals))
            for i, cell in totals.items():
                step, total = self.kernel.body[i], cell.value
                if self.axis in self.serial:
                    total = total.folded(FUNCTIONS[REDUCTIONS[step.function]]).repeated(self.lanes)
                self.values[i] = cast(total, step.dtype, self.target)

    def phases_by_rows(self, along: Callable[[Callable[[], None]], None]) -> None:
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
            totals = {
                i: self.keep(self.identity(body[i]).dtype, self.run) for i in self.folds(loop)
            }
            outliving = (
                i for i in [*ended, *before] if body[i].function not in ("literal", *WRITES)
            )
            self.kept |= {i: self.keep(body[i].dtype, self.run) for i in outliving}
            along(partial(begin, before, ended))
            if loop:
                self.serial_loops(
                    self.serial, partial(along, partial(self.instructions, loop, totals))
                )

    def folds(self, loop: Sequence[int]) -> list[int]:
        return [i for i in loop if self.kernel.body[i].function in REDUCTIONS]

    def keep(self, dtype: DType, length: int) -> _Kept:
        assert self.axis is not None
        array, axis = self.code.scratch(_stored_as(dtype), length), self.axis
        return _Kept(lambda: array + (self.position[axis] - self.start), dtype, self.lanes)

    def serial_loops(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        if not axes:
            body()
            return
        axis, stop = axes[0], self.integer(self.kernel.shape[axes[0]])
        if axis == 1 and self.kernel.limit is not None:
            stop = stop.at_most(self.integer(self.kernel.limit) - self.position[0] * stop)
        if axis == self.axis:
            self.vector_loop(axis, self.integer(0), stop, body)
            return
        with self.code.loop(0, stop) as self.position[axis]:
            self.serial_loops(axes[1:], body)

    def vector_loop(self, axis: int, start: Value, stop: Value, body: Callable[[], None]) -> None:
        """Whole vectors, then a masked one. A size known in advance may need only one kind."""
        size = self.kernel.shape[axis]
        is_cut = axis == 1 and self.kernel.limit is not None
        whole = not isinstance(size, int) or size >= self.lanes
        part = not isinstance(size, int) or size % self.lanes != 0 or is_cut
        for position, mask in self.code.vectors(start, stop, self.lanes, whole, part):
            self.position[axis], self.mask = position, mask
            body()
        self.mask = None

    def instructions(self, numbers: Sequence[int], totals: Mapping[int, Cell | _Kept]) -> None:
        here = set(numbers)
        for i in numbers:
            step = self.kernel.body[i]
            for j in (self.kept.keys() & step.arguments) - here:
                self.values[j] = self.kept[j].value
            inputs = [self.values[argument] for argument in step.arguments]
            if i in totals:
                self.fold(step, totals[i], *inputs)
            elif step.function in WRITES:
                self.write(step, inputs[0])
            else:
                self.values[i] = self.computed(step, inputs)
                if i in self.kept:
                    self.kept[i].value = self.values[i]

    def computed(self, step: Instruction, inputs: Sequence[Value]) -> Value:
        if step.function == "load":
            return self.read(step)
        if step.function == "index":
            return self.code.value(self.elements(step)[0], INT64, self.lanes)
        if step.function == "literal":
            return self.code.value(step.value, step.dtype, self.lanes)
        if step.function == "cast":
            return cast(inputs[0], step.dtype, self.target)
        return FUNCTIONS[step.function](*inputs)

    def identity(self, step: Instruction) -> Value:
        # Sums run in float64, so that a long one loses nothing to its order.
        dtype = FLOAT64 if (step.function, step.dtype) == ("reduce_sum", FLOAT32) else step.dtype
        return self.code.value(identity_of(step.function, dtype), dtype, self.lanes)

    def fold(self, step: Instruction, total: Cell | _Kept, value: Value) -> None:
        old = total.value
        new = FUNCTIONS[REDUCTIONS[step.function]](old, cast(value, old.dtype, self.target))
        total.value = self.mask.select(new, old) if self.mask else new

    def elements(self, step: Instruction) -> tuple[Value, bool]:
        """The element that each lane accesses, or just the first's if that says it all.

        The flag tells whether the lanes then take consecutive elements, or all the same one.
        """
        access = _access_of(step)
        element = self.integer(access.offset)
        for axis, stride in enumerate(access.strides):
            if stride != 0:
                element += self.position[axis] * self.integer(stride)
        if access.step is not None:
            index = self.values[step.arguments[-1]]
            is_uniform = self.axis not in self.kernel.varies[step.arguments[-1]]
            element += (index.lane(0) if is_uniform else index) * self.integer(access.step)
        stride = 0 if self.axis is None else access.strides[self.axis]
        if stride == 0 or (stride == 1 and not element.lanes and step.function != "index"):
            return element, stride == 1
        return self.code.vector(range(self.lanes), INT64) * self.integer(stride) + element, False

    def read(self, step: Instruction) -> Value:
        buffer = _access_of(step).buffer
        element, is_run = self.elements(step)
        if buffer.is_packed:
            return self.read_bits(self.pointers[buffer], element, is_run)
        value = self.load(self.pointers[buffer] + element, is_run)
        return value.differs(0) if step.dtype == BOOL else value

    def load(self, address: Pointer, is_run: bool) -> Value:
        if is_run or address.lanes:
            return address.load(self.lanes, self.mask)
        return address.load().repeated(self.lanes)

    def read_bits(self, bits: Pointer, element: Value, is_run: bool) -> Value:
        address, shift = bits + (element >> 3), element & 7
        if not is_run:
            return ((self.load(address, False) >> shift.resized(UINT8)) & 1).differs(0)
        word = address.to(UINT32).load() >> shift.resized(UINT32)
        if self.lanes == 16:  # AVX-512 takes its masks as bits.
            return word.resized(UINT16).bits_as(BOOL, 16)
        each = self.code.vector([1 << lane for lane in range(self.lanes)], UINT32)
        return (word & each).equals(each)

    def write(self, step: Instruction, value: Value) -> None:
        element, is_run = self.elements(step)
        address = self.pointers[_access_of(step).buffer] + element
        if step.function == "accumulate":
            value = self.load(address, is_run) + value
        value = value.resized(UINT8) if step.dtype == BOOL else value
        if is_run or address.lanes:
            address.store(value, self.mask)
        else:
            address.store(value.lane(0))

    def integer(self, dim: Dim) -> Value:
        return self.code.value(dim, INT64) if isinstance(dim, int) else self.sizes[dim]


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


def _computed_once(kernel: Kernel) -> tuple[list[list[int]], set[int]]:
    """Each phase's loop without what an earlier one computed, and those values that it needs."""
    body, loops, done, shared = kernel.body, [], set[int](), set[int]()
    for _, loop in kernel.phases:
        needed = {i for i in loop if body[i].function in (*REDUCTIONS, *WRITES)}
        for i in reversed(loop):
            if i in needed and i not in done:
                needed.update(j for j in body[i].arguments if j in loop)
        loops.append(sorted(needed - done))
        shared |= needed & done
        done.update(i for i in needed if body[i].function not in _READ_AGAIN)
    return loops, shared


def _stored_as(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


def _access_of(step: Instruction) -> Access:
    assert step.access is not None
    return step.access


def _vector_axis(kernel: Kernel) -> int | None:
    """The axis with the fullest vectors and the fewest gathers, among those that are safe."""
    used = [step for step in kernel.body if step.access and not step.access.buffer.is_virtual]
    sums = [_access_of(step) for step in used if step.function == "accumulate"]

    def cost(axis: int) -> float:
        size = kernel.shape[axis]
        strided = sum(_access_of(step).strides[axis] not in (0, 1) for step in used)
        filled = size / (size + -size % 16) if isinstance(size, int) and size else 0.9
        return (len(kernel.body) + 16 * strided) / filled

    # Two lanes must never add to one element, and chunks are told apart by a scalar.
    axes = [axis for axis in range(len(kernel.shape)) if all(a.strides[axis] != 0 for a in sums)]
    return min(reversed(axes[kernel.limit is not None :]), key=cost, default=None)

"""Renders a fused kernel as LLVM IR, with one of its axes across the lanes of a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from graphdrop.compiler.fusion import COSTLY
from graphdrop.compiler.steps import REDUCTIONS, WRITES, Access, Instruction, Kernel, identity_of
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.calling import Call, KernelFunction
from graphdrop.devices.cpu.emit import UINT8, UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.scalars import FUNCTIONS, cast
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Dim, Size, Sizes, ceil_divide, product
from graphdrop.ir.types import BOOL, FLOAT32, FLOAT64, INT64

# How much of an independent vector axis makes one item: with and without serial axes under it.
_SHORT_RUN, _LONG_RUN = 256, 2048


class FusedKernel:
    """A kernel's source, and the call that runs it at given sizes."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        renderer = _Renderer(kernel, target)
        self.source = renderer.render()
        self._arguments = renderer.arguments
        self._items = product(renderer.item_counts.values())
        self._shape, self._lanes = kernel.shape, renderer.lanes
        steps = [
            kernel.body[i].function for phase in kernel.phases for i in phase.before + phase.loop
        ]
        weights = {"literal": 0, "load": 2, **dict.fromkeys(WRITES, 3), **dict.fromkeys(COSTLY, 10)}
        self._work_per_vector = sum(weights.get(function, 1) for function in steps)

    def call(self, sizes: Sizes) -> Call:
        arguments = [a if isinstance(a, Buffer) else sizes[a] for a in self._arguments]
        items, positions = sizes[self._items], sizes[product(sizes.of(self._shape))]
        vectors_per_item = positions // max(items * self._lanes, 1) + 1
        return Call(self.source, arguments, items, vectors_per_item * self._work_per_vector)


class _Renderer:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.code = KernelFunction()
        self.axis = _vector_axis(kernel)
        self.lanes = 1 if self.axis is None else target.lanes(FLOAT32)
        self.run = _SHORT_RUN if kernel.serial else _LONG_RUN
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
        self.pointers = {
            b: self.code.next_buffer(UINT8 if b.dtype == BOOL else b.dtype) for b in buffers
        }
        self.sizes: dict[Dim, Value] = {size: self.code.next_integer() for size in sizes}
        # Where the code being written stands: its loops' counters, the lanes in range, and
        # the instructions' latest values.
        self.position: dict[int, Value] = {}
        self.mask: Value | None = None
        self.values: dict[int, Value] = {}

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
                start = self.position[self.axis] * self.run
                stop = (start + self.run).at_most(self.integer(self.kernel.shape[self.axis]))
                self.vector_loop(self.axis, start, stop, self.phases)
        return str(code)

    def phases(self) -> None:
        serial = sorted(self.kernel.serial, key=lambda axis: (axis == self.axis, axis))
        for before, loop in self.kernel.phases:
            self.instructions(before, {})
            folds = [i for i in loop if self.kernel.body[i].function in REDUCTIONS]
            totals = {i: Cell(self.identity(self.kernel.body[i])) for i in folds}
            if loop:
                self.serial_loops(serial, partial(self.instructions, loop, totals))
            for i, cell in totals.items():
                step, total = self.kernel.body[i], cell.value
                if self.axis in serial:
                    total = total.folded(FUNCTIONS[REDUCTIONS[step.function]]).repeated(self.lanes)
                self.values[i] = cast(total, step.dtype, self.target)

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

    def instructions(self, numbers: Sequence[int], totals: dict[int, Cell]) -> None:
        for i in numbers:
            step = self.kernel.body[i]
            inputs = [self.values[argument] for argument in step.arguments]
            if i in totals:
                self.fold(step, totals[i], *inputs)
            elif step.function in WRITES:
                self.write(step, inputs[0])
            elif step.function == "load":
                self.values[i] = self.read(step)
            elif step.function == "index":
                self.values[i] = self.code.value(self.elements(step)[0], INT64, self.lanes)
            elif step.function == "literal":
                self.values[i] = self.code.value(step.value, step.dtype, self.lanes)
            elif step.function == "cast":
                self.values[i] = cast(inputs[0], step.dtype, self.target)
            else:
                self.values[i] = FUNCTIONS[step.function](*inputs)

    def identity(self, step: Instruction) -> Value:
        # Sums run in float64, so that a long one loses nothing to its order.
        dtype = FLOAT64 if (step.function, step.dtype) == ("reduce_sum", FLOAT32) else step.dtype
        return self.code.value(identity_of(step.function, dtype), dtype, self.lanes)

    def fold(self, step: Instruction, total: Cell, value: Value) -> None:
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
        word = address.to(UINT64).load() >> shift
        return word.bits_as(BOOL, 64).shuffled(range(self.lanes))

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

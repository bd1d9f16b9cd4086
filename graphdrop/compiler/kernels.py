"""Writes a group of nodes out as a kernel, with as few axes as its strides allow."""

from __future__ import annotations

from collections.abc import Hashable

from graphdrop.compiler.fusion import Group
from graphdrop.compiler.nodes import Domain, Node, trimmed
from graphdrop.compiler.steps import Access, Instruction, Kernel, Opcode
from graphdrop.compiler.views import Buffer, View, aligned, memory_order
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Dim, Shape, ceil_divide
from graphdrop.ir.types import DType
from graphdrop.ops import add, cast, cumsum


def build_kernel(group: Group) -> Kernel:
    domain, nodes = _domain_in_use(group), group.nodes[::-1]
    body = _Body(domain)
    for node in nodes:
        body.compute(node)
    for node in nodes:
        if node in group.stored:
            body.store(node)
    shape, serial = domain.shape, {axis + len(domain.shape) for axis in domain.serial}
    limit = None
    if domain.chunk:
        limit, serial = shape[0], {axis + 1 for axis in serial}
        shape = (ceil_divide(limit, domain.chunk), domain.chunk, *shape[1:])
    origins = tuple(dict.fromkeys(node.origin for node in nodes))
    return collapsed(Kernel(shape, frozenset(serial), tuple(body.instructions), origins, limit))


def _domain_in_use(group: Group) -> Domain:
    """The group's domain, without serial axes if the reduction they were for ran elsewhere."""
    domain = group.domain
    if any(node.needs_serial_axes for node in group.nodes):
        return domain
    shapes = {trimmed(node.target.shape) for node in group.stored}
    if shapes == {domain.reduced_shape}:
        return Domain(domain.reduced_shape)
    return Domain(domain.shape) if shapes == {domain.shape} else domain


class _Body:
    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.instructions: list[Instruction] = []
        self._positions: dict[Hashable, int] = {}
        self._computed: dict[Buffer, int] = {}
        self._arguments: dict[Node, tuple[int, ...]] = {}

    def compute(self, node: Node) -> None:
        arguments, dtype = tuple(map(self._read, node.arguments)), node.buffer.dtype
        if node.table:
            access = self._access(node.table, node.step)
            arguments = (self._add(Instruction("load", dtype, arguments, access)),)
        elif node.function == "accumulate":
            arguments = (self._cast(arguments[0], dtype), *arguments[1:])
        elif node.function is cumsum:
            arguments = (self._cast(self._running_sum(*arguments), dtype),)
        elif isinstance(node.function, Primitive):
            arguments = (self._add(Instruction(node.function, dtype, arguments)),)
        self._arguments[node] = arguments
        if node.is_whole:
            self._computed[node.buffer] = arguments[0]

    def store(self, node: Node) -> None:
        if node.domain.chunk:  # Its first axis numbers the chunks, and is not cut again.
            first, *rest = aligned(node.target.strides, len(self.domain.shape))
            access = Access(node.buffer, 0, (first, 0, *rest))
        else:
            access = self._access(node.target, None if node.table else node.step)
        function: Opcode = "accumulate" if node.function == "accumulate" else "store"
        self._add(
            Instruction(function, node.buffer.dtype, self._arguments[node], access, node.combiner)
        )

    def _running_sum(self, term: int, start: int) -> int:
        dtype = self.instructions[start].dtype
        total = self._cast(term, dtype)
        if self.domain.serial:
            total = self._add(Instruction(cumsum, dtype, (total,)))
        return self._add(Instruction(add, dtype, (total, start)))

    def _cast(self, value: int, dtype: DType) -> int:
        is_same = self.instructions[value].dtype == dtype
        return value if is_same else self._add(Instruction(cast, dtype, (value,)))

    def _read(self, view: View) -> int:
        buffer = view.buffer
        if buffer in self._computed:
            return self._computed[buffer]
        if buffer.kind == "literal":
            return self._add(Instruction("literal", buffer.dtype, value=buffer.source))
        function: Opcode = "index" if buffer.kind == "index" else "load"
        return self._add(Instruction(function, buffer.dtype, (), self._access(view)))

    def _access(self, view: View, step: Dim | None = None) -> Access:
        strides = aligned(view.strides, len(self.domain.shape))
        if self.domain.chunk:
            strides = (strides[0] * self.domain.chunk, *strides)
        return Access(view.buffer, view.offset, strides, step)

    def _add(self, instruction: Instruction) -> int:
        key = (instruction[:-1], repr(instruction.value))
        if key not in self._positions:
            self._positions[key] = len(self.instructions)
            self.instructions.append(instruction)
        return self._positions[key]


def collapsed(kernel: Kernel) -> Kernel:
    """Put the axes in memory's order, merge those that step as one, and drop those of size 1."""
    accesses = [instruction.access for instruction in kernel.body if instruction.access]
    limit, pinned = kernel.limit, 0 if kernel.limit is None else 2
    axes: list[int] = []  # For each new axis, the innermost of the old ones in it.
    shape: list[Dim] = []
    stored = (a.strides[pinned:] for a in reversed(accesses) if not a.buffer.is_virtual)
    for axis in [*range(pinned), *(pinned + axis for axis in memory_order(*stored))]:
        size = kernel.shape[axis]
        if axis < pinned:
            merges = False
        elif size == 1:
            continue
        else:
            merges = bool(axes) and (axes[-1] in kernel.serial) == (axis in kernel.serial)
            merges = merges and all(a.strides[axes[-1]] == a.strides[axis] * size for a in accesses)
        if not merges:
            axes.append(axis)
            shape.append(size)
            continue
        if limit is not None and len(axes) == pinned:
            limit *= size
        axes[-1], shape[-1] = axis, shape[-1] * size

    def narrowed(access: Access | None) -> Access | None:
        return access and access._replace(strides=_select(access.strides, axes))

    body = tuple(step._replace(access=narrowed(step.access)) for step in kernel.body)
    serial = frozenset(new for new, old in enumerate(axes) if old in kernel.serial)
    return Kernel(tuple(shape), serial, body, kernel.origins, limit)


def _select(strides: Shape, axes: list[int]) -> Shape:
    return tuple(strides[axis] for axis in axes)

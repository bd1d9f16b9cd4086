"""Makes the elementwise kernel that first reads a product its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphdrop.compiler.steps import WRITES, Access, Instruction, Kernel, MatMul, Step
from graphdrop.compiler.views import Buffer, View, memory_order
from graphdrop.ir.sizes import Dim, product, typical

# Shorter rows would leave the lanes of a vector empty.
_FEWEST_COLUMNS = 16


def with_epilogues(steps: Sequence[Step]) -> list[Step]:
    """`steps`, where a product waits for its first reader if it can take that kernel in."""
    last_read = {buffer: i for i, step in enumerate(steps) for buffer in step.reads}
    merged: dict[int, Step] = {}
    unread: dict[Buffer, tuple[int, MatMul]] = {}
    written: dict[Buffer, int] = {}
    for i, step in enumerate(steps):
        products = [unread.pop(buffer) for buffer in step.reads if buffer in unread]
        written.update(dict.fromkeys(step.writes, i))
        merged[i] = step
        if isinstance(step, MatMul) and not step.epilogue:
            unread[step.out.buffer] = i, step
        elif isinstance(step, Kernel) and products:
            place, first = max(products, key=lambda each: each[0])
            out = first.out.buffer
            is_kept = out.kind != "temporary" or last_read[out] > i
            can_wait = all(written.get(buffer, -1) < place for buffer in first.reads)
            if can_wait and (epilogue := epilogue_of(first, step, is_kept)):
                del merged[place]
                merged[i] = replace(first, epilogue=epilogue, origins=first.origins + step.origins)
    return list(merged.values())


def epilogue_of(step: MatMul, kernel: Kernel, is_kept: bool) -> Kernel | None:
    """`kernel` over the product's axes, if it reads each element once. It stores a kept one."""
    out, columns = step.out.buffer, step.out.shape[-1]
    places = {s.access for s in kernel.body if s.access and s.access.buffer is out}
    is_plain = not kernel.serial and all(s.function != "accumulate" for s in kernel.body)
    if len(places) != 1 or not is_plain or typical(columns) < _FEWEST_COLUMNS:
        return None
    _, offset, strides, index_step = places.pop()
    order = memory_order(strides)
    read = View(out, kernel.shape, strides, offset).transposed(order)
    if index_step is not None or not read.is_whole:
        return None
    # Where the kernel runs through all rows as one, they are cut apart again.
    lines = read.shape[-1] // columns
    if lines * columns != read.shape[-1]:
        return None
    is_cut = lines != 1 or len(order) == 1
    shape = (*read.shape[:-1], *[lines] * is_cut, columns)

    def moved(instruction: Instruction) -> Instruction:
        if not (access := instruction.access):
            return instruction
        *outer, inner = (access.strides[axis] for axis in order)
        new: tuple[Dim, ...] = (*outer, *[inner * columns] * is_cut, inner)
        function = "product" if access.buffer is out else instruction.function
        return instruction._replace(function=function, access=access._replace(strides=new))

    body = [moved(instruction) for instruction in kernel.body]
    if any(s.access and s.function in WRITES and s.access.strides[-1] != 1 for s in body):
        return None
    loads = (s.access.strides for s in body if s.access and s.function == "load")
    if any(strides[-1] not in (0, 1) for strides in loads):
        return None
    if is_kept:
        first = next(i for i, each in enumerate(body) if each.function == "product")
        body.append(Instruction("store", out.dtype, (first,), body[first].access))
    return Kernel(shape, frozenset(), tuple(body), kernel.origins)


def plain_epilogue(step: MatMul) -> Kernel:
    """The one that only stores the product."""
    out, shape = step.out.buffer, (product(step.out.shape[:-1]), step.out.shape[-1])
    access = Access(out, 0, (shape[1], 1))
    body = (
        Instruction("product", out.dtype, (), access),
        Instruction("store", out.dtype, (0,), access),
    )
    return Kernel(shape, frozenset(), body, step.origins)

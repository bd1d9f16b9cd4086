"""The one kernel that draws masks. It writes packed bits, which fused kernels then read."""

from __future__ import annotations

import functools
from collections.abc import Callable

from graphdrop import philox
from graphdrop.compiler.steps import Mask
from graphdrop.compiler.views import BIT_GROUP, Buffer
from graphdrop.devices.cpu.calling import Call, KernelFunction
from graphdrop.devices.cpu.emit import UINT8, UINT16, UINT32, UINT64, Cell, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT64


def mask_call(step: Mask, target: Target, sizes: Sizes) -> Call:
    items = sizes[step.out.size] // (_blocks_in_flight(target) * philox.DRAWS_PER_BLOCK)
    arguments: list[Buffer | int] = [*step.reads, step.out, step.stream, sizes[step.first_block]]
    arguments.append(items // max(sizes[step.runs], 1))
    return Call(mask_source(target, has_rate=step.rate is not None), arguments, items, 200)


def _blocks_in_flight(target: Target) -> int:
    """Enough independent blocks to hide the multiplier's latency, and no more than fit."""
    return min(target.lanes(UINT64) * target.registers // 8, BIT_GROUP // philox.DRAWS_PER_BLOCK)


@functools.cache
def mask_source(target: Target, has_rate: bool = True) -> str:
    code, count = KernelFunction(), _blocks_in_flight(target)
    rate = code.next_buffer(FLOAT64).load() if has_rate else None
    key, positions = code.next_buffer(UINT64).load(), code.next_buffer(UINT64)
    out = code.next_buffer(UINT8 if has_rate else UINT32)
    stream, first_block, items_per_run = code.next_integers(3)
    threshold = rate and philox.split_threshold((rate * 2.0**32 + 0.5).converted("fptosi", UINT64))

    def pieces(blocks: Value) -> Value:
        halves: tuple[Value, Value] = philox.philox(blocks, position.repeated(count), key)
        in_order = [half * count + block for block in range(count) for half in (0, 1)]
        words = halves[0].shuffled(in_order, halves[1])
        return words.bits_as(UINT16, count * philox.DRAWS_PER_BLOCK)

    with code.loop(code.begin, code.end) as item:
        position = (positions + item // items_per_run).load() + stream
        blocks = code.vector(range(count), UINT64) + (first_block + item % items_per_run * count)
        upper = pieces(blocks)

        def lower() -> Value:
            return pieces(blocks | philox.TIE).resized(UINT32)

        if threshold:
            (out + item * count).store(_keep_bits(upper, lower, *threshold))
        else:
            (out + item * upper.lanes).store(((upper ^ 0x8000).resized(UINT32) << 16) | lower())
    return str(code)


def _keep_bits(upper: Value, lower: Callable[[], Value], high: Value, low: Value) -> Value:
    code, count = upper.code, upper.lanes // 8
    keep = Cell((upper > high.resized(UINT16)).bits_as(UINT8, count))
    tied = upper.equals(high.resized(UINT16))
    any_tied = code.call(f"llvm.vector.reduce.or.v{tied.lanes}i1", [tied], tied.dtype)
    with code.when(any_tied, likely=False):
        keep.value |= (tied & (lower() >= low.resized(UINT32))).bits_as(UINT8, count)
    return keep.value

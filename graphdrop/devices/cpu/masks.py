"""The one kernel that draws masks. It writes packed bits, which fused kernels then read."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from graphdrop.base import philox
from graphdrop.compiler.steps import Mask
from graphdrop.compiler.views import BIT_GROUP
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import UINT16, UINT32, UINT64, Pointer, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT64

_BLOCKS_PER_ITEM = BIT_GROUP // philox.DRAWS_PER_BLOCK


def mask_call(step: Mask, target: Target, sizes: Sizes) -> Call:
    items = sizes[step.out.size] // BIT_GROUP
    arguments: list[Argument] = [*step.reads, step.out, step.stream, sizes[step.first_block]]
    arguments.append(items // sizes[step.runs] if items else 1)  # The kernel divides by it.
    work = 12_800 // target.vector_bytes
    return Call(mask_source(target, has_rate=step.rate is not None), arguments, items, work)


@functools.cache
def mask_source(target: Target, has_rate: bool) -> str:
    code, lanes = KernelFunction(), target.lanes(UINT64)
    # Enough independent blocks to hide the multiplier's latency, and no more than fit.
    count = 4 * lanes
    # The block that each lane holds, so that no result has to leave its 16 bytes of a vector.
    held = [i - i % lanes + i % lanes // 2 + i % 2 * lanes // 2 for i in range(count)]
    rate = code.next_buffer(FLOAT64).load() if has_rate else None
    key, positions = code.next_buffer(UINT64).load(), code.next_buffer(UINT64)
    out = code.next_buffer(UINT64 if has_rate else UINT32)
    stream, first_block, items_per_run = code.next_integers(3)
    threshold = rate and philox.split_threshold(philox.threshold(rate).converted("fptosi", UINT64))

    def pieces(blocks: Value) -> Value:
        halves: tuple[Value, Value] = philox.philox(blocks, position.repeated(count), key)
        in_order = [half * count + held.index(block) for block in range(count) for half in (0, 1)]
        words = halves[0].shuffled(in_order, halves[1])
        return words.bits_as(UINT16, count * philox.DRAWS_PER_BLOCK)

    def lower() -> Value:
        return pieces(blocks | philox.TIE).resized(UINT32)

    with code.loop(code.begin // items_per_run, (code.end - 1) // items_per_run + 1) as run:
        position, first = (positions + run).load() + stream, run * items_per_run
        items = code.begin.at_least(first), code.end.at_most(first + items_per_run)
        shift = first_block - first * _BLOCKS_PER_ITEM
        with code.loop(items[0] * _BLOCKS_PER_ITEM, items[1] * _BLOCKS_PER_ITEM, count) as block:
            blocks = code.vector(held, UINT64) + (block + shift)
            upper = pieces(blocks)
            if threshold:
                _store_bits(out + (block >> 3), upper, lower, *threshold)
            else:
                draws = ((upper ^ 0x8000).resized(UINT32) << 16) | lower()
                (out + block * philox.DRAWS_PER_BLOCK).store(draws)
    return str(code)


def _store_bits(
    out: Pointer, upper: Value, lower: Callable[[], Value], high: Value, low: Value
) -> None:
    kept = (upper > high.resized(UINT16)).words()
    tied = upper.equals(high.resized(UINT16)).words()
    for i, word in enumerate(kept):
        (out + i).store(word)
    with out.code.when(functools.reduce(operator.or_, tied).differs(0), likely=False):
        for i, reaches in enumerate((lower() >= low.resized(UINT32)).words()):
            (out + i).store(kept[i] | (tied[i] & reaches))

"""The one kernel that draws masks. It writes packed bits, which fused kernels then read."""

from __future__ import annotations

import functools
import operator
from typing import Annotated

from graphdrop.base import philox
from graphdrop.compiler.steps import Mask
from graphdrop.compiler.views import BIT_GROUP
from graphdrop.devices.cpu.calling import Call, KernelFunction, Record
from graphdrop.devices.cpu.emit import UINT16, UINT32, UINT64, Pointer, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT64

_BLOCKS_PER_ITEM = BIT_GROUP // philox.DRAWS_PER_BLOCK


class _Arguments(Record):
    rate: Annotated[Pointer, FLOAT64]
    key: Annotated[Pointer, UINT64]
    positions: Annotated[Pointer, UINT64]
    out: Pointer
    stream: Value
    first_block: Value
    items_per_run: Value


def mask_call(step: Mask, target: Target, sizes: Sizes) -> Call:
    items = sizes[step.out.size] // BIT_GROUP
    arguments = _Arguments.pack(
        rate=step.rate or step.key,  # Without a rate any buffer will do, since it is not read.
        key=step.key,
        positions=step.position,
        out=step.out,
        stream=step.stream,
        first_block=sizes[step.first_block],
        items_per_run=items // sizes[step.runs] if items else 1,  # The kernel divides by it.
    )
    work = 12_800 // target.vector_bytes
    return Call(mask_source(target, has_rate=step.rate is not None), arguments, items, work)


@functools.cache
def mask_source(target: Target, has_rate: bool) -> str:
    code = KernelFunction()
    args = _Arguments(code, UINT64 if has_rate else UINT32)
    rate, out, items_per_run = args.rate.load() if has_rate else None, args.out, args.items_per_run
    with code.loop(code.begin // items_per_run, (code.end - 1) // items_per_run + 1) as run:
        position, first = (args.positions + run).load() + args.stream, run * items_per_run
        draws = Drawer(target, (args.key + run).load(), rate)
        count = len(draws.held)
        items = code.begin.at_least(first), code.end.at_most(first + items_per_run)
        shift = args.first_block - first * _BLOCKS_PER_ITEM
        with code.loop(items[0] * _BLOCKS_PER_ITEM, items[1] * _BLOCKS_PER_ITEM, count) as block:
            blocks = code.vector(draws.held, UINT64) + (block + shift)
            if has_rate:
                draws.store_bits(out + (block >> 3), blocks, position)
            else:
                (out + block * philox.DRAWS_PER_BLOCK).store(draws.whole(blocks, position))
    return str(code)


class Drawer:
    """Writes the code that draws a vector of Philox blocks, given in the order of `held`."""

    def __init__(self, target: Target, key: Value, rate: Value | None) -> None:
        lanes = target.lanes(UINT64)
        # Enough independent blocks to hide the multiplier's latency, and no more than fit.
        self.held, self._key = _blocks_held(4 * lanes, lanes), key
        if rate:
            least = philox.threshold(rate).converted("fptosi", UINT64)
            self._threshold = philox.split_threshold(least)

    def whole(self, blocks: Value, position: Value) -> Value:
        upper = self._pieces(blocks, position) ^ 0x8000
        return (upper.resized(UINT32) << 16) | self._lower(blocks, position)

    def store_bits(self, out: Pointer, blocks: Value, position: Value) -> None:
        """A byte for each block, with the bits set of the elements that are kept."""
        upper, (high, low) = self._pieces(blocks, position), self._threshold
        kept = (upper > high.resized(UINT16)).words()
        tied = upper.equals(high.resized(UINT16)).words()
        for i, word in enumerate(kept):
            (out + i).store(word)
        with out.code.when(functools.reduce(operator.or_, tied).differs(0), likely=False):
            reaching = self._lower(blocks, position) >= low.resized(UINT32)
            for i, reaches in enumerate(reaching.words()):
                (out + i).store(kept[i] | (tied[i] & reaches))

    def _lower(self, blocks: Value, position: Value) -> Value:
        return self._pieces(blocks | philox.TIE, position).resized(UINT32)

    def _pieces(self, blocks: Value, position: Value) -> Value:
        held, count = self.held, len(self.held)
        halves: tuple[Value, Value] = philox.philox(blocks, position.repeated(count), self._key)
        in_order = [half * count + held.index(block) for block in range(count) for half in (0, 1)]
        words = halves[0].shuffled(in_order, halves[1])
        return words.bits_as(UINT16, count * philox.DRAWS_PER_BLOCK)


def _blocks_held(count: int, lanes: int) -> list[int]:
    """The block that each lane computes, so that no result has to leave its 16 bytes of a vector.

    Philox gives the blocks' low halves in one vector and their high halves in another, and they
    are stored in pairs. Four lanes hold the blocks 0, 2, 1, 3, and two unpacks then sort them:

        low   L0 L2 | L1 L3        first    L0 H0 | L1 H1
        high  H0 H2 | H1 H3        second   L2 H2 | L3 H3
    """
    in_vector = [lane // 2 + lane % 2 * lanes // 2 for lane in range(lanes)]
    return [first + block for first in range(0, count, lanes) for block in in_vector]

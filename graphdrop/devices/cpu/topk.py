"""Finds a row's k best entries in O(n log k), with a heap whose root is the worst."""

from __future__ import annotations

import functools

from graphdrop.compiler.steps import TopK
from graphdrop.devices.cpu.calling import Call, Integers, KernelFunction, Record
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT32, INT32, INT64, DType

_HIGHEST, _LOW_HALF = 2**31 - 1, 2**32 - 1


class _Arguments(Record):
    x: Pointer
    out: Integers
    length: Value
    k: Value


def topk_call(step: TopK, sizes: Sizes) -> Call:
    rows, length, k = sizes.of((step.rows, step.length, step.k))
    work = 1 + length + 8 * k * length.bit_length()
    arguments = _Arguments.pack(x=step.x, out=step.out, length=length, k=k)
    is_keyed = step.x.dtype in (FLOAT32, INT32) and length <= _LOW_HALF
    return Call(_source(step.x.dtype, step.largest, is_keyed), arguments, rows if k else 0, work)


@functools.cache
def _source(dtype: DType, largest: bool, is_keyed: bool) -> str:
    code = KernelFunction()
    given = _Arguments(code, dtype)
    length, k, zero = given.length, given.k, code.value(0, INT64)
    with code.loop(code.begin, code.end) as row:
        heap = (_KeyedHeap if is_keyed else _Heap)(
            given.x + row * length, given.out + row * k, largest
        )
        with code.loop(0, k) as turn:
            heap.sift_down(heap.entry(k - 1 - turn), k - 1 - turn, k)
        worst = Cell(heap.value(heap.position(heap.at(zero))))
        # A later entry loses a tie, so it has to be strictly better.
        with (
            code.loop(k, length) as position,
            code.when(heap.beats(heap.value(position), worst.value), likely=False),
        ):
            heap.sift_down(heap.entry(position), zero, k)
            worst.value = heap.value(heap.position(heap.at(zero)))
        with code.loop(1, k) as turn:  # Heapsort: the worst that is left goes to the back.
            size = k - turn
            displaced = heap.at(size)
            (heap.slots + size).store(heap.at(zero))
            heap.sift_down(displaced, zero, size)
        with code.loop(0, k) as slot:
            (heap.slots + slot).store(heap.position(heap.at(slot)))
    return str(code)


class _Heap:
    """Its entries are positions in the row."""

    def __init__(self, row: Pointer, slots: Pointer, largest: bool) -> None:
        self.row, self.slots, self.largest = row, slots, largest

    def entry(self, position: Value) -> Value:
        return position

    def position(self, entry: Value) -> Value:
        return entry

    def at(self, slot: Value) -> Value:
        return (self.slots + slot).load()

    def value(self, position: Value) -> Value:
        return (self.row + position).load()

    def beats(self, a: Value, b: Value) -> Value:
        high, low = (a, b) if self.largest else (b, a)
        return ~(high <= low) & low.equals(low)  # NaN is above every number.

    def is_worse(self, entry: Value, other: Value) -> Value:
        a, b = self.value(entry), self.value(other)
        return self.beats(b, a) | (~self.beats(a, b) & (entry > other))

    def sift_down(self, entry: Value, slot: Value, size: Value) -> None:
        """Put `entry` at `slot` or below it, and move the worse ones on its way up."""
        hole, end = Cell(slot), Cell(size)
        with slot.code.repeat(lambda: hole.value * 2 + 1 < end.value):
            left = hole.value * 2 + 1
            right = (left + 1).at_most(size - 1)
            child = left + self.is_worse(self.at(right), self.at(left)).resized(INT64)
            rises = self.is_worse(self.at(child), entry)
            (self.slots + hole.value).store(self.at(child))
            hole.value, end.value = rises.select(child, hole.value), rises.select(size, 0)
        (self.slots + hole.value).store(entry)


class _KeyedHeap(_Heap):
    """An entry holds a 32-bit value above its position, so one comparison of integers ranks two."""

    def entry(self, position: Value) -> Value:
        key = value = self.value(position)
        if value.dtype == FLOAT32:
            bits = (value + 0.0).bits_as(INT32)  # The addition makes the two zeros equal.
            key = value.equals(value).select(bits ^ ((bits >> 31) & _HIGHEST), _HIGHEST)
        key = key if self.largest else key ^ -1
        return (key.resized(INT64) << 32) | (_LOW_HALF - position)

    def position(self, entry: Value) -> Value:
        return _LOW_HALF - (entry & _LOW_HALF)

    def is_worse(self, entry: Value, other: Value) -> Value:
        return entry < other

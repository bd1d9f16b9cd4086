"""How every CPU kernel is called: `entry(arguments, addresses, begin, end)`.

A kernel's work is a number of independent items, of which a call does those from `begin` to
`end`. Its arguments are 64-bit integers; a buffer is passed as its place among the addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.emit import Function, Pointer, Value
from graphdrop.ir.types import INT64, DType

# Work is counted in operations on one vector. Less than this is not worth another thread.
WORK_PER_TASK = 12_000


class Call(NamedTuple):
    """A kernel with its sizes filled in."""

    source: str
    arguments: Sequence[Buffer | int]
    items: int
    work_per_item: int


class KernelFunction(Function):
    def __init__(self) -> None:
        super().__init__("ptr noalias %arguments, ptr noalias %addresses, i64 %begin, i64 %end")
        self.begin, self.end = Value(self, "%begin", INT64), Value(self, "%end", INT64)
        self._taken = 0

    def next_integer(self) -> Value:
        self._taken += 1
        return (Pointer(self, "%arguments", INT64) + (self._taken - 1)).load()

    def next_buffer(self, dtype: DType) -> Pointer:
        return self.pointer(
            (Pointer(self, "%addresses", INT64) + self.next_integer()).load(), dtype
        )

"""How every CPU kernel is called: `entry(arguments, addresses, begin, end)`.

A kernel's work is a number of independent items, of which a call does those from `begin` to
`end`. Its arguments are 64-bit integers; a buffer is passed as its place among the addresses,
and the source of a routine as the address of its code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.emit import Function, Pointer, Value
from graphdrop.ir.types import INT64, DType

# Work is counted in operations on one vector. Less than this is not worth another thread.
WORK_PER_TASK = 12_000

Argument: TypeAlias = Buffer | int | str


class Call(NamedTuple):
    """A kernel with its sizes filled in."""

    source: str
    arguments: Sequence[Argument]
    items: int
    work_per_item: int


class KernelFunction(Function):
    def __init__(self) -> None:
        super().__init__("ptr noalias %arguments, ptr noalias %addresses, i64 %begin, i64 %end")
        self.begin, self.end = Value(self, "%begin", INT64), Value(self, "%end", INT64)
        self._taken = 0

    def next_array(self, length: int) -> Pointer:
        self._taken += length
        return Pointer(self, "%arguments", INT64) + (self._taken - length)

    def next_integer(self) -> Value:
        return self.next_array(1).load()

    def next_integers(self, count: int) -> list[Value]:
        return [self.next_integer() for _ in range(count)]

    def next_buffer(self, dtype: DType) -> Pointer:
        return self.pointer(
            (Pointer(self, "%addresses", INT64) + self.next_integer()).load(), dtype
        )


class Routine(Function):
    """Code that kernels share, and reach through `Function.invoke`."""

    def __init__(self) -> None:
        super().__init__("", returns="i64")

    def next_integer(self) -> Value:
        return Value(self, self._parameter("i64"), INT64)

    def next_pointer(self, dtype: DType) -> Pointer:
        return Pointer(self, self._parameter("ptr"), dtype)

    def _parameter(self, type: str) -> str:
        name = f"%parameter{len(self._parameters)}"
        self._parameters.append(f"{type} {name}")
        return name

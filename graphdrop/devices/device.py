"""What the executor needs of a device, and how it finds one by name."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from graphdrop.compiler.lowering import Lowered
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import Array
from graphdrop.memory import Memory

# Does one run: computes the results from checked feeds, and updates the state.
Executable = Callable[[Sequence[Array], Sizes, Run], list[Array]]


class Device(Hashable, Protocol):
    """Equal devices compile to the same code, and so share their plans."""

    @property
    def memory(self) -> Memory: ...

    def compile(self, lowered: Lowered) -> Executable: ...


def find_device(name: str, threads: int | None) -> Device:
    if name == "cpu":
        from graphdrop.devices.cpu.device import Cpu

        return Cpu.of_this_machine(threads)
    raise ValueError(f"the device must be 'cpu', got {name!r}")

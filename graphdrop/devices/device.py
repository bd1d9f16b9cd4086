"""What the executor needs of a device, and how it finds one by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from graphdrop.base.memory import Memory
from graphdrop.ir.definition import OpDef
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import Array
from graphdrop.transforms.lowering import Lowered

# Does one run: computes the results from checked feeds, and updates the state.
Executable = Callable[[Sequence[Array], Sizes, Run], list[Array]]


class Device(Hashable, Protocol):
    """Equal devices compile to the same code, and so share their plans."""

    @property
    def memory(self) -> Memory: ...

    @property
    def takes_whole(self) -> Collection[OpDef]:
        """The formulas that it has kernels of its own for. Each reaches it as an `Opaque` step."""

    def compile(self, lowered: Lowered) -> Executable: ...


def find_device(name: str, threads: int | None) -> Device:
    if name == "cpu":
        from graphdrop.devices.cpu.device import Cpu

        return Cpu.of_this_machine(threads)
    if match := re.fullmatch(r"gpu(?::([0-9]+))?", name):
        from graphdrop.devices.cuda.device import Gpu

        return Gpu.numbered(int(match[1]) if match[1] else None)
    raise ValueError(f"the device must be 'cpu', 'gpu' or a numbered 'gpu:1', got {name!r}")

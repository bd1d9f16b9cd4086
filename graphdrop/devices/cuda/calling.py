"""How every CUDA kernel is written and called.

Its arguments are all 64 bits wide: addresses, then integers. Its blocks have BLOCK_THREADS
threads, and loop over the jobs, so that any number of blocks does them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from graphdrop.compiler.views import Buffer
from graphdrop.devices import cache
from graphdrop.devices.cuda.prelude import BLOCK_THREADS, PRELUDE

MAX_BLOCKS = 1 << 20


class Code(NamedTuple):
    """One kernel. Equal kernels have equal names."""

    name: str
    text: str


class Call(NamedTuple):
    """A kernel with its sizes filled in."""

    code: Code
    buffers: Sequence[Buffer]
    integers: Sequence[int]
    threads: int

    @property
    def blocks(self) -> int:
        return min(-(-self.threads // BLOCK_THREADS), MAX_BLOCKS)

    def renamed(self, others: Mapping[Buffer, Buffer]) -> Call:
        return self._replace(buffers=[others.get(buffer, buffer) for buffer in self.buffers])


class Writer:
    """Collects a kernel's statements."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1

    def line(self, statement: str) -> None:
        self._lines.append("  " * self._depth + statement)

    @contextmanager
    def block(self, opening: str, ending: str = "") -> Iterator[None]:
        self.line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + ending)

    def finish(self, kind: str, parameters: Iterable[str]) -> Code:
        rest = "\n".join([f"({', '.join(parameters)}) {{", *self._lines, "}\n"])
        name = f"{kind}_{cache.key_of(rest)[:20]}"
        return Code(name, f'extern "C" __global__ void __launch_bounds__(BLOCK) {name}{rest}')


def module_source(codes: Iterable[Code]) -> str:
    return "\n".join([PRELUDE, *(code.text for code in codes)])

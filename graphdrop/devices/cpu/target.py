"""The processor that code is generated for."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from dataclasses import dataclass

import llvmlite
import numpy as np

from graphdrop.devices import cache
from graphdrop.ir.types import DType

_IDENTIFYING = ("vendor_id", "cpu family", "model", "stepping", "flags")


@dataclass(frozen=True)
class Target:
    """A processor in LLVM's terms. `features` lists all that it has, as "+avx2,+fma"."""

    triple: str
    cpu: str
    features: str

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @functools.cached_property
    def vector_bytes(self) -> int:
        if self.has("avx512f", "avx512bw", "avx512dq", "avx512vl"):
            return 64
        return 32 if self.has("avx2") else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def vector_register(self) -> str:
        """Its constraint in inline assembly."""
        return "v" if self.is_x86 else "w"

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


@functools.cache
def host_target() -> Target:
    """LLVM's answer, which is cached since LLVM takes long to import."""
    description = _description()
    # NumPy asks the processor itself, which under an emulator is not the one that Linux describes.
    extensions = np.show_config("dicts")["SIMD Extensions"]
    key = cache.key_of("target", llvmlite.__version__, repr(extensions), *description)
    detected = cache.cached(key, _detected) if description else _detected()
    return Target(*detected.decode().split("\n"))


def _detected() -> bytes:
    from llvmlite import binding as llvm

    features = llvm.get_host_cpu_features().flatten()
    return f"{llvm.get_process_triple()}\n{llvm.get_host_cpu_name()}\n{features}".encode()


def _description() -> list[str]:
    """What Linux says of an x86-64 processor's model and features. Elsewhere it is empty."""
    if os.uname().machine == "x86_64":
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
            first_core = itertools.takewhile(str.strip, file)
            return [line for line in first_core if line.startswith(_IDENTIFYING)]
    return []

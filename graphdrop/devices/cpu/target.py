"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from llvmlite import binding as llvm

from graphdrop.ir.types import DType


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
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

"""Every shape of CPU code, as far as this machine can run it."""

from dataclasses import dataclass

import pytest
from support import OLDER_TARGETS

from graphdrop.devices.cpu.target import Target, host_target

AVX512 = Target(
    "x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+f16c"
)


@dataclass(frozen=True)
class Imitation(Target):
    """This processor, given another's vector width and tiles. LLVM splits what does not fit."""

    vector_bytes: int = 64
    registers: int = 32


_HOST = host_target()
TARGETS = {target.cpu: target for target in (_HOST, *OLDER_TARGETS)} | {
    f"like-{name}": Imitation(_HOST.triple, _HOST.cpu, _HOST.features, width)
    for name, width in (("avx512", 64), ("neon", 16))
    if (width, 32) != (_HOST.vector_bytes, _HOST.registers)
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
# For what takes long to compile: the quick suite has it only for this processor.
each_target_if_slow = pytest.mark.parametrize(
    "target",
    [
        pytest.param(target, id=name, marks=() if target is _HOST else pytest.mark.slow)
        for name, target in TARGETS.items()
    ],
)

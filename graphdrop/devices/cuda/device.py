"""A GPU as a device: a plan's steps become kernel launches and calls of cuBLAS."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from graphdrop import ops
from graphdrop.base.interruptions import NativeCall, in_one_go
from graphdrop.base.memory import HOST
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.allocation import Lifetime, allocate
from graphdrop.compiler.plan import make_plan
from graphdrop.compiler.steps import (
    Guard,
    Kernel,
    Loop,
    Mask,
    MatMul,
    Opaque,
    Step,
    TopK,
    nested_steps,
)
from graphdrop.compiler.views import Buffer
from graphdrop.devices import cache, placement
from graphdrop.devices.compiled import Addresses, CompiledPlan, Launch
from graphdrop.devices.cuda.attention import Attention
from graphdrop.devices.cuda.calling import Call, Code, module_source
from graphdrop.devices.cuda.discovery import cupy_and_gpu_count
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.devices.cuda.masks import mask_call
from graphdrop.devices.cuda.matmul import AXES_PER_SPAN, Gemm, Product
from graphdrop.devices.cuda.memory import GpuMemory
from graphdrop.devices.cuda.prelude import BLOCK_THREADS, OPTIONS
from graphdrop.devices.cuda.scans import Scan
from graphdrop.devices.cuda.scatter import Scatter
from graphdrop.devices.cuda.topk import topk_calls
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64
from graphdrop.transforms.lowering import Lowered

# Given the address of each buffer, what starts one step. A guard that fails returns True.
_Action: TypeAlias = Callable[[Sequence[int]], NativeCall]

_ABILITIES = Abilities(
    AXES_PER_SPAN, takes_whole=(ops.put, ops.attention, ops.attention_gradient), reads_float16=True
)
# GEMM reads its two factors from the host: 1 for the product, and 0 or 1 for the old result.
_FACTORS = {dtype: np.array([0, 1], dtype) for dtype in (FLOAT32, FLOAT64)}


class Gpu:
    takes_whole = _ABILITIES.takes_whole

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.cuda = cupy.cuda
        self.memory = GpuMemory(cupy, index)
        self.functions: dict[Code, Any] = {}

    @staticmethod
    def numbered(index: int | None) -> Gpu:
        """The GPU that CUDA numbers `index`, or else the first; in a job, this rank's."""
        cupy, count = cupy_and_gpu_count()
        index = placement.current.local_rank % count if index is None else index
        if index >= count:
            raise ValueError(f"there is no 'gpu:{index}': CUDA sees {count}, numbered from 0")
        return _one_gpu_per_index(cupy, index)

    def compile(self, lowered: Lowered) -> GpuPlan:
        return GpuPlan(lowered, self)

    def load(self, codes: Iterable[Code]) -> None:
        """Add to `functions` those that it lacks, with one call of the compiler."""
        if not (missing := sorted({code for code in codes if code not in self.functions})):
            return
        cuda, source = self.cuda, module_source(missing)
        with self.memory.active():
            target = (self.memory.device.compute_capability, str(cuda.nvrtc.getVersion()))
            # RawModule would add -ftz=true after any options that it is given.
            build = functools.partial(cuda.compiler.compile_using_nvrtc, source, OPTIONS)
            module = cuda.Module()
            module.load(cache.cached(cache.key_of(source, *OPTIONS, *target), lambda: build()[0]))
            self.functions.update({code: module.get_function(code.name) for code in missing})


_one_gpu_per_index = functools.cache(Gpu)


class GpuPlan(CompiledPlan):
    def __init__(self, lowered: Lowered, device: Gpu) -> None:
        super().__init__(lowered, device.memory, _ABILITIES)
        self._device, self._translated = device, functools.cache(_translated)

    def calls(self, steps: Sequence[Step], sizes: Sizes) -> list[Call | Gemm | Guard]:
        """What `steps` come to at these sizes, in order, with one turn of each loop."""
        plain = (step for step in nested_steps(steps) if not isinstance(step, Loop))
        calls = (call for step in plain for call in self._translated(step)(sizes))
        return [call for call in calls if not isinstance(call, Call) or call.threads]

    def source(self, step: Step, sizes: Sizes) -> str:
        return "".join(c.code.text for c in self.calls([step], sizes) if isinstance(c, Call))

    def scratch(self, calls: Sequence[Call | Gemm | Guard], sizes: Sizes) -> dict[Buffer, range]:
        """The bytes, within one pooled block, of the buffers that `calls` add to the plan's."""
        lives: dict[Buffer, Lifetime] = {}
        for i, call in enumerate(calls):
            for buffer in () if isinstance(call, Guard) else call.buffers:
                if buffer not in self.places:
                    lives.setdefault(buffer, Lifetime([buffer], i, i)).last = i
        offsets = allocate(list(lives.values()), sizes).offsets
        return {b: range(start, start + sizes[b.nbytes]) for b, start in offsets.items()}

    def _wait(self) -> None:
        self._device.memory.synchronize()

    def _prepare(self, steps: Sequence[Step], sizes: Sizes, addresses: Addresses) -> Launch:
        by_step = {
            s: self.calls([s], sizes) for s in nested_steps(steps) if not isinstance(s, Loop)
        }
        device, calls = self._device, [call for own in by_step.values() for call in own]
        device.load(call.code for call in calls if isinstance(call, Call))
        scratch = self.scratch(calls, sizes)
        places = self.places | {b: len(self.places) + i for i, b in enumerate(scratch)}
        offsets = [span.start for span in scratch.values()]
        scratch_bytes = max((span.stop for span in scratch.values()), default=0)
        actions = {s: [_action(call, places, device) for call in own] for s, own in by_step.items()}
        memory = device.memory

        def started(steps: Sequence[Step], table: list[int]) -> Iterator[NativeCall]:
            for step in steps:
                if not isinstance(step, Loop):
                    yield from (action(table) for action in actions[step])
                    continue
                for turn in range(sizes[step.length]):
                    for row, base, first, stride, alternates in step.cursors:
                        moved = sizes[stride] * (turn % 2 if alternates else turn)
                        table[places[row]] = table[places[base]] + sizes[first] + moved
                    yield from started(step.steps, table)

        def launch(*then: NativeCall) -> bool:
            with memory.active():
                block = memory.xp.empty((scratch_bytes,), np.uint8)
                start = memory.address(block)
                table = [*addresses, *(start + offset for offset in offsets)]
                return in_one_go([*started(steps, table), *then])

        return launch


def _translated(step: Step) -> Callable[[Sizes], Sequence[Call | Gemm | Guard]]:
    if isinstance(step, Kernel):
        return (Scan if any(each.is_scan for each in step.body) else FusedKernel)(step).calls
    if isinstance(step, MatMul):
        return Product(step).calls
    if isinstance(step, Opaque) and step.definition is ops.put:
        return Scatter(step).calls
    if isinstance(step, Opaque):
        return Attention(step, lambda block: make_plan(block, _ABILITIES), _translated).calls
    if isinstance(step, TopK):
        return functools.partial(topk_calls, step)
    assert isinstance(step, Mask | Guard)
    return lambda sizes: [mask_call(step, sizes) if isinstance(step, Mask) else step]


def _action(call: Call | Gemm | Guard, places: dict[Buffer, int], device: Gpu) -> _Action:
    if isinstance(call, Gemm):
        return _gemm_action(call, places, device)
    if isinstance(call, Guard):
        return _guard_action(places[call.is_valid], device)
    return _kernel_action(call, places, device)


def _kernel_action(call: Call, places: dict[Buffer, int], device: Gpu) -> _Action:
    function, grid, integers = device.functions[call.code], (call.blocks,), list(call.integers)
    pointers = [places[buffer] for buffer in call.buffers]

    def start(table: Sequence[int]) -> NativeCall:
        # CuPy passes a Python int as 64 bits, which suits addresses and sizes alike.
        arguments = [table[place] for place in pointers] + integers
        return functools.partial(function, grid, (BLOCK_THREADS,), arguments)

    return start


def _gemm_action(gemm: Gemm, places: dict[Buffer, int], device: Gpu) -> _Action:
    cublas, runtime, dtype = device.cuda.cublas, device.cuda.runtime, gemm.out.buffer.dtype
    types = {FLOAT16: runtime.CUDA_R_16F, FLOAT32: runtime.CUDA_R_32F, FLOAT64: runtime.CUDA_R_64F}
    # On float16 operands, float32 sums use the tensor cores. On float32 ones they use no TF32.
    sums = cublas.CUBLAS_COMPUTE_32F if dtype == FLOAT32 else cublas.CUBLAS_COMPUTE_64F
    handle = device.memory.device.cublas_handle  # The calling thread's, as this binding is.
    zero = HOST.address(_FACTORS[dtype])
    one = zero + dtype.itemsize
    # cuBLAS is column-major, so it sees each matrix transposed, and computes out.T = b.T @ a.T.
    operands, size = (gemm.b, gemm.a, gemm.out), gemm.size
    flips = [cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in operands[:2]]
    head = (handle, *flips, size.columns, size.rows, size.depth, one)
    beta, tail = one if gemm.adds else zero, (size.batch, sums, cublas.CUBLAS_GEMM_DEFAULT)
    located = [
        (places[buffer], offset * buffer.dtype.itemsize, types[buffer.dtype], pitch, stride)
        for buffer, offset, _, pitch, stride in operands
    ]

    def multiply(table: Sequence[int]) -> NativeCall:
        b, a, out = ((table[place] + offset, *rest) for place, offset, *rest in located)
        return functools.partial(cublas.gemmStridedBatchedEx, *head, *b, *a, beta, *out, *tail)

    return multiply


def _guard_action(place: int, device: Gpu) -> _Action:
    runtime, stream, is_valid = device.cuda.runtime, device.memory.stream, np.zeros(1, bool)

    def fails(table: Sequence[int]) -> bool:  # It may be interrupted: no write comes before it.
        target = HOST.address(is_valid)
        runtime.memcpyAsync(target, table[place], 1, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        return not is_valid[0]

    return lambda table: functools.partial(fails, table)

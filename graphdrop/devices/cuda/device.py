"""A GPU as a device: a plan's steps become kernel launches and calls of cuBLAS."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from graphdrop.base.interruptions import NativeCall, in_one_go
from graphdrop.base.memory import CACHE_LINE, HOST
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.steps import Guard, Kernel, Mask, MatMul, Step, TopK
from graphdrop.compiler.views import Buffer
from graphdrop.devices import cache, placement
from graphdrop.devices.compiled import Addresses, CompiledPlan, Launch
from graphdrop.devices.cuda.calling import Call, Code, module_source
from graphdrop.devices.cuda.discovery import cupy_and_gpu_count
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.devices.cuda.masks import mask_call
from graphdrop.devices.cuda.matmul import Gemm, Product
from graphdrop.devices.cuda.memory import GpuMemory
from graphdrop.devices.cuda.prelude import BLOCK_THREADS, OPTIONS
from graphdrop.devices.cuda.topk import topk_calls
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT32, FLOAT64
from graphdrop.transforms.lowering import Lowered

# Given the address of each buffer, what starts one step. A guard that fails returns True.
_Action: TypeAlias = Callable[[Sequence[int]], NativeCall]

# GEMM reads its two factors from the host: the product times 1, plus the old result times 0.
_FACTORS = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}


class Gpu:
    takes_whole = ()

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
        super().__init__(lowered, device.memory, Abilities())
        self._device = device
        self._fused = {kernel: FusedKernel(kernel) for kernel in self.plan.kernels}
        self._products = {s: Product(s) for s in self.plan.steps if isinstance(s, MatMul)}

    def calls(self, steps: Sequence[Step], sizes: Sizes) -> list[Call | Gemm | Guard]:
        """What `steps` come to at these sizes, in order."""
        calls: list[Call | Gemm | Guard] = []
        for step in steps:
            if isinstance(step, Kernel):
                calls += self._fused[step].calls(sizes)
            elif isinstance(step, MatMul):
                calls += self._products[step].calls(sizes)
            elif isinstance(step, TopK):
                calls += topk_calls(step, sizes)
            else:
                assert isinstance(step, Mask | Guard)
                calls.append(mask_call(step, sizes) if isinstance(step, Mask) else step)
        return [call for call in calls if not isinstance(call, Call) or call.threads]

    def source(self, step: Step, sizes: Sizes) -> str:
        return "".join(c.code.text for c in self.calls([step], sizes) if isinstance(c, Call))

    def _wait(self) -> None:
        self._device.memory.synchronize()

    def _prepare(self, steps: Sequence[Step], sizes: Sizes, addresses: Addresses) -> Launch:
        device, calls = self._device, self.calls(steps, sizes)
        launches = [call for call in calls if isinstance(call, Call)]
        device.load(call.code for call in launches)
        # Partial totals and copies for cuBLAS are not in the plan. They share a pooled block.
        used = dict.fromkeys(buffer for call in launches for buffer in call.buffers)
        scratch = [buffer for buffer in used if buffer not in self.places]
        places = self.places | {b: len(self.places) + i for i, b in enumerate(scratch)}
        lengths = [sizes[b.nbytes] + -sizes[b.nbytes] % CACHE_LINE for b in scratch]
        *offsets, scratch_bytes = itertools.accumulate(lengths, initial=0)
        actions = [_action(call, places, device) for call in calls]
        memory = device.memory

        def launch(*then: NativeCall) -> bool:
            with memory.active():
                block = memory.xp.empty((scratch_bytes,), np.uint8)
                start = memory.address(block)
                table = [*addresses, *(start + offset for offset in offsets)]
                return in_one_go([*(action(table) for action in actions), *then])

        return launch


def _action(call: Call | Gemm | Guard, places: dict[Buffer, int], device: Gpu) -> _Action:
    if isinstance(call, Gemm):
        return _multiplying(call, places, device)
    if isinstance(call, Guard):
        return _checking(places[call.is_valid], device)
    return _launching(call, places, device)


def _launching(call: Call, places: dict[Buffer, int], device: Gpu) -> _Action:
    function, grid, integers = device.functions[call.code], (call.blocks,), list(call.integers)
    pointers = [places[buffer] for buffer in call.buffers]

    def start(table: Sequence[int]) -> NativeCall:
        # CuPy passes a Python int as 64 bits, which suits addresses and sizes alike.
        arguments = [table[place] for place in pointers] + integers
        return functools.partial(function, grid, (BLOCK_THREADS,), arguments)

    return start


def _multiplying(gemm: Gemm, places: dict[Buffer, int], device: Gpu) -> _Action:
    cublas, dtype = device.cuda.cublas, gemm.out.buffer.dtype
    function = cublas.sgemmStridedBatched if dtype == FLOAT32 else cublas.dgemmStridedBatched
    handle = device.memory.device.cublas_handle  # The calling thread's, as this binding is.
    one = HOST.address(_FACTORS[dtype])
    zero = one + dtype.itemsize
    # cuBLAS is column-major, so it sees each matrix transposed, and computes out.T = b.T @ a.T.
    operands = (gemm.b, gemm.a, gemm.out)
    flips = [cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in operands[:2]]
    head = (handle, *flips, gemm.columns, gemm.rows, gemm.depth, one)
    located = [(places[x.buffer], x.offset * dtype.itemsize, x.pitch, x.stride) for x in operands]

    def multiply(table: Sequence[int]) -> NativeCall:
        b, a, out = ((table[place] + offset, *steps) for place, offset, *steps in located)
        return functools.partial(function, *head, *b, *a, zero, *out, gemm.batch)

    return multiply


def _checking(place: int, device: Gpu) -> _Action:
    runtime, stream, is_valid = device.cuda.runtime, device.memory.stream, np.zeros(1, bool)

    def fails(table: Sequence[int]) -> bool:  # It may be interrupted: no write comes before it.
        target = HOST.address(is_valid)
        runtime.memcpyAsync(target, table[place], 1, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        return not is_valid[0]

    return lambda table: functools.partial(fails, table)

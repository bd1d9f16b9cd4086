"""Finds each step its code generator. A plan that comes from the cache needs none of them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

from graphdrop import ops
from graphdrop.compiler.epilogues import plain_epilogue
from graphdrop.compiler.steps import Kernel, Mask, MatMul, Opaque, Pack, Step, TopK
from graphdrop.devices.cpu.attention import backward_call, forward_call
from graphdrop.devices.cpu.calling import Argument, Call
from graphdrop.devices.cpu.epilogues import Epilogue
from graphdrop.devices.cpu.fused import FusedKernel
from graphdrop.devices.cpu.masks import mask_call
from graphdrop.devices.cpu.matmul import matmul_call
from graphdrop.devices.cpu.packed import pack_call
from graphdrop.devices.cpu.scatter import scatter_call
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.topk import topk_call
from graphdrop.devices.cpu.winograd import METHODS
from graphdrop.ir.sizes import Sizes

_WHOLE = {
    ops.attention: forward_call,
    ops.attention_gradient: backward_call,
    ops.put_into: scatter_call,
}


class Generators:
    """Turns a plan's steps into calls. Steps of one pattern share their code."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._fused: dict[Hashable, FusedKernel] = {}
        self._epilogues: dict[Hashable, Epilogue] = {}

    def call(self, step: Step, sizes: Sizes, threads: int) -> Call:
        if isinstance(step, MatMul):
            return self._product_call(step, sizes, threads)
        if isinstance(step, Pack):
            return pack_call(step, self._target, sizes)
        if isinstance(step, Mask):
            return mask_call(step, self._target, sizes)
        if isinstance(step, TopK):
            return topk_call(step, sizes)
        if isinstance(step, Opaque):
            return _WHOLE[step.definition](step, self._target, threads, sizes)
        assert isinstance(step, Kernel)
        if (pattern := step.pattern) not in self._fused:
            self._fused[pattern] = FusedKernel(step, self._target)
        return self._fused[pattern].call(step.buffers, sizes)

    def _product_call(self, step: MatMul, sizes: Sizes, threads: int) -> Call:
        device = self._target, threads
        for method in METHODS:
            if image := method.image_of(step, sizes):
                words = self._words(step.epilogue or plain_epilogue(step), sizes)
                return cast(Call, method.call(step, image, words, *device, sizes))
        words = self._words(step.epilogue, sizes) if step.epilogue else [0]
        return matmul_call(step, words, *device, sizes)

    def _words(self, kernel: Kernel, sizes: Sizes) -> list[Argument]:
        if (pattern := kernel.pattern) not in self._epilogues:
            self._epilogues[pattern] = Epilogue(kernel, self._target)
        return self._epilogues[pattern].words(kernel.buffers, sizes)

"""Runs one dropout layer on an array at once, and then its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.base.memory import is_cupy_array
from graphdrop.ir.op import needed_ops
from graphdrop.ir.program import Program, Run
from graphdrop.ir.scope import program_guard
from graphdrop.ir.types import Array, DType
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import data
from graphdrop.runtime.executor import Executor
from graphdrop.runtime.feeds import Feeder
from graphdrop.transforms.autodiff import gradients
from graphdrop.transforms.lowering import lower


class Layer(NamedTuple):
    """`function(x, rate, **dict(options))`."""

    function: Callable[..., Variable]
    options: tuple[tuple[str, Any], ...] = ()


class Call(NamedTuple):
    """A layer as run number `step` of a program with `seed` would apply it."""

    layer: Layer
    rate: float
    seed: int
    step: int

    def forward(self, x: Array) -> list[Array]:
        """The result, and then the mask if the layer has one."""
        return _plan(self.layer, device_of(x), x.dtype, x.ndim, False).run(self, x, ())

    def backward(self, grad: Array, masks: Sequence[Array]) -> Array:
        """The gradient, given what `forward` returned after its result. Noise is drawn again."""
        plan = _plan(self.layer, device_of(grad), grad.dtype, grad.ndim, True)
        return plan.run(self, grad, masks)[0]


def device_of(array: Any) -> str:
    return f"gpu:{array.device.id}" if is_cupy_array(array) else "cpu"


def beside(array: Array) -> AbstractContextManager[object]:
    """CuPy copies on the current GPU, wherever the array is. In here, that is the array's own."""
    return array.device if is_cupy_array(array) else nullcontext()


class _Plan:
    """One direction of a layer, for every size, rate and seed."""

    def __init__(self, layer: Layer, device: str, dtype: DType, rank: int, backward: bool) -> None:
        with program_guard(Program(seed=0)) as program:
            x = data("x", [None] * rank, dtype)
            y = layer.function(x, data("rate", [], "float64"), **dict(layer.options))
            # No layer's gradient depends on its input, which can so stand for the incoming one.
            lowered = lower(program, gradients(y, x, target_gradients=x) if backward else [y])
        executor = Executor(device)
        self._feeder = Feeder(program, lowered, executor.device.memory)
        masks = [op.outputs[0] for op in lowered.ops if op.definition is ops.keep_mask]
        if backward:
            rest = [op for op in lowered.ops if op.definition is not ops.keep_mask]
            work, feeds = needed_ops(rest, lowered.results), lowered.feeds + masks
            self._executable = executor.build(replace(lowered, ops=work, feeds=feeds))
        else:
            self._executable = executor.build(replace(lowered, results=lowered.results + masks))

    def run(self, call: Call, x: Array, masks: Sequence[Array]) -> list[Array]:
        feeds, sizes = self._feeder.convert((x, np.array(call.rate)))
        return self._executable([*feeds, *masks], sizes, Run(_seeded(call.seed), call.step))


_plan = functools.lru_cache(maxsize=64)(_Plan)
_seeded = functools.lru_cache(maxsize=1024)(Program)

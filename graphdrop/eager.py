"""Runs one dropout layer, or its gradient, on an array at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphdrop.autodiff import gradients
from graphdrop.executor import CompiledProgram, Executor
from graphdrop.ir.program import Program, Run
from graphdrop.ir.scope import program_guard
from graphdrop.ir.types import Array, DType
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import data


class Layer(NamedTuple):
    """`function(x, rate, **dict(options))`."""

    function: Callable[..., Variable]
    options: tuple[tuple[str, Any], ...] = ()


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def run_layer(layer: Layer, x: Array, rate: float, seed: int, step: int, backward: bool) -> Array:
    """What a program of this layer alone gives for `x`, or passes back if `x` is the gradient."""
    device = f"gpu:{x.device.id}" if is_on_gpu(x) else "cpu"
    compiled = _compiled(layer, device, x.dtype, x.ndim, backward)
    feeds, sizes = compiled.feeder.convert((x, np.array(rate)))
    return compiled.executable(feeds, sizes, Run(_seeded(seed), step))[0]


@functools.lru_cache(maxsize=64)
def _compiled(
    layer: Layer, device: str, dtype: DType, rank: int, backward: bool
) -> CompiledProgram:
    """One plan serves every size, rate and seed."""
    with program_guard(Program(seed=0)) as program:
        x = data("x", [None] * rank, dtype)
        y = layer.function(x, data("rate", [], "float64"), **dict(layer.options))
        # No layer's gradient depends on its input, which can therefore stand for the gradient.
        fetches = gradients(y, x, target_gradients=x) if backward else [y]
    return Executor(device).compile(program, fetches, return_numpy=False)


@functools.lru_cache(maxsize=1024)
def _seeded(seed: int) -> Program:
    return Program(seed)

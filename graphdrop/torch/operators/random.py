"""Dropout and random tensors. The idioms find the dropouts that are written by hand."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.ir.variable import Variable
from graphdrop.ops.random import UPSCALE
from graphdrop.torch.operators.table import Result, reads


def dropped(x: Variable, rate: float, kind: str = "dropout") -> Variable:
    if rate == 0:
        return x
    axis = (0, 1) if kind.startswith("feature") and x.ndim > 2 else None
    if "alpha" in kind:
        return ops.alpha_dropout(x, dropout_prob=rate, axis=axis)
    return ops.dropout(x, dropout_prob=rate, axis=axis, dropout_implementation=UPSCALE)


@reads("graphdrop::dropout")
def _dropout(result: Result, x: Variable, rate: float, kind: str) -> Variable:
    return dropped(x, rate, kind)


@reads("native_dropout")
def _native_dropout(result: Result, x: Variable, rate: float, is_live: bool | None) -> Any:
    return [x if is_live is False else dropped(x, rate)]


@reads("rand rand_like")
def _rand(result: Result, *_: Any) -> Variable:
    return _uniform(result, None, 0.0, 1.0)


@reads("uniform")
def _uniform(result: Result, _: Any, low: float, high: float) -> Variable:
    dtype = result.dtype.name if result.dtype.kind == "f" else "float32"
    return ops.uniform_random(shape=result.shape, dtype=dtype, min=low, max=high)


@reads("bernoulli")
def _bernoulli(result: Result, *args: Any) -> Variable:
    return ops.less_than(_rand(result), args[-1])


@reads("randn randn_like")
def _randn(result: Result, *_: Any) -> Variable:
    """Noise, so that it is 0 in test mode and live again for Monte Carlo."""
    return ops.gaussian_noise(result.filled(0), stddev=1.0)


@reads("normal normal_functional")
def _normal(result: Result, *args: Any) -> Variable:
    mean, deviation = args[:2] if result.node.target._opname == "normal" else args[1:]
    return ops.add(_randn(result) * deviation, mean)

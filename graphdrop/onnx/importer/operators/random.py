"""Dropout and random tensors. A `seed` picks the op's stream; it does not freeze its draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop import layers, ops
from graphdrop.ir.types import FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.files import dtype_of
from graphdrop.onnx.importer.operators.node import InvalidNodeError, Node, filled, reads
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.random import UPSCALE

# About half of the streams, so that more lie above those that seeds have picked. It is a prime,
# so that a seed's high bits count too.
_SEEDED_STREAMS = 2_097_143


def stream_of(seed: float | None) -> int | None:
    """The generators' seed is a float, which stands for its bits unless it is whole."""
    if seed is None:
        return None
    number = int(seed) if float(seed).is_integer() else int(np.float32(seed).view(np.uint32))
    return number % _SEEDED_STREAMS


@reads("Dropout")
def _dropout(
    node: Node,
    x: Variable,
    ratio: Variable | None = None,
    training_mode: Variable | None = None,
    *,
    seed: int | None = None,
) -> list[Variable]:
    ratio = filled((), FLOAT32, 0.5) if ratio is None else ratio
    is_training = False if training_mode is None else node.scalar(training_mode)
    if training_mode is not None and is_training is None:
        switch = reshaped(training_mode, ())
        ratio, is_training = ops.switched_rate(reshaped(ratio, ()), switch), True
    rate = node.scalar(ratio)
    if rate is not None and not 0 <= rate <= 1:
        raise InvalidNodeError(f"dropout_prob must be from 0 to 1, got {rate}")
    y = ops.dropout(
        *((x, ratio) if rate is None else (x,)),
        dropout_prob=rate,
        is_test=not is_training,
        dropout_implementation=UPSCALE,
        stream=stream_of(seed),
    )
    return [y, layers.dropout_mask(y)] if node.wants(1) else [y]


def _drawn_like(
    like: Variable | None, shape: list[int], dtype: int | None, seed: float | None
) -> dict[str, Any]:
    default = FLOAT32 if like is None else like.dtype
    return {
        "shape": shape if like is None else like.shape,
        "dtype": (default if dtype is None else dtype_of(dtype)).name,
        "stream": stream_of(seed),
    }


@reads("RandomUniform", "RandomUniformLike")
def _uniform(
    node: Node,
    like: Variable | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Variable:
    return ops.uniform_random(min=low, max=high, **_drawn_like(like, shape or [], dtype, seed))


@reads("RandomNormal", "RandomNormalLike")
def _normal(
    node: Node,
    like: Variable | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Variable:
    return ops.gaussian_random(mean=mean, std=scale, **_drawn_like(like, shape or [], dtype, seed))


@reads("Bernoulli")
def _bernoulli(
    node: Node, chance: Variable, *, dtype: int | None = None, seed: float | None = None
) -> Variable:
    """The standard's own definition of it gives 1 with the opposite chance to its text."""
    is_one = _uniform(node, chance, seed=seed) < chance
    return is_one.astype(chance.dtype if dtype is None else dtype_of(dtype))

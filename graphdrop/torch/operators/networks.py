"""Products, attention and normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.ir.sizes import Dim, product
from graphdrop.ir.types import BOOL
from graphdrop.ir.variable import Variable
from graphdrop.ops.normalization import corrected, moments
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.sources import filled_like
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import as_variable
from graphdrop.torch.operators.random import dropped
from graphdrop.torch.operators.table import Result, present, reads, stretched

Weight = Variable | None


@reads("linear")
def _linear(result: Result, x: Variable, weight: Variable, bias: Weight) -> Variable:
    return _affine(x if x.ndim > 1 else x[None], weight.T, bias)


def _affine(x: Variable, weight: Variable, bias: Weight) -> Variable:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[1:]):
        return ops.fc(x, weight, *present(bias), num_flatten_dims=x.ndim - 1)
    return x @ weight if bias is None else x @ weight + bias


@reads("addmm.default")
def _addmm(
    result: Result, bias: Variable, x: Variable, weight: Variable, beta: float, alpha: float
) -> Variable:
    if (alpha, beta) == (1, 1) and x.dtype.kind == "f":
        return _affine(x, weight, bias)
    y = ops.matmul(x, weight, alpha=alpha)
    return y + bias * beta if beta else y


@reads("matmul mm.default bmm.default")
def _matmul(result: Result, x: Variable, y: Variable) -> Variable:
    return x @ y


@reads("bilinear")
def _bilinear(result: Result, x: Variable, y: Variable, weight: Variable, bias: Weight) -> Variable:
    z = ops.einsum(x, weight, y, equation="...i,kij,...j->...k")
    return z if bias is None else z + bias


@reads("einsum")
def _einsum(result: Result, equation: str, operands: Sequence[Variable], path: Any) -> Variable:
    return ops.einsum(*operands, equation=equation)


@reads("scaled_dot_product_attention")
def _attention(
    result: Result,
    q: Variable,
    k: Variable,
    v: Variable,
    mask: Variable | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Variable:
    if enable_gqa:
        k, v = (_for_each_head(x, q.shape[-3]) for x in (k, v))
    if scale is None and not isinstance(q.shape[-1], int):
        q, scale = q * as_variable(q.shape[-1], q.dtype) ** -0.5, 1.0
    alpha = q.shape[-1] ** -0.5 if scale is None else scale  # type: ignore[operator]
    scores = ops.matmul(widened(q), widened(k), transpose_y=True, alpha=alpha)
    if mask is not None and mask.dtype != BOOL:
        scores, mask = scores + mask.astype(scores.dtype), None
    weights = ops.masked_softmax(scores, *present(mask), causal=is_causal).astype(v.dtype)
    return dropped(weights, rate) @ v


def _for_each_head(x: Variable, heads: Dim) -> Variable:
    *stack, groups, length, depth = x.shape
    if groups == heads:
        return x
    copies = stretched(x[..., None, :, :], (*stack, groups, heads // groups, length, depth))
    return reshaped(copies, (*stack, heads, length, depth))


def _scale_and_bias(scale: Weight, bias: Weight) -> list[Variable]:
    if scale is None and bias is not None:
        scale = filled_like(bias, 1)
    return present(scale, bias)


@reads("layer_norm")
def _layer_norm(
    result: Result, x: Variable, shape: Any, scale: Weight, bias: Weight, epsilon: float, _: bool
) -> Variable:
    first = x.ndim - len(shape)
    return ops.layer_norm(x, *_scale_and_bias(scale, bias), begin_norm_axis=first, epsilon=epsilon)


@reads("rms_norm")
def _rms_norm(result: Result, x: Variable, shape: Any, scale: Weight, epsilon: Any) -> Variable:
    epsilon = float(np.finfo(widened(x).dtype).eps) if epsilon is None else epsilon
    return ops.rms_norm(x, *present(scale), begin_norm_axis=-len(shape), epsilon=epsilon)


@reads("group_norm")
def _group_norm(
    result: Result, x: Variable, groups: int, scale: Weight, bias: Weight, epsilon: float, _: bool
) -> Variable:
    weights = _scale_and_bias(scale, bias)
    if groups == x.shape[1] and x.ndim > 2:
        return ops.instance_norm(x, *weights, epsilon=epsilon)
    return ops.group_norm(x, *weights, groups=groups, epsilon=epsilon)


def _per_channel(x: Variable, scale: Weight, bias: Weight) -> list[Variable]:
    return [
        ops.fill_constant(shape=x.shape[1:2], dtype=x.dtype.name, value=fill) if v is None else v
        for v, fill in ((scale, 1), (bias, 0))
    ]


@reads("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    result: Result, x: Variable, scale: Weight, bias: Weight, *rest: Any
) -> list[Variable]:
    *running, _, epsilon = rest
    weights = _per_channel(x, scale, bias)
    return [ops.batch_norm(x, *weights, *running, is_test=True, epsilon=epsilon)]


@reads("_native_batch_norm_legit.no_stats")
def _untracked_batch_norm(
    result: Result, x: Variable, scale: Weight, bias: Weight, *rest: Any
) -> list[Variable]:
    y = ops.standardize(x, dim=[0, *range(2, x.ndim)], epsilon=rest[-1])
    scale, bias = (reshaped(v, v.shape + (1,) * (x.ndim - 2)) for v in _per_channel(x, scale, bias))
    return [y * scale + bias]


@reads("_native_batch_norm_legit_functional")
def _batch_norm(
    result: Result, x: Variable, scale: Weight, bias: Weight, *rest: Any
) -> list[Variable | None]:
    """The last two results are the new running statistics."""
    *running, _, share, epsilon = rest
    weights = _per_channel(x, scale, bias)
    is_only_reader = all(len(each.users) == 1 for each in result.node.args[3:5])
    updated = [each for each in result.node.users if each.args[1] > 2]
    are_final = all(user.op == "output" for each in updated for user in each.users)
    if is_only_reader and are_final and all(each.kind == "state" for each in running):
        attrs = {"momentum": 1 - share, "epsilon": epsilon, "unbiased": True}
        return [ops.batch_norm(x, *weights, *running, **attrs), None, None, *running]
    # A layer that is called twice moves its statistics twice, while a run writes them once.
    stored = [_before_updates(each) for each in running]
    y = ops.batch_norm(x, *weights, *stored, momentum=1.0, epsilon=epsilon)
    axes = [0, *range(2, x.ndim)]
    mean, variance = moments(x, axes)
    current = mean, corrected(variance, product(x.shape[axis] for axis in axes))
    pairs = zip(running, current, strict=True)
    return [y, None, None, *(old + (reshaped(new, old.shape) - old) * share for old, new in pairs)]


def _before_updates(statistic: Variable) -> Variable:
    while (op := statistic.producer) and op.definition is ops.add:
        statistic = op.inputs[0]
    return statistic

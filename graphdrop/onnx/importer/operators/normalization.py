"""Operators that rescale by statistics."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.files import dtype_of
from graphdrop.onnx.importer.operators.node import Node, reads, supported
from graphdrop.ops.checks import axis_of
from graphdrop.ops.normalization import moments
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.views import reshaped


@reads("BatchNormalization")
def _batch_norm(
    node: Node,
    x: Variable,
    scale: Variable,
    bias: Variable,
    *running: Variable,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Variable]:
    if scale.ndim > 1:  # Before opset 9, `spatial=0` gives each position its own statistics.
        rows = reshaped(x, (x.shape[0], product(x.shape[1:])))
        vectors = (reshaped(each, rows.shape[1:]) for each in (scale, bias, *running))
        y, *updated = _batch_norm(
            node, rows, *vectors, epsilon=epsilon, momentum=momentum, training_mode=training_mode
        )
        return [reshaped(y, x.shape), *(reshaped(each, scale.shape) for each in updated)]
    can_update = all(statistic.kind == "state" for statistic in running)
    y = ops.batch_norm(
        x if x.ndim > 1 else x[:, None],
        scale,
        bias,
        *running,
        is_test=not training_mode,
        momentum=momentum if can_update else 1.0,
        epsilon=epsilon,
    )
    results = [reshaped(y, x.shape)]
    if training_mode and (node.wants(1) or node.wants(2)):
        current = moments(widened(x), [axis for axis in range(x.ndim) if axis != 1])
        for old, new in zip(running, current, strict=True):
            blend = old * momentum + reshaped(new, old.shape) * (1 - momentum)
            results.append(blend.astype(old.dtype))
    return results


@reads("LayerNormalization")
def _layer_norm(
    node: Node,
    x: Variable,
    scale: Variable,
    bias: Variable | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Variable]:
    _check_precision(x, stash_type)
    weights = (scale,) if bias is None else (scale, bias)
    y = ops.layer_norm(x, *weights, begin_norm_axis=axis, epsilon=epsilon)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    mean, variance = moments(widened(x), list(range(axis_of(axis, x.ndim), x.ndim)))
    stashed = dtype_of(stash_type)
    return [y, mean.astype(stashed), (1 / ops.sqrt(variance + epsilon)).astype(stashed)]


@reads("InstanceNormalization")
def _instance_norm(
    node: Node, x: Variable, scale: Variable, bias: Variable, *, epsilon: float = 1e-5
) -> Variable:
    return ops.instance_norm(x, scale, bias, epsilon=epsilon)


@reads("GroupNormalization")
def _group_norm(
    node: Node,
    x: Variable,
    scale: Variable,
    bias: Variable,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    """The op takes both opset 18's weights, one per group, and opset 21's, one per channel."""
    _check_precision(x, stash_type)
    return ops.group_norm(x, scale, bias, groups=num_groups, epsilon=epsilon)


@reads("RMSNormalization")
def _rms_norm(
    node: Node,
    x: Variable,
    scale: Variable,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    _check_precision(x, stash_type)
    return ops.rms_norm(x, scale, begin_norm_axis=axis, epsilon=epsilon).astype(scale.dtype)


def _check_precision(x: Variable, stash_type: int) -> None:
    supported("stash_type", stash_type, 1, *[11] * (x.dtype.itemsize == 8))  # Float and double.


@reads("LRN")
def _local_response(
    node: Node,
    x: Variable,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Variable:
    return ops.lrn(x, n=size, k=bias, alpha=alpha / size, beta=beta)


@reads("LpNormalization")
def _unit_length(node: Node, x: Variable, *, axis: int = -1, p: int = 2) -> Variable:
    wide = widened(x)
    powers = abs(wide) if supported("p", p, 1, 2) == 1 else wide * wide
    total = ops.reduce_sum(powers, dim=axis, keep_dim=True)
    total = ops.where(total == 0, 1, total)
    return (wide / (total if p == 1 else ops.sqrt(total))).astype(x.dtype)

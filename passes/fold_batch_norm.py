"""Moves a batch norm that uses its running statistics into the conv or fc before it.

With k = scale / sqrt(variance + epsilon), one factor for each output channel:

    k * (x @ W + b - mean) + bias  =  x @ (k * W) + (k * (b - mean) + bias)

Left alone: a batch norm that uses the batch's statistics or normalizes another axis, a result
that others read too, a weight that the program updates, and one that its dtype could not hold.
"""

from __future__ import annotations

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.normalization import uses_running_statistics
from graphdrop.ops.sliding import channel_axis
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS
from graphdrop.passes.weights import derived, exact, is_fixed, out_of_range
from graphdrop.rewrite import Skip, is_private, rule


@rule(ops.batch_norm, preserves_values=True, reads_weights=True)
def fold_batch_norm(op: Op) -> Variable | Skip:
    """Fold each test-mode batch norm into the conv or fc before it. Returns a snapshot."""
    x, linear = op.inputs[0], op.inputs[0].producer
    if not uses_running_statistics(**op.attrs):
        return Skip("it uses the batch's statistics; clone(for_test=True) puts it in test mode")
    if linear is None or linear.definition not in (ops.fc, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS):
        return Skip("no conv or fc leads to it")
    if not is_private(x):
        return Skip(f"others read the result of the {linear.type} too")
    if channel_axis(x, op.attrs["data_layout"]) != _output_axis(linear):
        return Skip(f"its channels are not the outputs of the {linear.type}")
    if not all(map(is_fixed, (*linear.inputs[1:], *op.inputs[1:]))):
        return Skip("it needs weights and statistics that stay fixed")
    source, weight = linear.inputs[:2]
    folded = _folded(linear, op)
    if obstacle := out_of_range(weight.dtype, *folded):
        return obstacle
    weights = (
        derived(f"{old.name}.folded", array.astype(weight.dtype), weight)
        for old, array in zip((weight, op.inputs[2]), folded, strict=True)
    )
    return linear.definition(source, *weights, name=None, **linear.attrs)


def _output_axis(linear: Op) -> int:
    (y,) = linear.outputs
    if linear.definition is ops.fc:
        return y.ndim - 1
    return channel_axis(y, linear.attrs["data_format"], y.ndim - 2)


def _folded(linear: Op, norm: Op) -> tuple[Array, Array]:
    weight, *old_bias = map(exact, linear.inputs[1:])
    scale, bias, mean, variance = map(exact, norm.inputs[1:])
    with np.errstate(all="ignore"):
        k = scale / np.sqrt(variance + norm.attrs["epsilon"])
        return weight * _for_each_weight(k, linear), k * (sum(old_bias) - mean) + bias


def _for_each_weight(k: Array, linear: Op) -> Array:
    """A value per output channel, shaped to broadcast against the op's weight."""
    if linear.definition is ops.fc:
        return k
    if linear.definition in TRANSPOSED_CONVOLUTIONS:  # Its weight is [channels, filters / groups].
        groups = linear.attrs["groups"]
        k = k.reshape(groups, -1).repeat(len(exact(linear.inputs[1])) // groups, axis=0)
    return k.reshape(k.shape + (1,) * (linear.inputs[1].ndim - k.ndim))

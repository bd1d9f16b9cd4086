"""Paddle's `fluid.nets`: a few layers in one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import layers
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer
from graphdrop.layers.weights import Attr
from graphdrop.ops.random import DOWNGRADE
from graphdrop.ops.rates import Rate
from graphdrop.ops.sliding import Padding, PerAxis


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: PerAxis,
    pool_size: PerAxis,
    pool_stride: PerAxis,
    pool_padding: Padding = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: PerAxis = 1,
    conv_padding: Padding = 0,
    conv_dilation: PerAxis = 1,
    conv_groups: int = 1,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """`conv2d`, then `pool2d`."""
    with layer("simple_img_conv_pool", input):
        window = filter_size, conv_stride, conv_padding, conv_dilation
        h = layers.conv2d(
            input, num_filters, *window, conv_groups, param_attr, bias_attr, use_cudnn, act
        )
        return layers.pool2d(h, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: PerAxis,
    conv_padding: int | Sequence[Padding] = 1,
    conv_filter_size: int | Sequence[PerAxis] = 3,
    conv_act: str | None = None,
    param_attr: Attr | Sequence[Attr] = None,
    conv_with_batchnorm: bool | Sequence[bool] = False,
    conv_batchnorm_drop_rate: Rate | Sequence[Rate] = 0.0,
    pool_stride: PerAxis = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """A block of VGG: a `conv2d` for each of `conv_num_filter`, then one `pool2d`.

    The convolutions' settings are one for all, or a list. Only a batch norm is followed by dropout.
    """

    def each(value: Any) -> Sequence[Any]:
        values = value if isinstance(value, list | tuple) else [value] * len(conv_num_filter)
        if len(values) != len(conv_num_filter):
            raise ValueError(f"expected a setting for each of {conv_num_filter}, got {value}")
        return values

    with layer("img_conv_group", input):
        h, norms = input, (conv_with_batchnorm, conv_batchnorm_drop_rate)
        settings = map(each, (conv_filter_size, conv_padding, param_attr, *norms))
        for filters, size, padding, attr, has_norm, rate in zip(
            conv_num_filter, *settings, strict=True
        ):
            act = None if has_norm else conv_act
            h = layers.conv2d(h, filters, size, 1, padding, 1, 1, attr, None, use_cudnn, act)
            if has_norm:
                h = layers.batch_norm(h, conv_act)
                h = layers.dropout(h, rate) if isinstance(rate, Variable) or rate else h
        return layers.pool2d(h, pool_size, pool_type, pool_stride)


def glu(input: Variable, dim: int = -1) -> Variable:
    """The gated linear unit: the first half along `dim`, times the sigmoid of the second."""
    with layer("glu", input):
        value, gate = layers.split(input, 2, dim)
        return value * layers.sigmoid(gate)


def scaled_dot_product_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    num_heads: int = 1,
    dropout_rate: Rate = 0.0,
) -> Variable:
    """That of `layers`, with "downgrade_in_infer". For several heads, inputs get an `fc`."""
    with layer("scaled_dot_product_attention", queries, keys, values):
        q, k, v = (
            x if num_heads == 1 else layers.fc(x, x.shape[-1], 2)  # type: ignore[arg-type]
            for x in (queries, keys, values)
        )
        return layers.scaled_dot_product_attention(
            q, k, v, num_heads, dropout_rate, dropout_implementation=DOWNGRADE
        )

"""Convolution and pooling, under the signatures of Paddle's `fluid.layers`.

`use_cudnn` only holds its place in Paddle's argument order.
"""

from __future__ import annotations

from functools import partial

from graphdrop import ops
from graphdrop.errors import ShapeError
from graphdrop.initializer import MSRA
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import activated, fixed_size, layer, placeholders
from graphdrop.layers.weights import Attr, optional_bias, state_prefix, weight
from graphdrop.ops.checks import FLOATS, common_dtype, integer
from graphdrop.ops.sliding import Padding, PerAxis, channel_axis, per_axis


def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """A convolution with NAME.w, of shape [num_filters, channels / groups, *filter_size].

    `padding` is one size, [rows, columns], [top, bottom, left, right], "SAME" or "VALID".
    The weight starts He-normal and the bias at zero; `bias_attr=False` leaves the bias out.
    """
    with layer("conv2d", input):
        placeholders(use_cudnn=use_cudnn)
        dtype, filters = common_dtype(FLOATS, input), integer("num_filters", num_filters, 1)
        channels = fixed_size(input.shape[channel_axis(input, data_format, 2)], "channels", input)
        groups = 1 if groups is None else integer("groups", groups, least=1)
        if channels % groups or filters % groups:
            raise ShapeError(
                f"{groups} groups must divide both the {channels} channels and {filters} filters"
            )
        shape = (filters, channels // groups, *per_axis("filter_size", filter_size, 2))
        prefix = state_prefix("conv2d", name)
        build = partial(
            ops.conv2d,
            input,
            weight(param_attr, f"{prefix}.w", shape, dtype, MSRA(uniform=False)),
            *optional_bias(bias_attr, prefix, filters, dtype),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            data_format=data_format,
        )
        return activated(build, act, name)


def pool2d(
    input: Variable,
    pool_size: PerAxis = -1,
    pool_type: str = "max",
    pool_stride: PerAxis = 1,
    pool_padding: Padding = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
    *,
    dilation: PerAxis = 1,
) -> Variable:
    """The "max" or "avg" of each window or, with `global_pooling`, of the whole image.

    As in Paddle, the stride is 1 unless given. `ceil_mode` keeps a last, partial window. An
    `exclusive` average does not count the padding.
    """
    placeholders(use_cudnn=use_cudnn)
    return ops.pool2d(
        input,
        pool_size=pool_size,
        pool_type=pool_type,
        pool_stride=pool_stride,
        pool_padding=pool_padding,
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        data_format=data_format,
        dilation=dilation,
        name=name,
    )

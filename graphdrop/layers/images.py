"""Convolution, pooling and padding, under the signatures of Paddle's `fluid.layers`.

`use_cudnn` only holds its place in Paddle's argument order.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.initializer import MSRA, Xavier
from graphdrop.ir.sizes import Dim, Size
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import activated, fixed_size, layer, placeholders
from graphdrop.layers.weights import Attr, optional_bias, state_prefix, weight
from graphdrop.ops.checks import FLOATS, common_dtype
from graphdrop.ops.sliding import Padding, PerAxis, channel_axis, per_axis, slides, spatial_axes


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
        dtype = common_dtype(FLOATS, input)
        channels, filters, groups = _grouping(input, num_filters, groups, data_format)
        shape = (filters, channels // groups, *per_axis("filter_size", filter_size, 2))
        prefix = state_prefix("conv2d", name)
        build = partial(
            ops.conv2d,
            input,
            weight(param_attr, f"{prefix}.w", shape, dtype, MSRA(uniform=False)),
            *optional_bias(bias_attr, prefix, filters, dtype),
            stride=stride,
            padding=_spatial_padding(padding, data_format),
            dilation=dilation,
            groups=groups,
            data_format=data_format,
        )
        return activated(build, act, name)


def conv2d_transpose(
    input: Variable,
    num_filters: int,
    output_size: Dim | Sequence[Dim] | None = None,
    filter_size: PerAxis | None = None,
    padding: Padding = 0,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    groups: int | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
    *,
    output_padding: PerAxis = 0,
) -> Variable:
    """A transposed convolution with NAME.w: [channels, num_filters / groups, *filter_size].

    It gives back the size that `conv2d` with these settings took. A stride leaves a choice, which
    `output_size` or `output_padding` makes. Without `filter_size`, that follows from `output_size`.
    The weight starts Xavier-uniform and the bias at zero.
    """
    with layer("conv2d_transpose", input):
        placeholders(use_cudnn=use_cudnn)
        dtype = common_dtype(FLOATS, input)
        channels, filters, groups = _grouping(input, num_filters, groups, data_format)
        padding = _spatial_padding(padding, data_format)
        steps: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
        if output_size is not None:
            if output_padding != 0:
                raise ValueError("give output_size or output_padding, but not both")
            output_size = [output_size] * 2 if isinstance(output_size, int | Size) else output_size
        if filter_size is None:
            filter_size = _window_that_gives(output_size, input, data_format, **steps)
        shape = (channels, filters // groups, *per_axis("filter_size", filter_size, 2))
        prefix = state_prefix("conv2d_transpose", name)
        build = partial(
            ops.conv2d_transpose,
            input,
            weight(param_attr, f"{prefix}.w", shape, dtype, Xavier()),
            *optional_bias(bias_attr, prefix, filters, dtype),
            **steps,
            groups=groups,
            output_padding=output_padding,
            output_size=output_size,
            data_format=data_format,
        )
        return activated(build, act, name)


def _spatial_padding(padding: Any, data_format: str) -> Any:
    """Paddle also takes [before, after] for all four axes; that as [top, bottom, left, right]."""
    if list(np.shape(padding)) != [4, 2]:
        return padding
    batch, *others = map(list, padding)
    if any(batch + others.pop(0 if data_format == "NCHW" else -1)):
        raise ValueError(f"padding cannot add to the batch or channels, got {padding}")
    return others[0] + others[1]


def _grouping(
    input: Variable, num_filters: int, groups: int | None, data_format: str
) -> tuple[int, int, int]:
    """The numbers of channels, filters and groups."""
    filters = integer("num_filters", num_filters, 1)
    channels = fixed_size(input.shape[channel_axis(input, data_format, 2)], "channels", input)
    groups = 1 if groups is None else integer("groups", groups, least=1)
    if channels % groups or filters % groups:
        raise ShapeError(
            f"{groups} groups must divide both the {channels} channels and {filters} filters"
        )
    return channels, filters, groups


def _window_that_gives(
    output_size: Sequence[Dim] | None, input: Variable, data_format: str, **steps: Any
) -> list[int]:
    if output_size is None or "SAME" in str(steps["padding"]).upper():
        raise ValueError("give filter_size, or else output_size and padding other than 'SAME'")
    paths, window = slides(input, spatial_axes(input, data_format, 2), 1, **steps), []
    for path, wanted in zip(paths, output_size, strict=True):
        span = wanted + path.before + path.after - (input.shape[path.axis] - 1) * path.stride
        window.append(fixed_size((span - 1) // path.dilation + 1, "positions in a filter", input))
    return window


def pad2d(
    input: Variable,
    paddings: Sequence[Dim] = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Images grown by [top, bottom, left, right], in one of the modes of `pad`."""
    with layer("pad2d", input):
        if len(paddings) != 4:
            raise ShapeError(f"paddings must be [top, bottom, left, right], got {list(paddings)}")
        first = spatial_axes(input, data_format, 2)[0]
        sides = [0, 0] * first + list(paddings) + [0, 0] * (2 - first)
        once = mode == "reflect"
        return ops.pad(
            input, paddings=sides, pad_value=pad_value, mode=mode, reflects_once=once, name=name
        )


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
        pool_padding=_spatial_padding(pool_padding, data_format),
        global_pooling=global_pooling,
        ceil_mode=ceil_mode,
        exclusive=exclusive,
        data_format=data_format,
        dilation=dilation,
        name=name,
    )

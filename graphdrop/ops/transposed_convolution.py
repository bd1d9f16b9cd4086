"""Transposed convolution: each position gives a patch, and the patches add where they overlap.

It is the gradient of a convolution for its input, and works with channels last as that does.
The padding is cropped from the sum of the patches afterward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import OpDef, require_at_least, require_equal
from graphdrop.ir.sizes import Dim, Shape, Size, maximum, product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, common_dtype, same_shape, shape_of
from graphdrop.ops.convolution import CONVOLUTIONS, interleaved
from graphdrop.ops.padding import padded_or_cropped
from graphdrop.ops.primitives.products import dot
from graphdrop.ops.primitives.views import moved_axis, overlap_add, reshaped, transpose
from graphdrop.ops.sliding import (
    FORMATS,
    Padding,
    PerAxis,
    Slide,
    channel_axis,
    per_axis,
    slides,
    spatial_axes,
)


def _transposed_convolution(rank: int) -> OpDef:
    def formula(
        x: Variable,
        weight: Variable,
        bias: Variable | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        output_padding: PerAxis = 0,
        output_size: Shape | None = None,
        data_format: str = FORMATS[rank][0],
    ) -> Variable:
        """`x` spread by `weight`, which is [channels, filters / groups, *window].

        `padding` is taken off the result and `output_padding` added at its end. "SAME" takes off
        what leaves `output_size`, by default `stride` times the input's. With other padding,
        `output_size` may add less than a stride at the end.
        """
        channels = channel_axis(x, data_format, rank)
        image = moved_axis(x, channels, -1)
        _check_weights(image, weight, bias, integer("groups", groups, 1))
        steps: dict[str, Any] = {"stride": stride, "dilation": dilation, "groups": groups}
        sizing = padding, output_padding, output_size
        paths = cropped_slides(x, weight, data_format, stride, dilation, *sizing)
        if bias is None and all(path.before == path.after == 0 for path in paths):
            has_phases = all(_suits_phases(path, x.shape[path.axis]) for path in paths)
            spread = _by_phases if has_phases else _by_patches
            return moved_axis(spread(image, weight, paths, groups), -1, channels)
        # By way of the plain op, which an exporter can write even where it cannot write this one.
        y = definition(x, weight, name=None, data_format=data_format, **steps)
        y = padded_or_cropped(y, {path.axis: (-path.before, -path.after) for path in paths})
        # The cropped sizes are these, but in terms too tangled for later ops to match.
        lengths = [_full_length(x.shape[p.axis], p) - p.before - p.after for p in paths]
        y = reshaped(moved_axis(y, channels, -1), (x.shape[0], *lengths, y.shape[channels]))
        return moved_axis(y if bias is None else y + bias, -1, channels)

    definition = OpDef(f"conv{rank}d_transpose", formula)
    return definition


def cropped_slides(
    x: Variable,
    weight: Variable,
    data_format: str,
    stride: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    output_padding: PerAxis = 0,
    output_size: Shape | None = None,
    **_: Any,
) -> list[Slide]:
    """The window's paths, whose margins are what to crop. A negative one adds zeros."""
    rank = x.ndim - 2
    axes = spatial_axes(x, data_format, rank)
    paths = slides(x, axes, weight.shape[2:], stride, dilation, padding)
    if output_size is not None and len(shape_of(output_size)) != rank:
        raise ShapeError(f"output_size must have {rank} sizes, got {list(output_size)}")
    style = padding.upper() if isinstance(padding, str) else ""
    for i, extra in enumerate(per_axis("output_padding", output_padding, rank, least=0)):
        path, size = paths[i], x.shape[axes[i]]
        require_at_least(size, 1, "the image is empty")
        full = _full_length(size, path)
        before, wanted = path.before, full + extra - path.before - path.after
        if "SAME" in style:
            wanted = output_size[i] if output_size else size * path.stride
            before = maximum(full + extra - wanted + (style == "SAME_LOWER"), 0) // 2
        elif output_size:
            least, wanted = wanted, output_size[i]
            require_at_least(wanted, least, "output_size is less than these settings give")
            most = least + max(path.stride, path.dilation) - 1
            require_at_least(most, wanted, "output_size is more than these settings can give")
        require_at_least(wanted, 1, "the padding leaves no result")
        paths[i] = path._replace(before=before, after=full - before - wanted)
    return paths


def _full_length(size: Dim, path: Slide) -> Dim:
    return (size - 1) * path.stride + path.span


def _check_weights(image: Variable, weight: Variable, bias: Variable | None, groups: int) -> None:
    common_dtype(FLOATS, image, weight, weight if bias is None else bias)
    if weight.ndim != image.ndim:
        raise ShapeError(f"expected a weight of {image.ndim} axes, got {weight.ndim}")
    channels, depth = weight.shape[:2]
    require_equal(image.shape[-1], channels, "the channels do not match the weight's")
    require_equal(channels // groups * groups, channels, "the groups do not divide the channels")
    if bias is not None:
        same_shape(bias.shape, (depth * groups,), "the bias does not match the filters")


def _by_patches(image: Variable, weight: Variable, paths: Sequence[Slide], groups: int) -> Variable:
    """One matrix product makes all the patches, which col2im then adds up."""
    (channels, depth, *window), places, rank = weight.shape, image.shape[:-1], len(paths)
    rows = moved_axis(reshaped(image, (product(places), groups, channels // groups)), 1, 0)
    # The window's axes are added up last to first. So reversed, each leaves a whole run of memory.
    taps = transpose(weight, perm=(0, *range(rank + 1, 0, -1)))
    taps = reshaped(taps, (groups, channels // groups, product(window) * depth))
    patches = reshaped(dot(rows, taps), (groups, *places, *window[::-1], depth))
    y = transpose(patches, perm=(*range(1, rank + 2), 0, *range(-1, -rank - 2, -1)))
    for axis, path in reversed(list(enumerate(paths, 1))):
        length = _full_length(places[axis], path)
        y = overlap_add(y, axis=axis, length=length, stride=path.stride, dilation=path.dilation)
    return reshaped(y, (*y.shape[:-2], groups * depth))


def _suits_phases(path: Slide, size: Dim) -> bool:
    """Whether all phases have as many taps, and most of those fall on the image."""
    is_even = path.stride == 1 or (path.dilation == 1 and path.size % path.stride == 0)
    return is_even and (isinstance(size, Size) or size * path.stride >= path.span)


def _by_phases(image: Variable, weight: Variable, paths: Sequence[Slide], groups: int) -> Variable:
    """Sub-pixel convolution, which needs no memory for patches.

    With a window of 4 and a stride of 2, y[2i] = x[i] w[0] + x[i-1] w[2], and y[2i+1] likewise has
    w[1] and w[3]. So each phase is an ordinary convolution, and the phases are then interleaved.
    """
    (channels, depth), rank = weight.shape[:2], len(paths)
    strides, window = [p.stride for p in paths], [p.size // p.stride for p in paths]
    split = [size for pair in zip(window, strides, strict=True) for size in pair]
    taps = reshaped(weight, (groups, channels // groups, depth, *split))
    taps = transpose(taps, perm=(0, *range(4, taps.ndim, 2), 2, 1, *range(3, taps.ndim, 2)))
    taps = reshaped(taps, (groups * product(strides) * depth, channels // groups, *window))
    phases = CONVOLUTIONS[rank - 1](
        image,
        taps[:, :, *[slice(None, None, -1)] * rank],
        padding=[(path.span - path.stride) // path.stride for path in paths],
        dilation=[path.dilation for path in paths],
        groups=groups,
        data_format=FORMATS[rank][1],
    )
    lengths = [_full_length(size, p) for size, p in zip(image.shape[1:-1], paths, strict=True)]
    return reshaped(
        interleaved(phases, strides, groups), (image.shape[0], *lengths, groups * depth)
    )


TRANSPOSED_CONVOLUTIONS = tuple(map(_transposed_convolution, (1, 2, 3)))
conv1d_transpose, conv2d_transpose, conv3d_transpose = TRANSPOSED_CONVOLUTIONS

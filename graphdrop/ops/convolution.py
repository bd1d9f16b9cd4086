"""Convolution by im2col: the matrix product of an image's patches and the filters.

The work is done with channels last, where a patch is a few long runs of memory. The patches and
the result are views, so the compiler is free to read and write them in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import OpDef, require_equal
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, common_dtype, same_shape
from graphdrop.ops.linear import matmul
from graphdrop.ops.primitives.products import dot
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.views import moved_axis, reshaped, transpose
from graphdrop.ops.sliding import FORMATS, Padding, PerAxis, Slide, channel_axis, slides, windowed


def _convolution(rank: int) -> OpDef:
    def formula(
        x: Variable,
        weight: Variable,
        bias: Variable | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        data_format: str = FORMATS[rank][0],
    ) -> Variable:
        """`x` correlated with `weight`, which is [filters, channels / groups, *window]."""
        channels = channel_axis(x, data_format, rank)
        image = moved_axis(x, channels, -1)
        _check_weights(image, weight, bias, integer("groups", groups, 1))
        paths = slides(image, range(1, rank + 1), weight.shape[2:], stride, dilation, padding)
        taps = transpose(weight, perm=(*range(2, rank + 2), 1, 0))
        result = _filtered(_patches(image, paths), taps, groups)
        return moved_axis(result if bias is None else result + bias, -1, channels)

    return OpDef(f"conv{rank}d", formula, _convolved_back)


def _convolved_back(
    g: Variable, y: Variable, x: Variable, weight: Variable, *bias: Variable, **attrs: Any
) -> list[Variable] | None:
    """With unit strides, the input's gradient is a convolution too, and needs no patch buffer."""
    rank, layout = x.ndim - 2, attrs["data_format"]
    channels, (filters, depth, *window) = channel_axis(x, layout, rank), weight.shape
    image, spatial = moved_axis(x, channels, -1), range(2, rank + 2)
    steps = (attrs[key] for key in ("stride", "dilation", "padding"))
    paths = slides(image, range(1, rank + 1), window, *steps)
    margins = [path.span - 1 - side for path in paths for side in (path.before, path.after)]
    is_plain = attrs["groups"] == 1 and all(path.stride == 1 for path in paths)
    if not is_plain or not all(isinstance(margin, int) and margin >= 0 for margin in margins):
        return None
    turned = transpose(weight, perm=(1, 0, *spatial))[:, :, *[slice(None, None, -1)] * rank]
    for_x = CONVOLUTIONS[rank - 1](g, turned, name=None, **{**attrs, "padding": margins})
    g = moved_axis(g, channels, -1)
    rows = product(g.shape[:-1])
    patches = reshaped(_patches(image, paths), (rows, product(window) * depth))
    # `g` goes first, where the zeros that ReLU and pooling leave in it can be skipped.
    taps = matmul(reshaped(g, (rows, filters)), patches, transpose_x=True)
    for_weight = moved_axis(reshaped(taps, (filters, *window, depth)), -1, 1)
    return [for_x, for_weight, *(reduce_sum(g, dim=range(rank + 1)) for _ in bias)]


def _patches(image: Variable, paths: Sequence[Slide]) -> Variable:
    """[batch, *places, *window, channels]"""
    return moved_axis(windowed(image, paths), len(paths) + 1, -1)


def _check_weights(image: Variable, weight: Variable, bias: Variable | None, groups: int) -> None:
    common_dtype(FLOATS, image, weight, weight if bias is None else bias)
    if weight.ndim != image.ndim:
        raise ShapeError(f"expected a weight of {image.ndim} axes, got {weight.ndim}")
    filters, depth = weight.shape[:2]
    require_equal(image.shape[-1], depth * groups, "the channels do not match the weight's")
    require_equal(filters // groups * groups, filters, "the groups do not divide the filters")
    if bias is not None:
        same_shape(bias.shape, (filters,), "the bias does not match the filters")


def _filtered(patches: Variable, taps: Variable, groups: int) -> Variable:
    """[*places, *window, channels] and [*window, depth, filters] give [*places, filters]."""
    *window, depth, filters = taps.shape
    places = patches.shape[: len(window) + 1]
    rows, columns = product(places), product(window) * depth
    if groups == 1:
        result = dot(reshaped(patches, (rows, columns)), reshaped(taps, (columns, filters)))
    elif depth == 1 and filters == groups:  # Each product would have a single column.
        products = patches * reshaped(taps, (*window, filters))
        return reduce_sum(products, dim=range(len(places), patches.ndim - 1))
    else:
        patches = moved_axis(reshaped(patches, (*places, *window, groups, depth)), -2, 0)
        taps = moved_axis(reshaped(taps, (columns, groups, filters // groups)), 1, 0)
        result = moved_axis(dot(reshaped(patches, (groups, rows, columns)), taps), 0, 1)
    return reshaped(result, (*places, filters))


conv1d, conv2d, conv3d = CONVOLUTIONS = _convolution(1), _convolution(2), _convolution(3)

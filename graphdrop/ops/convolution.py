"""Convolution by im2col: the matrix product of an image's patches and the filters.

The work is done with channels last, where a patch is a few long runs of memory. The patches and
the result are views, so the compiler is free to read and write them in place.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import OpDef, require_equal
from graphdrop.ir.sizes import Dim, Shape, ceil_divide, product, typical
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, common_dtype, same_shape, spliced
from graphdrop.ops.padding import padded_or_cropped
from graphdrop.ops.primitives.products import dot, transposed
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.slices import concat
from graphdrop.ops.primitives.views import broadcast_to, moved_axis, reshaped, transpose
from graphdrop.ops.sliding import FORMATS, Padding, PerAxis, Slide, channel_axis, slides, windowed

# With more phases than this, the input's gradient is summed from patches.
_MOST_PHASES = 16
_FEWEST_CHANNELS_LAST = 8
_WIDEST_NARROW_GROUP = 4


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
        if _is_multiplied(weight, groups):
            steps: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
            repeated = moved_axis(_repeated(image, weight.shape[0] // groups), -1, channels)
            inputs = (repeated, weight) if bias is None else (repeated, weight, bias)
            return definition(
                *inputs, groups=weight.shape[0], data_format=data_format, name=None, **steps
            )
        taps = transpose(weight, perm=(*range(2, rank + 2), 1, 0))
        if _has_narrow_groups(weight, groups):
            result = _filtered_across_groups(image, paths, taps, groups)
        else:
            result = _filtered(_patches(image, paths), taps, groups)
        return moved_axis(result if bias is None else result + bias, -1, channels)

    definition = OpDef(f"conv{rank}d", formula, _convolved_back)
    return definition


def _convolved_back(
    g: Variable, y: Variable, x: Variable, weight: Variable, *bias: Variable, **attrs: Any
) -> list[Variable] | None:
    """The input's gradient is made of convolutions too, and so needs no patch buffer."""
    rank, groups = x.ndim - 2, attrs["groups"]
    channels, (filters, depth, *window) = channel_axis(x, attrs["data_format"], rank), weight.shape
    image, g = moved_axis(x, channels, -1), moved_axis(g, channels, -1)
    steps = (attrs[key] for key in ("stride", "dilation", "padding"))
    paths = slides(image, range(1, rank + 1), window, *steps)
    if _is_multiplied(weight, groups) or math.prod(path.stride for path in paths) > _MOST_PHASES:
        return None
    phases = [_phases(path, image.shape[path.axis], g.shape[path.axis]) for path in paths]
    if not all(phases):
        return None
    turned = moved_axis(reshaped(weight, (groups, filters // groups, depth, *window)), 1, 2)
    turned = reshaped(turned, (groups * depth, filters // groups, *window))
    parts = [_phase_back(g, turned, phase, groups) for phase in itertools.product(*phases)]
    for_x = moved_axis(_interleaved(parts, paths, image.shape), -1, channels)
    if _has_narrow_groups(weight, groups):
        for_weight = _taps_back_across_groups(g, image, paths, groups)
    else:
        for_weight = _taps_back(g, _patches(image, paths), groups)
    return [for_x, for_weight, *(reduce_sum(g, dim=range(rank + 1)) for _ in bias)]


class _Phase(NamedTuple):
    """Every stride-th position of an axis gets its gradient from the same taps."""

    taps: slice
    dilation: int
    # Of the result's gradient. A negative one crops.
    margins: tuple[int, int]


def _phases(path: Slide, length: Dim, windows: Dim) -> list[_Phase]:
    """Empty if one has no tap, or if its margins depend on run-time sizes."""
    surplus, phases = ceil_divide(length, path.stride) - windows, []
    if not isinstance(path.before, int) or not isinstance(surplus, int):
        return []
    common = math.gcd(path.stride, path.dilation)
    for first in range(path.before, path.before + path.stride):
        # Through tap j, position q of this phase is in window q + (first - j * dilation) / stride.
        taps = [j for j in range(path.size) if (first - j * path.dilation) % path.stride == 0]
        if not taps:
            return []
        most, least = ((first - j * path.dilation) // path.stride for j in (taps[0], taps[-1]))
        backward = slice(taps[-1], None, -path.stride // common)
        phases.append(_Phase(backward, path.dilation // common, (-least, surplus + most)))
    return phases


def _phase_back(g: Variable, turned: Variable, phase: Sequence[_Phase], groups: int) -> Variable:
    # A crop may reach through `g` into the other margin, so such an axis is padded first.
    cropped = {axis: each.margins for axis, each in enumerate(phase, 1) if min(each.margins) < 0}
    return CONVOLUTIONS[len(phase) - 1](
        padded_or_cropped(g, cropped),
        turned[:, :, *(each.taps for each in phase)],
        padding=[side * (min(each.margins) >= 0) for each in phase for side in each.margins],
        dilation=[each.dilation for each in phase],
        groups=groups,
        data_format=FORMATS[len(phase)][1],
        name=None,
    )


def _interleaved(parts: Sequence[Variable], paths: Sequence[Slide], shape: Shape) -> Variable:
    """An axis at a time, by concatenations, whose parts the compiler writes in place."""
    if len(parts) == 1:
        return reshaped(parts[0], shape)
    for path in (path for path in reversed(paths) if path.stride > 1):
        old, axis, stride = parts[0].shape, path.axis, path.stride
        apart = [reshaped(part, spliced(old, axis, old[axis], 1)) for part in parts]
        stacks = (
            concat(*apart[i : i + stride], axis=axis + 1) for i in range(0, len(parts), stride)
        )
        parts = [reshaped(stack, spliced(old, axis, old[axis] * stride)) for stack in stacks]
    (y,) = parts
    return y[:, *(slice(size) for size in shape[1:-1])]


def interleaved(phases: Variable, strides: Sequence[int], groups: int) -> Variable:
    """[batch, *places, groups * phases * depth] as [batch, *(places * strides), groups * depth]."""
    (batch, *places, width), rank = phases.shape, len(strides)
    depth = width // (groups * math.prod(strides))
    phases = reshaped(phases, (batch, *places, groups, *strides, depth))
    pairs = [axis for i in range(1, rank + 1) for axis in (i, i + rank + 1)]
    lengths = [count * stride for count, stride in zip(places, strides, strict=True)]
    return reshaped(
        transpose(phases, perm=(0, *pairs, rank + 1, -1)), (batch, *lengths, groups * depth)
    )


def _taps_back(g: Variable, patches: Variable, groups: int) -> Variable:
    """The weight's gradient."""
    *places, filters = g.shape
    *window, channels = patches.shape[len(places) :]
    if groups > 1 and groups == channels:
        spread = reshaped(g, (*places, *[1] * len(window), filters))
        return moved_axis(reduce_sum(patches * spread, dim=range(len(places))), -1, 0)[:, None]
    is_shallow = typical(channels // groups) <= _FEWEST_CHANNELS_LAST

    def summed(g: Variable, patches: Variable) -> Variable:
        """Shallow patches are slow to pack. Else `g` goes first, where its zeros are skipped."""
        return (
            transposed(dot(transposed(patches), transposed(g))) if is_shallow else dot(g, patches)
        )

    batch, area, depth = places[0], product(places[1:]), product((*window, channels))
    is_small = (
        isinstance(area, int) and typical(area * (filters + depth) - 4 * filters * depth) >= 0
    )
    if groups == 1 and is_small and (is_shallow or product(window) == 1):
        # Image by image, so that a thread reads only its own, where it would else need them all.
        g = transposed(reshaped(g, (batch, area, filters)))
        taps = reduce_sum(summed(g, reshaped(patches, (batch, area, depth))), dim=0)
    else:
        g = moved_axis(reshaped(g, (batch * area, groups, filters // groups)), 0, -1)
        taps = summed(g, _by_group(patches, groups))
    return moved_axis(reshaped(taps, (filters, *window, channels // groups)), -1, 1)


def _is_multiplied(weight: Variable, groups: int) -> bool:
    """Whether it is depthwise, with several filters for each channel."""
    filters, depth = weight.shape[:2]
    return groups > 1 and depth == 1 and isinstance(filters, int) and filters > groups


def _has_narrow_groups(weight: Variable, groups: int) -> bool:
    """Whether a vector is better filled with groups than with one group's filters."""
    filters, depth = map(typical, weight.shape[:2])
    return depth > 1 and filters // groups <= min(groups // 2, _WIDEST_NARROW_GROUP)


def _groups_last(x: Variable, groups: int) -> Variable:
    """[..., groups * width] as [..., width * groups]. Flattened, it lies so in memory too."""
    apart = reshaped(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return reshaped(reshaped(transposed(apart), (product(x.shape),)), x.shape)


def _group_patches(image: Variable, paths: Sequence[Slide], groups: int) -> Variable:
    """[batch, *places, *window, depth, 1, groups]"""
    *others, channels = (patches := _patches(_groups_last(image, groups), paths)).shape
    return reshaped(patches, (*others, channels // groups, 1, groups))


def _filtered_across_groups(
    image: Variable, paths: Sequence[Slide], taps: Variable, groups: int
) -> Variable:
    """As in a depthwise convolution, each group is a lane of a sum of products."""
    patches, width = _group_patches(image, paths, groups), taps.shape[-1] // groups
    taps = reshaped(_groups_last(taps, groups), (*taps.shape[:-1], width, groups))
    sums = reduce_sum(patches * taps, dim=range(image.ndim - 1, patches.ndim - 2))
    return reshaped(transposed(sums), (*sums.shape[:-2], groups * width))


def _taps_back_across_groups(
    g: Variable, image: Variable, paths: Sequence[Slide], groups: int
) -> Variable:
    *places, filters = g.shape
    spread = reshaped(
        _groups_last(g, groups), (*places, *[1] * len(places), filters // groups, groups)
    )
    sums = reduce_sum(_group_patches(image, paths, groups) * spread, dim=range(len(places)))
    taps = transpose(sums, perm=(-1, -2, -3, *range(len(paths))))
    return reshaped(taps, (filters, *taps.shape[2:]))


def _repeated(image: Variable, times: Dim) -> Variable:
    copies = broadcast_to(image[..., None], shape=(*image.shape, times))
    return reshaped(copies, (*image.shape[:-1], image.shape[-1] * times))


def _channels_last(x: Variable) -> Variable:
    """`x`, with its last axis last in memory. Where it is not, no view can merge these axes."""
    return reshaped(reshaped(x, (*x.shape[:-2], product(x.shape[-2:]))), x.shape)


def _patches(image: Variable, paths: Sequence[Slide]) -> Variable:
    """[batch, *places, *window, channels]"""
    is_deep = typical(image.shape[-1]) >= _FEWEST_CHANNELS_LAST
    if is_deep and any(path.size > path.stride for path in paths):
        image = _channels_last(image)
    return moved_axis(windowed(image, paths), len(paths) + 1, -1)


def _by_group(patches: Variable, groups: int) -> Variable:
    """[groups, places, window * depth]"""
    *others, channels = patches.shape
    places, window = others[: patches.ndim // 2], others[patches.ndim // 2 :]
    patches = moved_axis(reshaped(patches, (*others, groups, channels // groups)), -2, 0)
    return reshaped(patches, (groups, product(places), product(window) * (channels // groups)))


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
        products = patches * _channels_last(reshaped(taps, (*window, filters)))
        return reduce_sum(products, dim=range(len(places), patches.ndim - 1))
    else:
        taps = moved_axis(reshaped(taps, (columns, groups, filters // groups)), 1, 0)
        result = moved_axis(dot(_by_group(patches, groups), taps), 0, 1)
    return reshaped(result, (*places, filters))


conv1d, conv2d, conv3d = CONVOLUTIONS = _convolution(1), _convolution(2), _convolution(3)

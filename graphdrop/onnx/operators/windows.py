"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Dim, Shape, maximum, product
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.operators.node import Node, filled, reads, supported
from graphdrop.onnx.operators.shapes import padded_or_cropped
from graphdrop.ops.checks import same_shape
from graphdrop.ops.shaping import moved_axis, reshaped
from graphdrop.ops.sliding import Slide, per_axis, slides, windowed

CONVOLUTIONS = (ops.conv1d, ops.conv2d, ops.conv3d)
POOLINGS = (ops.pool1d, ops.pool2d, ops.pool3d)
_AUTO_PADS = {"NOTSET": None, "VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}
_PAST_ANY_INDEX = 1 << 62


def _for_rank(kinds: Sequence[OpDef], x: Variable) -> OpDef:
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"expected a batch with channels and 1 to 3 more axes, got {x.type}")
    return kinds[x.ndim - 3]


def _compact(values: Sequence[int] | None, x: Variable, default: int = 1) -> Any:
    """One integer if it serves every axis, which reads better in the text form."""
    sizes = per_axis("an attribute", values or default, x.ndim - 2, least=0)
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def _padding(x: Variable, auto_pad: str, pads: Sequence[int] | None) -> Any:
    if named := _AUTO_PADS[supported("auto_pad", auto_pad, *_AUTO_PADS)]:
        if any(pads or ()):
            raise ValueError(f"pads={pads} cannot go with auto_pad={auto_pad!r}")
        return named
    rank = x.ndim - 2
    sizes = per_axis("pads", pads or 0, 2 * rank, least=0)
    if sizes[:rank] == sizes[rank:]:
        return _compact(sizes[:rank], x)
    return tuple(size for pair in zip(sizes[:rank], sizes[rank:], strict=True) for size in pair)


def _check_window(weight: Variable, kernel_shape: Sequence[int] | None) -> None:
    if kernel_shape:
        same_shape(weight.shape[2:], tuple(kernel_shape), "kernel_shape is not the weight's")


@reads("Conv")
def _convolution(
    node: Node,
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Variable:
    _check_window(weight, kernel_shape)
    return _for_rank(CONVOLUTIONS, x)(
        *((x, weight) if bias is None else (x, weight, bias)),
        stride=_compact(strides, x),
        padding=_padding(x, auto_pad, pads),
        dilation=_compact(dilations, x),
        groups=group,
    )


@reads("ConvTranspose")
def _transposed_convolution(
    node: Node,
    x: Variable,
    weight: Variable,
    bias: Variable | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Variable:
    """Each position gives a patch. The patches are added where they overlap, and then cropped."""
    _for_rank(CONVOLUTIONS, x)
    _check_window(weight, kernel_shape)
    rank, padding = x.ndim - 2, _padding(x, auto_pad, pads)
    is_same = "SAME" in str(padding)
    steps = _compact(strides, x), _compact(dilations, x)
    paths = slides(x, range(2, x.ndim), weight.shape[2:], *steps, 0 if is_same else padding)
    extras = per_axis("output_padding", output_padding or 0, rank, least=0)
    wanted = output_shape and per_axis("output_shape", output_shape[-rank:], rank)
    y, margins = _patches(x, weight, group), {}
    for i, path in reversed(list(enumerate(paths))):
        length: Dim = (x.shape[path.axis] - 1) * path.stride + path.span
        y = ops.overlap_add(
            y, axis=path.axis, length=length, stride=path.stride, dilation=path.dilation
        )
        before, after = path.before, path.after
        if wanted or is_same:
            surplus = (
                length + extras[i] - (wanted[i] if wanted else x.shape[path.axis] * path.stride)
            )
            before = maximum(surplus + (auto_pad != "SAME_UPPER"), 0) // 2
            after = surplus - before
        margins[path.axis] = (-before, extras[i] - after)
    y = padded_or_cropped(y, margins)
    return y if bias is None else y + reshaped(bias, (y.shape[1],) + (1,) * rank)


def _patches(x: Variable, weight: Variable, groups: int) -> Variable:
    """[batch, channels, *places] and [channels, depth, *window] give [batch, filters, *both]."""
    (batch, channels, *places), (_, depth, *window) = x.shape, weight.shape
    rows = reshaped(x, (batch, groups, channels // groups, product(places)))
    taps = reshaped(weight, (groups, channels // groups, depth * product(window)))
    products = ops.matmul(rows, taps, transpose_x=True)
    products = reshaped(products, (batch, groups, *places, depth, *window))
    return reshaped(
        moved_axis(products, len(places) + 2, 2), (batch, groups * depth, *places, *window)
    )


@reads("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node, x: Variable) -> Variable:
    kind = "max" if node.kind == "GlobalMaxPool" else "avg"
    return _for_rank(POOLINGS, x)(x, pool_type=kind, global_pooling=True)


@reads("AveragePool", "MaxPool")
def _pool(
    node: Node,
    x: Variable,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
) -> list[Variable]:
    pool = _for_rank(POOLINGS, x)
    size, stride, dilation = (_compact(values, x) for values in (kernel_shape, strides, dilations))
    padding = _padding(x, auto_pad, pads)
    y = pool(
        x,
        pool_size=size,
        pool_type="max" if node.kind == "MaxPool" else "avg",
        pool_stride=stride,
        pool_padding=padding,
        ceil_mode=bool(ceil_mode),
        exclusive=not count_include_pad,
        dilation=dilation,
    )
    is_column_major = supported("storage_order", storage_order, 0, 1)
    if not node.wants(1):
        return [y]
    index = _peak_offsets(x, y, slides(x, range(2, x.ndim), size, stride, dilation, padding))
    return [y, _column_major(index, x.shape[2:]) if is_column_major else index]


def _peak_offsets(x: Variable, peaks: Variable, paths: Sequence[Slide]) -> Variable:
    """Where in the flattened `x` each window's peak first appears."""
    roomy = [path._replace(after=path.after + path.stride - 1) for path in paths]  # For ceil_mode.
    real = tuple(slice(size) for size in peaks.shape)
    offsets = reshaped(ops.iota(shape=(product(x.shape),)), x.shape)
    values, offsets = windowed(x, roomy)[real], windowed(offsets, roomy, _PAST_ANY_INDEX)[real]
    is_peak = (values == peaks[(..., *[None] * len(paths))]) | ops.isnan(values)
    return ops.reduce_min(ops.where(is_peak, offsets, _PAST_ANY_INDEX), dim=range(-len(paths), 0))


def _column_major(offset: Variable, places: Shape) -> Variable:
    within = filled((), INT64, 0)
    for size in reversed(places):
        within, offset = within * size + offset % size, offset // size
    return offset * product(places) + within

"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import InvalidNodeError, Node, filled, reads, supported
from graphdrop.ops.checks import same_shape
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.pooling import POOLINGS
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.sliding import Slide, per_axis, slides, windowed
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS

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
            raise InvalidNodeError(f"pads={pads} cannot go with auto_pad={auto_pad!r}")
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
    convolve, padding = _for_rank(TRANSPOSED_CONVOLUTIONS, x), _padding(x, auto_pad, pads)
    _check_window(weight, kernel_shape)
    if output_shape and padding != "SAME":  # The padding then follows from the shape.
        padding = "SAME_LOWER"
    return convolve(
        *((x, weight) if bias is None else (x, weight, bias)),
        stride=_compact(strides, x),
        padding=padding,
        dilation=_compact(dilations, x),
        groups=group,
        output_padding=_compact(output_padding, x, 0),
        output_size=output_shape[2 - x.ndim :] if output_shape else None,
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

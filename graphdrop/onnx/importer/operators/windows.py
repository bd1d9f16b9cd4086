"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import InvalidNodeError, Node, filled, reads, supported
from graphdrop.ops.checks import same_shape
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.pooling import POOLINGS, peak_indices
from graphdrop.ops.sliding import per_axis, slides
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS

_AUTO_PADS = {"NOTSET": None, "VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}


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


@reads("Conv", "ConvTranspose")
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
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Variable:
    convolve = _for_rank(CONVOLUTIONS if node.kind == "Conv" else TRANSPOSED_CONVOLUTIONS, x)
    if kernel_shape:
        same_shape(weight.shape[2:], tuple(kernel_shape), "kernel_shape is not the weight's")
    attrs = {"stride": _compact(strides, x), "dilation": _compact(dilations, x), "groups": group}
    attrs["padding"] = _padding(x, auto_pad, pads)
    if node.kind == "ConvTranspose":
        attrs["output_padding"] = _compact(output_padding, x, 0)
    if output_shape:  # The padding then follows from the shape.
        attrs["output_size"] = output_shape[2 - x.ndim :]
        attrs["padding"] = "SAME" if attrs["padding"] == "SAME" else "SAME_LOWER"
    return convolve(*((x, weight) if bias is None else (x, weight, bias)), **attrs)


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
    index = peak_indices(x, y, slides(x, range(2, x.ndim), size, stride, dilation, padding), 0)
    return [y, _column_major(index, x.shape[2:]) if is_column_major else index]


def _column_major(offset: Variable, places: Shape) -> Variable:
    within = filled((), INT64, 0)
    for size in reversed(places):
        within, offset = within * size + offset % size, offset // size
    return offset * product(places) + within

"""Convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.pooling import POOLINGS, peak_indices
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.ops.sliding import slides
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS
from graphdrop.torch.operators.table import Result, present, reads

PerAxis = int | Sequence[int]


def _each(value: PerAxis) -> PerAxis:
    """PyTorch lets a list of one stand for all axes."""
    return value if isinstance(value, int) or len(set(value)) > 1 else value[0]


@reads("convolution")
def _convolution(
    result: Result, x: Variable, weight: Variable, bias: Variable | None, *rest: Any
) -> Variable:
    *steps, is_transposed, output_padding, groups = rest
    attrs = dict(zip(("stride", "padding", "dilation"), map(_each, steps), strict=True))
    if is_transposed:
        attrs["output_padding"] = _each(output_padding)
    convolve = (TRANSPOSED_CONVOLUTIONS if is_transposed else CONVOLUTIONS)[x.ndim - 3]
    return convolve(x, weight, *present(bias), groups=groups, name=None, **attrs)


def _pooled(rank: int, x: Variable, size: Any, stride: Any, padding: Any, **attrs: Any) -> Variable:
    window = {"pool_size": size, "pool_stride": stride or size, "pool_padding": padding}
    attrs |= {key: _each(value) for key, value in window.items()}
    return POOLINGS[rank - 1](x if x.ndim > rank + 1 else x[None], **attrs)


def _max_pool(rank: int, result: Result, x: Variable, *rest: Any) -> Variable:
    size, stride, padding, dilation, ceil_mode = rest
    return _pooled(rank, x, size, stride, padding, dilation=_each(dilation), ceil_mode=ceil_mode)


def _average_pool(rank: int, result: Result, x: Variable, *rest: Any) -> Variable:
    size, stride, padding, ceil_mode, counts_padding, *divisor = rest
    if any(divisor):
        raise ValueError("divisor_override is not supported")
    sides = zip(x.shape[-rank:], size * rank, strict=False)
    if not any(padding) and all(isinstance(side, int) and side <= k for side, k in sides):
        return _pooled(rank, x, -1, 1, 0, pool_type="avg", global_pooling=True)
    attrs = {"pool_type": "avg", "ceil_mode": ceil_mode, "exclusive": not counts_padding}
    return _pooled(rank, x, size, stride, padding, **attrs)


def _adaptive_pool(kind: str, rank: int, result: Result, x: Variable, _: Any) -> Any:
    """Bin i of `new` reaches from floor(i * old / new) to ceil((i + 1) * old / new)."""
    pairs = list(zip(x.shape[-rank:], result.shape[-rank:], strict=True))
    steps = [old // new for old, new in pairs]
    if all(new == 1 for _, new in pairs):
        y = _pooled(rank, x, -1, 1, 0, pool_type=kind, global_pooling=True)
    elif all(
        isinstance(k, int) and k * new == old for k, (old, new) in zip(steps, pairs, strict=True)
    ):
        y = _pooled(rank, x, steps, steps, 0, pool_type=kind)
    else:
        y = x
        for axis, (old, new) in enumerate(pairs, x.ndim - rank):
            y = moved_axis(_binned(kind, moved_axis(y, axis, -1), old, new), -1, axis)
    return y if kind == "avg" else [y]


def _binned(kind: str, x: Variable, old: Dim, new: Dim) -> Variable:
    bins = ops.iota(shape=(new, 1))
    starts, ends = bins * old // new, ((bins + 1) * old + new - 1) // new
    places = starts + ops.iota(shape=((old + new - 1) // new + 1,))
    values = ops.gather(x, ops.minimum(places, ends - 1), axis=-1)
    if kind == "max":
        return ops.reduce_first_max(values, dim=-1)
    total = ops.reduce_sum(ops.where(places < ends, values, 0), dim=-1)
    return total / reshaped(ends - starts, (new,)).astype(x.dtype)


def _max_pool_with_positions(rank: int, result: Result, x: Variable, *rest: Any) -> list[Variable]:
    """A position counts through the spatial axes of its channel."""
    size, stride, padding, dilation, _ = rest
    peaks = reshaped(_max_pool(rank, result, x, *rest), result.shape)
    axes = range(x.ndim - rank, x.ndim)
    paths = slides(x, axes, _each(size), _each(stride or size), _each(dilation), _each(padding))
    return [peaks, peak_indices(x, peaks, paths, axes.start)]


for _rank in (1, 2, 3):
    reads(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    reads(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_positions, _rank))
    reads(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    reads(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, "avg", _rank))
    reads(f"adaptive_max_pool{_rank}d")(partial(_adaptive_pool, "max", _rank))


def _resized(result: Result, x: Variable, scales: Any, **attrs: Any) -> Variable:
    """Given scales, PyTorch samples by them, and not by the ratio of the rounded sizes."""
    if scales and attrs["coordinates"] != "align_corners":
        return ops.resize(x, scales=scales, **attrs)
    return ops.resize(x, sizes=result.shape[2:], **attrs)


@reads("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(result: Result, x: Variable, _: Any, scales: Any) -> Variable:
    return _resized(result, x, scales, coordinates="asymmetric", rounding="floor")


@reads(" ".join(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))
def _nearest_exact(result: Result, x: Variable, _: Any, scales: Any) -> Variable:
    return _resized(result, x, scales, coordinates="half_pixel", rounding="round_prefer_ceil")


def _blended(result: Result, x: Variable, _: Any, aligns: bool, scales: Any, **attrs: Any) -> Any:
    coordinates = "align_corners" if aligns else "half_pixel"
    return _resized(result, x, scales, coordinates=coordinates, **attrs)


_linear, _cubic = partial(_blended, mode="linear"), partial(_blended, mode="cubic")
_SMOOTHED = {"antialias": True, "exclude_outside": True}
reads("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(_linear)
reads("upsample_bicubic2d.vec")(_cubic)
reads("_upsample_bilinear2d_aa.vec")(partial(_linear, **_SMOOTHED))
reads("_upsample_bicubic2d_aa.vec")(partial(_cubic, cubic_coefficient=-0.5, **_SMOOTHED))

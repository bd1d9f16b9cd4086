"""Resize, as a weighted sum of a few gathers along each axis in turn."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from graphdrop import ops
from graphdrop.ir.definition import as_variable
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.types import FLOAT64, INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.operators.node import Node, reads, supported
from graphdrop.onnx.operators.reductions import widened
from graphdrop.ops.checks import FLOATS, axes_of, common_dtype
from graphdrop.ops.shaping import reshaped

MAX_TAPS = 1024


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    # None if it is `new / old` and that depends on run-time sizes.
    scale: float | None

    def spread(self, line: Variable, rank: int) -> Variable:
        return reshaped(line, line.shape + (1,) * (rank - self.number - 1))


@reads("Resize")
def _resize(
    node: Node,
    x: Variable,
    roi: Variable | None = None,
    scales: Variable | None = None,
    sizes: Variable | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Variable:
    supported("mode", mode, "nearest", "linear", "cubic")
    chosen, transformation = axes_of(axes, x.ndim), coordinate_transformation_mode
    if sizes is not None and sizes.shape != (0,):
        resized = _to_sizes(x.shape, chosen, node.sizes(sizes), keep_aspect_ratio_policy)
    else:
        resized = _by_scales(x.shape, chosen, node.optional(scales) or [])
    crops = transformation == "tf_crop_and_resize"
    region = (crops and node.optional(roi)) or [0] * len(chosen) + [1] * len(chosen)
    if mode != "nearest":
        common_dtype(FLOATS, x)
    y, is_outside = x, []
    for axis, *span in zip(resized, region[: len(chosen)], region[len(chosen) :], strict=True):
        if axis.scale == 1 and span == [0, 1] and transformation != "tf_half_pixel_for_nn":
            continue
        source = _sources(axis, transformation, *span)
        if mode == "nearest":
            y = _picked(y, axis, _nearest(source, nearest_mode))
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _blended(widened(y), axis, source, cubic, bool(antialias), bool(exclude_outside))
        is_outside += [axis.spread((source < 0) | (source > axis.old - 1), x.ndim)] * crops
    for outside in is_outside:
        y = ops.where(outside, extrapolation_value, y)
    return y.astype(x.dtype)


def _by_scales(shape: Shape, axes: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    if len(scales) != len(axes) or min(scales, default=1) <= 0:
        raise ValueError(f"expected sizes, or {len(axes)} positive scales; got {scales}")
    # The nearest simple fraction, so that 10 * 0.7 is 7 as it is in float32.
    ratios = [Fraction(scale).limit_denominator(1 << 12) for scale in scales]
    ratios = [
        ratio if math.isclose(ratio, scale, rel_tol=2**-24) else Fraction(scale)
        for ratio, scale in zip(ratios, scales, strict=True)
    ]
    return [
        _Axis(axis, shape[axis], shape[axis] * ratio.numerator // ratio.denominator, float(ratio))
        for axis, ratio in zip(axes, ratios, strict=True)
    ]


def _to_sizes(shape: Shape, axes: Sequence[int], sizes: Sequence[Dim], policy: str) -> list[_Axis]:
    resized = [
        _Axis(axis, shape[axis], new, _ratio(new, shape[axis]))
        for axis, new in zip(axes, sizes, strict=True)
    ]
    allowed = ("stretch", "not_larger", "not_smaller")
    if supported("keep_aspect_ratio_policy", policy, *allowed) == "stretch":
        return resized
    scales = [axis.scale for axis in resized if axis.scale is not None]
    fixed = [(axis.number, axis.old) for axis in resized if isinstance(axis.old, int)]
    if min(len(scales), len(fixed)) < len(resized):
        raise ValueError(f"keep_aspect_ratio_policy={policy!r} needs axes of fixed size")
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [_Axis(number, old, math.floor(old * scale + 0.5), scale) for number, old in fixed]


def _ratio(new: Dim, old: Dim) -> float | None:
    if isinstance(new, int) and isinstance(old, int):
        return new / old
    times = new // old
    return times if isinstance(times, int) and times * old == new else None


def _sources(axis: _Axis, transformation: str, start: float, end: float) -> Variable:
    """Where each new position lies among the old ones."""
    at = ops.iota(shape=(axis.new,)).astype(FLOAT64)
    old, new = as_variable(axis.old, FLOAT64), as_variable(axis.new, FLOAT64)
    scale = new / old if axis.scale is None else as_variable(axis.scale, FLOAT64)
    formulas = {
        "half_pixel": lambda: (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric": lambda: (old - new / scale) / 2 + (at + 0.5) / scale - 0.5,
        "pytorch_half_pixel": lambda: ops.where(new > 1, (at + 0.5) / scale - 0.5, 0),
        "align_corners": lambda: ops.where(new > 1, at * (old - 1) / (new - 1), 0),
        "asymmetric": lambda: at / scale,
        "tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
        "tf_crop_and_resize": lambda: (
            (old - 1)
            * ops.where(new > 1, start + at * (end - start) / (new - 1), (start + end) / 2)
        ),
    }
    return formulas[supported("coordinate_transformation_mode", transformation, *formulas)]()


def _nearest(source: Variable, rounding: str) -> Variable:
    source = ops.floor(source * 2.0**30 + 0.5) * 2.0**-30  # 2.9999999999999996 stands for 3.
    formulas = {
        "round_prefer_floor": lambda: ops.ceil(source - 0.5),
        "round_prefer_ceil": lambda: ops.floor(source + 0.5),
        "floor": lambda: ops.floor(source),
        "ceil": lambda: ops.ceil(source),
    }
    return formulas[supported("nearest_mode", rounding, *formulas)]()


def _picked(x: Variable, axis: _Axis, position: Variable) -> Variable:
    index = ops.minimum(ops.maximum(position.astype(INT64), 0), axis.old - 1)
    return ops.gather(x, index, axis=axis.number)


def _blended(
    x: Variable,
    axis: _Axis,
    source: Variable,
    cubic: float | None,
    antialias: bool,
    exclude_outside: bool,
) -> Variable:
    """Linear interpolation or, given its coefficient, cubic. Antialiasing widens the filter."""
    if antialias and axis.scale is None:
        raise ValueError("antialias=1 needs a scale that does not depend on run-time sizes")
    narrowing = min(axis.scale or 1, 1) if antialias else 1
    reach = math.ceil((1 if cubic is None else 2) / narrowing)
    if 2 * reach > MAX_TAPS:
        raise ValueError(f"the antialiasing filter is over {MAX_TAPS} elements wide")
    taps = [ops.floor(source) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_filter(abs(tap - source) * narrowing, cubic) for tap in taps]
    if exclude_outside:
        is_inside = [(tap >= 0) & (tap < axis.old) for tap in taps]
        weights = [ops.where(*pair, 0) for pair in zip(is_inside, weights, strict=True)]
    total = functools.reduce(operator.add, weights)
    parts = [
        _picked(x, axis, tap) * axis.spread((weight / total).astype(x.dtype), x.ndim)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return functools.reduce(operator.add, parts)


def _filter(distance: Variable, a: float | None) -> Variable:
    if a is None:
        return ops.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))

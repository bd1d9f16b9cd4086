"""Resampling, as a weighted sum of a few gathers along each axis in turn."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from graphdrop.base.arguments import choice, flag, number, positive
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, require_at_least
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.sizes import minimum as smaller
from graphdrop.ir.types import FLOAT64, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, FLOATS, axes_of, common_dtype, shape_of, spliced
from graphdrop.ops.elementwise import ceil
from graphdrop.ops.indexing import gather, scatter_add
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.scalar import floor, maximum, minimum, where
from graphdrop.ops.primitives.slices import concat
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import as_variable

MAX_TAPS = 1024
CROPPING = "tf_crop_and_resize"


class ResizedAxis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    # None if it is `new / old` and that depends on run-time sizes.
    scale: float | None

    def spread(self, line: Variable, rank: int) -> Variable:
        return reshaped(line, line.shape + (1,) * (rank - self.number - 1))


def _resize_gradient(g: Variable, y: Variable, x: Variable, **attrs: Any) -> list[Variable] | None:
    """One scatter for all of an axis's taps. With one each, each would hold sums of its own."""
    if attrs["mode"] == "nearest" or attrs["coordinates"] == CROPPING:
        return None
    cubic = attrs["cubic_coefficient"] if attrs["mode"] == "cubic" else None
    g = widened(g)
    for axis, source in _passes(resized_axes(x, **attrs), attrs["coordinates"], attrs["roi"])[::-1]:
        taps = _taps(g, axis, source, cubic, attrs["antialias"], attrs["exclude_outside"])
        index, weights = (concat(*(each[None] for each in half), axis=0) for half in taps)
        terms = reshaped(g, spliced(g.shape, axis.number, 1, axis.new)) * weights
        g = scatter_add(terms, index, axis=axis.number, length=axis.old)
    return [g]


@op(grad=_resize_gradient, keeps_float16=True)
def resize(
    x: Variable,
    *,
    sizes: Shape | None = None,
    scales: float | tuple[float, ...] | None = None,
    axes: tuple[int, ...] | None = None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    aspect_ratio: str = "stretch",
    roi: tuple[float, ...] | None = None,
    extrapolation_value: float = 0.0,
) -> Variable:
    """`x` resampled to `sizes` or by `scales`, along `axes` or else all after the first two.

    `mode` is "nearest", "linear" or "cubic". The settings mean what those of ONNX's Resize do.
    """
    resized = resized_axes(x, sizes, scales, axes, aspect_ratio)
    is_nearest = choice("mode", mode, ("nearest", "linear", "cubic")) == "nearest"
    choice("coordinates", coordinates, list(_SOURCES))
    choice("rounding", rounding, list(_ROUNDINGS))
    cubic = number("cubic_coefficient", cubic_coefficient) if mode == "cubic" else None
    filtering = cubic, flag("antialias", antialias), flag("exclude_outside", exclude_outside)
    common_dtype(ANY if is_nearest else FLOATS, x)
    y = x if is_nearest else widened(x)
    is_outside = []
    for axis, source in _passes(resized, coordinates, roi):
        require_at_least(axis.old, smaller(axis.new, 1), "an empty axis has nothing to resample")
        if is_nearest:
            source = floor(source * 2.0**30 + 0.5) * 2.0**-30  # 2.9999999999999996 stands for 3.
            y = gather(y, _clamped(_ROUNDINGS[rounding](source), axis), axis=axis.number)
        else:
            taps = zip(*_taps(y, axis, source, *filtering), strict=True)
            parts = [gather(y, index, axis=axis.number) * weight for index, weight in taps]
            y = functools.reduce(operator.add, parts)
        if coordinates == CROPPING:
            is_outside.append(axis.spread((source < 0) | (source > axis.old - 1), x.ndim))
    for outside in is_outside:
        y = where(outside, number("extrapolation_value", extrapolation_value), y)
    return y.astype(x.dtype)


def resized_axes(
    x: Variable, sizes: Shape | None, scales: Any, axes: Any, aspect_ratio: str, **_: Any
) -> list[ResizedAxis]:
    """What `resize` does to each of its axes."""
    if (sizes is None) == (scales is None):
        raise ValueError("give either sizes or scales")
    if axes is None and x.ndim < 3:
        raise ShapeError("there is no axis after the batch and the channels; give axes")
    chosen = axes_of(range(2, x.ndim) if axes is None else axes, x.ndim)
    given: Any = scales if sizes is None else shape_of(sizes)
    given = given if isinstance(given, tuple) else (given,) * len(chosen)
    if len(given) != len(chosen):
        raise ShapeError(f"expected a size or scale for each of the axes {chosen}, got {given}")
    olds = [x.shape[axis] for axis in chosen]
    columns: list[tuple[int, Dim, Any]] = list(zip(chosen, olds, given, strict=True))
    choice("aspect_ratio", aspect_ratio, ("stretch", "not_larger", "not_smaller"))
    if sizes is None:
        return [
            ResizedAxis(a, old, scaled_size(old, s), float(ratio_of(s))) for a, old, s in columns
        ]
    resized = [ResizedAxis(axis, old, new, _scale(new, old)) for axis, old, new in columns]
    return resized if aspect_ratio == "stretch" else _in_proportion(resized, aspect_ratio)


def ratio_of(value: float) -> Fraction:
    """The simple fraction that a float32 stands for, so that 10 * 0.7 is 7 as it is there."""
    simple = Fraction(value).limit_denominator(1 << 12)
    return simple if math.isclose(simple, value, rel_tol=2**-24) else Fraction(value)


def scaled_size(size: Dim, scale: float) -> Dim:
    """`size * scale`, rounded down."""
    ratio = ratio_of(positive("a scale", scale))
    return size * ratio.numerator // ratio.denominator


def _scale(new: Dim, old: Dim) -> float | None:
    if isinstance(new, int) and isinstance(old, int):
        return new / old if old else 1
    times = new // old if old != 0 else None
    return times if isinstance(times, int) and times * old == new else None


def _in_proportion(resized: Sequence[ResizedAxis], policy: str) -> list[ResizedAxis]:
    scales = [axis.scale for axis in resized if axis.scale is not None]
    fixed = [(axis.number, axis.old) for axis in resized if not isinstance(axis.old, Size)]
    if min(len(scales), len(fixed)) < len(resized):
        raise ShapeError(f"aspect_ratio={policy!r} needs axes of fixed size")
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [ResizedAxis(axis, old, math.floor(old * scale + 0.5), scale) for axis, old in fixed]


def regions(roi: Any, count: int, coordinates: str) -> list[tuple[float, float]]:
    """Where each axis starts and ends, as fractions of its length."""
    if roi is None:
        return [(0, 1)] * count
    if coordinates != CROPPING or not isinstance(roi, tuple) or len(roi) != 2 * count:
        raise ValueError(
            f"roi is {count} starts and then {count} ends, for {CROPPING!r}; got {roi}"
        )
    bounds = [number("roi", bound) for bound in roi]
    return list(zip(bounds[:count], bounds[count:], strict=True))


def _passes(
    resized: Sequence[ResizedAxis], coordinates: str, roi: Any
) -> list[tuple[ResizedAxis, Variable]]:
    """The axes that change, in order, each with where its new positions lie."""
    spans = regions(roi, len(resized), coordinates)
    return [
        (axis, _sources(axis, coordinates, region))
        for axis, region in sorted(zip(resized, spans, strict=True), key=lambda a: _priority(a[0]))
        if axis.scale != 1 or region != (0, 1) or coordinates == "tf_half_pixel_for_nn"
    ]


def _priority(axis: ResizedAxis) -> int:
    """A gather along the last axis costs the most, so it is done while the tensor is smallest."""
    return -axis.number if axis.scale is None or axis.scale > 1 else axis.number


# Where each new position `at` lies among the old ones.
_SOURCES: dict[str, Callable[..., Variable]] = {
    "half_pixel": lambda at, scale, **_: (at + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda at, scale, old, new, **_: (
        (old - new / scale) / 2 + (at + 0.5) / scale - 0.5
    ),
    "pytorch_half_pixel": lambda at, scale, new, **_: where(new > 1, (at + 0.5) / scale - 0.5, 0),
    "align_corners": lambda at, old, new, **_: where(new > 1, at * (old - 1) / (new - 1), 0),
    "asymmetric": lambda at, scale, **_: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, **_: (at + 0.5) / scale,
    CROPPING: lambda at, old, new, start, end, **_: (
        (old - 1) * where(new > 1, start + at * (end - start) / (new - 1), (start + end) / 2)
    ),
}
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda source: ceil(source - 0.5),
    "round_prefer_ceil": lambda source: floor(source + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def _sources(axis: ResizedAxis, coordinates: str, region: tuple[float, float]) -> Variable:
    at, (start, end) = iota(shape=(axis.new,)).astype(FLOAT64), region
    old, new = as_variable(axis.old, FLOAT64), as_variable(axis.new, FLOAT64)
    scale = new / old if axis.scale is None else as_variable(axis.scale, FLOAT64)
    return _SOURCES[coordinates](at, scale=scale, old=old, new=new, start=start, end=end)


def _clamped(position: Variable, axis: ResizedAxis) -> Variable:
    return minimum(maximum(position.astype(INT64), 0), axis.old - 1)


def _taps(
    x: Variable,
    axis: ResizedAxis,
    source: Variable,
    cubic: float | None,
    antialias: bool,
    exclude_outside: bool,
) -> tuple[list[Variable], list[Variable]]:
    """Indices and weights: linear or, given a coefficient, cubic. Antialiasing takes more."""
    if antialias and axis.scale is None:
        raise ValueError("antialias needs a scale that does not depend on run-time sizes")
    narrowing = min(axis.scale or 1, 1) if antialias else 1
    reach = math.ceil((1 if cubic is None else 2) / narrowing)
    if 2 * reach > MAX_TAPS:
        raise ValueError(f"the antialiasing filter is over {MAX_TAPS} elements wide")
    taps = [floor(source) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_filter(abs(tap - source) * narrowing, cubic) for tap in taps]
    if exclude_outside:
        is_inside = [(tap >= 0) & (tap < axis.old) for tap in taps]
        weights = [where(*pair, 0) for pair in zip(is_inside, weights, strict=True)]
    total = functools.reduce(operator.add, weights)
    shares = [axis.spread((weight / total).astype(x.dtype), x.ndim) for weight in weights]
    return [_clamped(tap, axis) for tap in taps], shares


def _filter(distance: Variable, a: float | None) -> Variable:
    """The triangle, or Keys's cubic."""
    if a is None:
        return maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return where(distance <= 1, near, where(distance < 2, far, 0))

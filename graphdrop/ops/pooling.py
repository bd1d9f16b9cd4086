"""The largest or the mean entry of each window."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphdrop.base.arguments import choice, flag
from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Dim, product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, common_dtype, spliced
from graphdrop.ops.elementwise import isnan
from graphdrop.ops.padding import padded
from graphdrop.ops.primitives.reductions import reduce_min, reduce_sum
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.sources import fill_constant, iota
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.reductions import reduce_first_max, reduce_mean
from graphdrop.ops.sliding import (
    FORMATS,
    Padding,
    PerAxis,
    Slide,
    margins,
    slides,
    spatial_axes,
    windowed,
)


def _pooling(rank: int) -> OpDef:
    def formula(
        x: Variable,
        *,
        pool_size: PerAxis = -1,
        pool_type: str = "max",
        pool_stride: PerAxis = 1,
        pool_padding: Padding = 0,
        global_pooling: bool = False,
        ceil_mode: bool = False,
        exclusive: bool = True,
        data_format: str = FORMATS[rank][0],
        dilation: PerAxis = 1,
    ) -> Variable:
        """Each window's "max" or "avg". An `exclusive` average does not count the padding."""
        common_dtype(FLOATS, x)
        axes = spatial_axes(x, data_format, rank)
        is_max = choice("pool_type", pool_type, ("max", "avg")) == "max"
        if flag("global_pooling", global_pooling):
            return (reduce_first_max if is_max else reduce_mean)(x, dim=axes, keep_dim=True)
        if pool_size == -1:
            raise ValueError("give a pool_size, or global_pooling=True")
        declared = paths = slides(x, axes, pool_size, pool_stride, dilation, pool_padding)
        for path in () if isinstance(pool_padding, str) else declared:
            if (widest := max(_fixed(path.before), _fixed(path.after))) >= path.span:
                raise ValueError(f"a padding of {widest} would fill a whole window of {path.span}")
        if flag("ceil_mode", ceil_mode) and "SAME" not in str(pool_padding).upper():
            paths = [_rounded_up(path) for path in declared]
        if is_max:
            return _each_window(reduce_first_max, x, paths, -math.inf)
        counted = [] if flag("exclusive", exclusive) else declared
        return _each_window(reduce_sum, x, paths) / _window_counts(x, paths, counted)

    return OpDef(f"pool{rank}d", formula, is_homogeneous=True)


def _fixed(margin: object) -> int:
    assert isinstance(margin, int)
    return margin


def _rounded_up(path: Slide) -> Slide:
    """With room for a last, partial window, unless that would start past the input."""
    return path._replace(after=min(_fixed(path.after) + path.stride, path.span) - 1)


def _each_window(
    reduction: OpDef, x: Variable, paths: Sequence[Slide], pad_value: float = 0
) -> Variable:
    if not all(_is_tiling(path, x.shape[path.axis]) for path in paths):
        sizes = [path.size for path in paths]
        paths = [_trimmed(path, x.shape[path.axis]) for path in paths]
        # A large window goes axis by axis. From the last, so that the first peak stays the first.
        is_large = math.prod(sizes) >= 2 * sum(sizes)
        for part in [[path] for path in reversed(paths)] if is_large else [paths]:
            x = reduction(windowed(x, part, pad_value), dim=range(-len(part), 0))
        return x
    # Tiles are a reshape, and so is their gradient, where that of windows has to be summed.
    x = padded(x, margins(paths), pad_value)
    covered, tiled = [slice(None)] * x.ndim, x.shape
    for path in reversed(paths):
        count = x.shape[path.axis] // path.size
        if x.shape[path.axis] % path.size:
            covered[path.axis] = slice(count * path.size)
        tiled = spliced(tiled, path.axis, count, path.size)
    within = [path.axis + i for i, path in enumerate(paths, 1)]
    return reduction(reshaped(x[tuple(covered)], tiled), dim=within)


def _trimmed(path: Slide, length: Dim) -> Slide:
    """Without the taps that fall on padding in every window, but for one if that is all."""
    if not isinstance(length, int) or not isinstance(path.before + path.after, int):
        return path
    before, after = _fixed(path.before), _fixed(path.after)
    last_start = (before + length + after - path.span) // path.stride * path.stride
    early = min(max(before - last_start, 0) // path.dilation, path.size - 1)
    late = min(max(path.span - before - length, 0) // path.dilation, path.size - 1 - early)
    if last_start < 0:
        return path
    return path._replace(
        size=path.size - early - late,
        before=before - early * path.dilation,
        after=after - late * path.dilation,
    )


def _is_tiling(path: Slide, length: Dim) -> bool:
    """Whether there is a fixed number of windows, each starting where the last one ended."""
    is_fixed = isinstance(length, int) and length >= path.size
    return is_fixed and path.span == path.size == path.stride


def _window_counts(x: Variable, paths: Sequence[Slide], counted: Sequence[Slide]) -> Variable | int:
    """How many entries of each window are in `x`, or in the padding that is `counted`."""
    extra = margins(counted)
    uncounted = []
    for path in paths:
        before, after = extra.get(path.axis, (0, 0))
        uncounted.append(path._replace(before=path.before - before, after=path.after - after))
    if all(path.before == path.after == 0 for path in uncounted):
        return math.prod(path.size for path in paths)
    outline = [size if axis in margins(paths) else 1 for axis, size in enumerate(x.shape)]
    ones = fill_constant(shape=outline, dtype=x.dtype.name, value=1)
    return _each_window(reduce_sum, padded(ones, extra, 1), uncounted)


def peak_indices(x: Variable, peaks: Variable, paths: Sequence[Slide], start: int) -> Variable:
    """Where each window's peak or NaN first appears, with the axes from `start` on flattened."""
    rank, outline, past_any = len(paths), (1,) * start + x.shape[start:], 1 << 62
    roomy = [path._replace(after=path.after + path.stride - 1) for path in paths]  # For ceil_mode.
    real = (..., *map(slice, peaks.shape[-rank:]), *[slice(None)] * rank)
    indices = reshaped(iota(shape=(product(outline),)), outline)
    values, indices = windowed(x, roomy)[real], windowed(indices, roomy, past_any)[real]
    is_peak = (values == peaks[(..., *[None] * rank)]) | isnan(values)
    return reduce_min(where(is_peak, indices, past_any), dim=range(-rank, 0))


POOLINGS = pool1d, pool2d, pool3d = _pooling(1), _pooling(2), _pooling(3)

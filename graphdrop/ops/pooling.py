"""The largest or the mean entry of each window."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphdrop.ir.definition import OpDef
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, choice, common_dtype, flag
from graphdrop.ops.creation import fill_constant
from graphdrop.ops.padding import padded
from graphdrop.ops.reductions import reduce_first_max, reduce_mean, reduce_sum
from graphdrop.ops.sliding import (
    FORMATS,
    Padding,
    PerAxis,
    Slide,
    channel_axis,
    margins,
    slides,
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
        axes = [axis for axis in range(1, rank + 2) if axis != channel_axis(x, data_format, rank)]
        is_max = choice("pool_type", pool_type, ("max", "avg")) == "max"
        if flag("global_pooling", global_pooling):
            return (reduce_first_max if is_max else reduce_mean)(x, dim=axes, keep_dim=True)
        if pool_size == -1:
            raise ValueError("give a pool_size, or global_pooling=True")
        declared = paths = slides(x, axes, pool_size, pool_stride, dilation, pool_padding)
        if not isinstance(pool_padding, str):
            _check_padding(declared)
        if flag("ceil_mode", ceil_mode) and "SAME" not in str(pool_padding).upper():
            paths = [_rounded_up(path) for path in declared]
        if is_max:
            return reduce_first_max(windowed(x, paths, -math.inf), dim=range(-rank, 0))
        counted = [] if flag("exclusive", exclusive) else declared
        return _window_sums(x, paths) / _window_counts(x, paths, counted)

    return OpDef(f"pool{rank}d", formula, is_homogeneous=True)


def _check_padding(paths: Sequence[Slide]) -> None:
    for path in paths:
        if (widest := max(_fixed(path.before), _fixed(path.after))) >= path.span:
            raise ValueError(f"a padding of {widest} would fill a whole window of {path.span}")


def _fixed(margin: object) -> int:
    assert isinstance(margin, int)
    return margin


def _rounded_up(path: Slide) -> Slide:
    """With room for a last, partial window, unless that would start past the input."""
    return path._replace(after=min(_fixed(path.after) + path.stride, path.span) - 1)


def _window_sums(x: Variable, paths: Sequence[Slide]) -> Variable:
    return reduce_sum(windowed(x, paths), dim=range(-len(paths), 0))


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
    return _window_sums(padded(ones, extra, 1), uncounted)


pool1d, pool2d, pool3d = _pooling(1), _pooling(2), _pooling(3)

"""Making and rearranging tensors, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import flag, integer, number
from graphdrop.base.errors import ShapeError, located
from graphdrop.ir.scope import current_origin
from graphdrop.ir.sizes import Dim, floor_divide, product
from graphdrop.ir.types import FLOAT16, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.layers import declarations
from graphdrop.layers.building import activated, layer, no_outputs, placeholders, without_unit_axis
from graphdrop.ops.checks import axes_of, axis_of
from graphdrop.ops.primitives.slices import Bounds
from graphdrop.ops.promotion import finite_in_float16


def data(
    name: str,
    shape: Sequence[Dim | str | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: None = None,
    stop_gradient: bool = True,
) -> Variable:
    """`graphdrop.data`, with the batch's axis put first unless a size is None or -1 already.

    `type` and `stop_gradient` only hold their places: any input has a gradient if asked.
    """
    placeholders(stop_gradient=stop_gradient)
    is_fixed = isinstance(shape, list | tuple) and None not in shape and -1 not in shape
    if flag("append_batch_size", append_batch_size) and is_fixed:
        shape = [None, *shape]
    return declarations.data(name, shape, dtype, lod_level)


def fill_constant(
    shape: Sequence[Dim],
    dtype: Any,
    value: float | Dim,
    force_cpu: bool = False,
    out: None = None,
    name: str | None = None,
) -> Variable:
    """`value` in every position. Sizes, and the value, may be taken from a Variable's shape."""
    placeholders(force_cpu=force_cpu)
    no_outputs(out=out)
    return ops.fill_constant(shape=shape, dtype=as_dtype(dtype).name, value=value, name=name)


def zeros_like(x: Variable, out: None = None, name: str | None = None) -> Variable:
    """Zeros of `x`'s shape and dtype."""
    with layer("zeros_like", x):
        return fill_constant(x.shape, x.dtype, 0, out=out, name=name)


def ones_like(x: Variable, out: None = None, name: str | None = None) -> Variable:
    """Ones of `x`'s shape and dtype."""
    with layer("ones_like", x):
        return fill_constant(x.shape, x.dtype, 1, out=out, name=name)


def sequence_mask(
    x: Variable, maxlen: Dim | None = None, dtype: Any = "int64", name: str | None = None
) -> Variable:
    """A new last axis of `maxlen`, with 1 before each of the lengths `x` and 0 from there on."""
    with layer("sequence_mask", x):
        if maxlen is None or isinstance(maxlen, Variable):
            raise TypeError(
                "maxlen cannot follow from values; give a size, such as padded.shape[1]"
            )
        return ops.cast(arange(maxlen) < x[..., None], dtype=as_dtype(dtype).name, name=name)


def reshape(
    x: Variable,
    shape: Sequence[Dim],
    actual_shape: None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """`x` under another shape, in which 0 copies that axis's size and one -1 takes the rest.

    `inplace` only holds its place, since a reshape copies nothing.
    """
    with layer("reshape", x):
        placeholders(inplace=inplace)
        if actual_shape is not None or isinstance(shape, Variable):
            raise TypeError("a shape cannot follow from values; give sizes, such as other.shape")
        if not isinstance(shape, Iterable):
            raise TypeError(f"the shape must be a list of sizes, got {shape!r}")
        new = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(shape)]
        if _has_inferred_size(new):
            # Sizes on both sides cancel first, which keeps the result simple, and right when empty.
            before, after = Counter(x.shape), Counter(size for size in new if size != -1)
            new[new.index(-1)] = floor_divide(
                product((before - after).elements()), product((after - before).elements())
            )
        return activated(partial(ops.reshape, x, shape=new), act, name)


def _has_inferred_size(sizes: Sequence[Dim]) -> bool:
    if sizes.count(-1) > 1:
        raise ShapeError(f"only one size may be -1, got {list(sizes)}")
    return -1 in sizes


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix whose rows span the axes before `axis`."""
    with layer("flatten", x):
        axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
        return ops.reshape(x, shape=(product(x.shape[:axis]), product(x.shape[axis:])), name=name)


def squeeze(input: Variable, axes: Sequence[int] = (), name: str | None = None) -> Variable:
    """`input` without `axes`, which must have size 1; by default, all those declared as 1."""
    with layer("squeeze", input):
        shape = input.shape
        gone = axes_of(axes, input.ndim) or [axis for axis, size in enumerate(shape) if size == 1]
        for axis in gone:
            if isinstance(shape[axis], int) and shape[axis] != 1:
                raise ShapeError(f"axis {axis} of {input!r} does not have size 1")
        kept = [size for axis, size in enumerate(shape) if axis not in gone]
        return ops.reshape(input, shape=kept, name=name)


def unsqueeze(input: Variable, axes: int | Sequence[int], name: str | None = None) -> Variable:
    """`input` with a new axis of size 1 at each of `axes` in turn."""
    with layer("unsqueeze", input):
        shape = list(input.shape)
        for axis in axes if isinstance(axes, Sequence) else [axes]:
            shape.insert(axis_of(axis, len(shape) + 1), 1)
        return ops.reshape(input, shape=shape, name=name)


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """`x` with its axes in the order `perm`."""
    return ops.transpose(x, perm=perm, name=name)


def broadcast_to(x: Variable, shape: Sequence[Dim], name: str | None = None) -> Variable:
    """`x` repeated to fill `shape`."""
    return ops.broadcast_to(x, shape=shape, name=name)


def tile(x: Variable, repeat_times: Sequence[Dim], name: str | None = None) -> Variable:
    """`numpy.tile`: copies of `x` side by side, `repeat_times` along each of the last axes."""
    with layer("tile", x):
        extra = len(repeat_times) - x.ndim
        x = unsqueeze(x, [0] * extra) if extra > 0 else x
        return ops.tile(x, repeats=[1] * -extra + list(repeat_times), name=name)


def slice(
    input: Variable, axes: Sequence[int], starts: Bounds, ends: Bounds, name: str | None = None
) -> Variable:
    """`input[start:end]` on each of `axes`."""
    return ops.slice(input, axes=axes, starts=starts, ends=ends, name=name)


def strided_slice(
    input: Variable,
    axes: Sequence[int],
    starts: Bounds,
    ends: Bounds,
    strides: Sequence[int],
    name: str | None = None,
) -> Variable:
    """`input[start:end:stride]` on each of `axes`."""
    return ops.slice(input, axes=axes, starts=starts, ends=ends, strides=strides, name=name)


def concat(input: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    """The tensors of `input`, end to end along `axis`."""
    return ops.concat(*_parts("concat", input), axis=axis, name=name)


def _parts(kind: str, parts: Sequence[Variable]) -> Sequence[Variable]:
    if isinstance(parts, Variable) or not parts:
        reason = f"{kind} takes a list of one or more Variables, got {parts!r}"
        raise located(TypeError(reason), current_origin().location)
    return parts


def gather(
    input: Variable,
    index: Variable,
    overwrite: bool = True,
    *,
    axis: int | None = None,
    name: str | None = None,
) -> Variable:
    """The rows of `input` at `index`, a vector or column; or with `axis`, what `numpy.take` gives.

    An index out of range fails the run. The gradients of a row that is read twice always add up,
    so `overwrite` only holds its place.
    """
    with layer("gather", input, index):
        if not isinstance(overwrite, bool):
            raise TypeError(f"got {overwrite!r} in the place of overwrite; pass axis= by keyword")
        if axis is None and index.ndim == 2:
            index = without_unit_axis(index)
        return ops.gather(input, index, axis=axis or 0, name=name)


def pad(
    x: Variable,
    paddings: Sequence[Dim],
    pad_value: float = 0.0,
    name: str | None = None,
    *,
    mode: str = "constant",
) -> Variable:
    """`x` grown by `paddings`: the positions to add before and after each axis in turn.

    They hold `pad_value` or, by `mode`, what NumPy's "edge", "reflect" or "wrap" puts there.
    """
    with layer("pad", x):
        if x.dtype == FLOAT16:
            pad_value = finite_in_float16(number("pad_value", pad_value))
        return ops.pad(x, paddings=paddings, pad_value=pad_value, mode=mode, name=name)


def split(
    input: Variable, num_or_sections: int | Sequence[Dim], dim: int = -1, name: str | None = None
) -> list[Variable]:
    """That many equal parts along `dim`, or parts of those sizes, where one -1 takes the rest.

    `name` goes to the first.
    """
    with layer("split", input):
        axis = axis_of(dim, input.ndim)
        length = input.shape[axis]
        if isinstance(num_or_sections, Sequence):
            sizes = list(num_or_sections)
            if _has_inferred_size(sizes):
                sizes[sizes.index(-1)] = length - sum(size for size in sizes if size != -1)
        else:
            sizes = [length // integer("num_or_sections", num_or_sections, 1)] * num_or_sections
        return list(ops.split.apply(input, sections=sizes, axis=axis, name=name))


def stack(x: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    """The tensors of `x`, which have one shape, side by side along a new `axis`."""
    with layer("stack", *_parts("stack", x)):
        return ops.concat(*(unsqueeze(part, axis) for part in x), axis=axis, name=name)


def arange(
    start: Dim, end: Dim | None = None, step: int = 1, dtype: Any = "int64", name: str | None = None
) -> Variable:
    """The integers of `range(start, end, step)`, whose bounds may be run-time sizes."""
    with layer("arange"):
        start, end = (0, start) if end is None else (start, end)
        return ops.arange(start=start, end=end, step=step, dtype=as_dtype(dtype).name, name=name)

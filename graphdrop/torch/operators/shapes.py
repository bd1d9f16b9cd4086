"""Operators that make tensors, or move their elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import ops
from graphdrop.ir.sizes import Dim, Size, is_nonnegative
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import along, spliced
from graphdrop.ops.padding import padded_or_cropped
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.torch.operators.table import Result, reads, stretched

# How PyTorch writes the open end of a slice.
_END = 2**62


@reads("alias clone _to_copy lift_fresh_copy prims::convert_element_type")
def _same(result: Result, x: Variable, *_: Any) -> Variable:
    return result.wrapped(x)


@reads("detach")
def _detach(result: Result, x: Variable) -> Variable:
    return ops.stop_gradient(x) if x.dtype.kind == "f" else x


@reads("view.default _unsafe_view squeeze unsqueeze")
def _reshape(result: Result, x: Variable, *_: Any) -> Variable:
    if x.producer and x.producer.definition is ops.reshape:
        x = x.producer.inputs[0]
    return reshaped(x, result.shape)


@reads("expand")
def _expand(result: Result, x: Variable, *_: Any, implicit: bool) -> Variable:
    return stretched(x, result.shape)


@reads("permute")
def _permute(result: Result, x: Variable, order: Sequence[int]) -> Variable:
    return ops.transpose(x, perm=[axis % x.ndim for axis in order]) if x.ndim > 1 else x


@reads("empty empty_like empty_strided empty_permuted new_empty_strided")
def _empty(result: Result, *_: Any) -> Variable:
    return result.filled(0)


@reads("full full_like scalar_tensor fill")
def _full(result: Result, *args: Any) -> Variable:
    return result.filled(args[-1])


@reads("copy")
def _copy(result: Result, target: Variable, source: Variable, *_: Any) -> Variable:
    return result.filled(source)


@reads("arange.start_step")
def _arange(result: Result, start: Any, end: Any, step: Any) -> Variable:
    if isinstance(step, int) and all(isinstance(bound, int | Size) for bound in (start, end)):
        return ops.arange(start=start, end=start + result.shape[0] * step, step=step)
    return ops.add(ops.iota(shape=result.shape).astype(FLOAT64) * step, start)


@reads("cat")
def _cat(result: Result, parts: Sequence[Variable], axis: int) -> Variable:
    """A tensor of shape [0] may stand beside those of any rank."""
    parts = [part.astype(result.dtype) for part in parts if part.shape != (0,)]
    if len(parts) < 2:
        return parts[0] if parts else result.filled(0)
    return ops.concat(*parts, axis=axis)


@reads("stack")
def _stack(result: Result, parts: Sequence[Variable], axis: int) -> Variable:
    """PyTorch would join them along an axis that they have, which may be the batch's."""
    shape = spliced(result.shape, axis % len(result.shape), 1)
    return _cat(result, [reshaped(part, shape) for part in parts], axis)


def _slicing(x: Variable, axis: int, start: Any, end: Any, step: int) -> dict[str, Any]:
    def bound(given: Any) -> Any:
        """Our bounds that are run-time sizes count from the front."""
        is_negative = isinstance(given, Size) and is_nonnegative(-given)
        return x.shape[axis] + given if is_negative else given

    end = None if isinstance(end, int) and end >= _END else end
    strides = None if step == 1 else [step]
    return {"axes": [axis], "starts": [bound(start)], "ends": [bound(end)], "strides": strides}


@reads("slice")
def _slice(result: Result, x: Variable, *slicing: Any) -> Variable:
    return x if result.shape == x.shape else ops.slice(x, **_slicing(x, *slicing))


@reads("slice_scatter")
def _slice_scatter(result: Result, x: Variable, part: Variable, *given: Any) -> Variable:
    if part.shape == x.shape:
        return part
    slicing = _slicing(x, *given)
    is_inside = ops.fill_constant(shape=part.shape, dtype="bool", value=True)
    is_inside, part = (ops.unslice(y, shape=x.shape, **slicing) for y in (is_inside, part))
    return ops.where(is_inside, part.astype(x.dtype), x)


@reads("select")
def _select(result: Result, x: Variable, axis: int, index: Any) -> Variable:
    return x[along(axis % x.ndim, index)]


@reads("split_with_sizes")
def _split(result: Result, x: Variable, sections: Sequence[Dim], axis: int) -> Sequence[Variable]:
    return ops.split.apply(x, sections=sections, axis=axis)


@reads("flip")
def _flip(result: Result, x: Variable, axes: Sequence[int]) -> Variable:
    ends = [None] * len(axes)
    return (
        ops.slice(x, axes=axes, starts=ends, ends=ends, strides=[-1] * len(axes)) if x.ndim else x
    )


@reads("repeat")
def _repeat(result: Result, x: Variable, repeats: Sequence[Dim]) -> Variable:
    return ops.tile(reshaped(x, (1,) * (len(repeats) - x.ndim) + x.shape), repeats=repeats)


@reads("unfold")
def _unfold(result: Result, x: Variable, axis: int, size: int, step: int) -> Variable:
    return ops.windows(x, axis=axis, size=size, stride=step)


@reads("diagonal.default")
def _diagonal(result: Result, x: Variable, offset: int, first: int, second: int) -> Variable:
    first, second = first % x.ndim, second % x.ndim
    x = moved_axis(moved_axis(x, first, -1), second - (second > first), -1)
    columns = x.shape[-1]
    start = offset if offset >= 0 else -offset * columns
    flat = reshaped(x, spliced(x.shape[:-1], x.ndim - 2, x.shape[-2] * columns))
    return ops.gather(flat, ops.iota(shape=result.shape[-1:]) * (columns + 1) + start, axis=-1)


def _margins(x: Variable, amounts: Sequence[Dim]) -> dict[int, tuple[Dim, Dim]]:
    """PyTorch lists them from the last axis."""
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    return {x.ndim - 1 - position: pair for position, pair in enumerate(pairs)}


@reads("constant_pad_nd")
def _constant_pad(result: Result, x: Variable, amounts: Sequence[Dim], value: float) -> Variable:
    return padded_or_cropped(x, _margins(x, amounts), pad_value=value)


@reads("pad")
def _pad(result: Result, x: Variable, amounts: Sequence[Dim], mode: str, value: Any) -> Variable:
    if mode == "constant":
        return _constant_pad(result, x, amounts, value or 0)
    modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return padded_or_cropped(x, _margins(x, amounts), mode=modes[mode])

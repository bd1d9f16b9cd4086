"""Operators that rearrange, cut or pad a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop import layers, ops
from graphdrop.ir.sizes import (
    Dim,
    Shape,
    Size,
    ceil_divide,
    is_nonnegative,
    maximum,
    minimum,
    symbols_in,
)
from graphdrop.ir.types import INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.evaluation import NotKnownError, is_unknown
from graphdrop.onnx.importer.operators.node import (
    InvalidNodeError,
    Node,
    filled,
    positions,
    reads,
    supported,
)
from graphdrop.ops.checks import along, axes_of, axis_of, broadcast
from graphdrop.ops.padding import MODES, padded_or_cropped
from graphdrop.ops.primitives.views import reshaped


@reads("Identity")
def _identity(node: Node, x: Variable) -> Variable:
    return x


@reads("Reshape")
def _reshape(node: Node, x: Variable, shape: Variable, *, allowzero: int = 0) -> Variable:
    sizes = node.sizes(shape)
    if allowzero and 0 in sizes:
        return ops.reshape(x, shape=sizes)
    return layers.reshape(x, sizes)


@reads("Flatten")
def _flatten(node: Node, x: Variable, *, axis: int = 1) -> Variable:
    return layers.flatten(x, axis)


@reads("Squeeze")
def _squeeze(node: Node, x: Variable, axes: Variable | None = None) -> Variable:
    chosen = node.optional(axes)
    if chosen is None and any(isinstance(size, Size) for size in x.shape):
        return ops.squeeze_all(x)
    return x if chosen == [] else layers.squeeze(x, chosen or ())


@reads("Unsqueeze")
def _unsqueeze(node: Node, x: Variable, axes: Variable) -> Variable:
    added = node.numbers(axes)
    return layers.unsqueeze(x, sorted(axes_of(added, x.ndim + len(added))))


@reads("Transpose")
def _transpose(node: Node, x: Variable, *, perm: list[int] | None = None) -> Variable:
    if perm is not None and len(perm) != x.ndim:
        raise InvalidNodeError(f"perm must list each of the {x.ndim} axes, got {perm}")
    return x.T if perm is None else ops.transpose(x, perm=perm)


@reads("Expand")
def _expand(node: Node, x: Variable, shape: Variable) -> Variable:
    # The target's run-time sizes win: where x has another, which may be fed as 1, it is not idle.
    target, value = broadcast(tuple(node.sizes(shape)), x.shape), node.scalar(x)
    if value is not None:
        return filled(target, x.dtype, value)
    return x if target == x.shape else ops.broadcast_to(x, shape=target)


@reads("Tile")
def _tile(node: Node, x: Variable, repeats: Variable) -> Variable:
    return ops.tile(x, repeats=node.sizes(repeats))


@reads("Concat")
def _concat(node: Node, *parts: Variable, axis: int) -> Variable:
    return ops.concat(*parts, axis=axis)


@reads("Split")
def _split(
    node: Node,
    x: Variable,
    split: Variable | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Sequence[Variable]:
    count, total = len(node.is_read), x.shape[axis_of(axis, x.ndim)]
    supported("num_outputs", num_outputs, None, count)
    if split is not None:
        return ops.split.apply(x, sections=node.sizes(split), axis=axis)
    each = ceil_divide(total, count)
    return ops.split.apply(
        x, sections=[each] * (count - 1) + [total - each * (count - 1)], axis=axis
    )


@reads("Slice")
def _slice(
    node: Node,
    x: Variable,
    starts: Variable,
    ends: Variable,
    axes: Variable | None = None,
    steps: Variable | None = None,
) -> Variable:
    try:
        firsts, lasts = node.sizes(starts), node.sizes(ends)
    except NotKnownError:  # They may follow a Loop's counter.
        firsts, lasts = (node.counting(bounds).tolist() for bounds in (starts, ends))
    chosen = axes_of(node.optional(axes) or range(len(firsts)), x.ndim)
    strides = node.optional(steps) or [1] * len(firsts)
    for i, axis in enumerate(chosen):
        if is_unknown((firsts[i], lasts[i])):
            x = _moving_window(x, axis, starts[i], lasts[i] - firsts[i], strides[i])
            firsts[i], lasts[i], strides[i] = 0, x.shape[axis], 1
        elif strides[i] < 0 and not (isinstance(lasts[i], int) or is_nonnegative(lasts[i])):
            # The end may turn out to lie before the front, which only a forward slice can say.
            x = x[along(axis, slice(None, None, -1))]
            firsts[i] = _mirrored(firsts[i], x.shape[axis], 0)
            lasts[i], strides[i] = _mirrored(lasts[i], x.shape[axis], -1), -strides[i]
    spans = zip(chosen, firsts, lasts, strides, strict=True)
    bounds = [_python_bounds(x.shape[axis], start, end, step) for axis, start, end, step in spans]
    return ops.slice(
        x,
        axes=chosen,
        starts=[start for start, _ in bounds],
        ends=[end for _, end in bounds],
        strides=None if set(strides) == {1} else strides,
    )


def _moving_window(x: Variable, axis: int, start: Variable, width: Dim, step: int) -> Variable:
    if is_unknown(width) or step != 1 or not is_nonnegative(width):
        raise ValueError("a slice that moves from turn to turn must keep its length")
    return x[along(axis, start.astype(INT64) + ops.iota(shape=(width,)))]


def _mirrored(bound: Dim, size: Dim, lowest: int) -> Dim:
    """A backward slice's bound, of either sign, as a position on the reversed axis."""
    from_front = bound + size * minimum(maximum(-bound, 0), 1)
    return maximum(size - 1 - maximum(from_front, lowest), 0)


def _python_bounds(size: Dim, start: Dim, end: Dim, step: int) -> Sequence[Dim | None]:
    """Exporters write the largest integer for an open end, and may count a Size from the back."""

    def is_huge(bound: Dim, sign: int) -> bool:
        return isinstance(bound, int) and (
            bound * sign in (2**31 - 1, 2**31) or bound * sign > 2**61
        )

    def from_front(bound: Dim) -> Dim:
        if isinstance(bound, Size) and is_nonnegative(-bound):
            return maximum(size + bound, 0) * minimum(-bound, 1)  # -0 is the front.
        return bound

    if step < 0 and isinstance(start, int) and start < -1:
        start = maximum(size + start, 0)  # Where Python would select nothing.
    first = None if is_huge(start, -1 if step > 0 else 1) else from_front(start)
    return first, None if is_huge(end, 1) or (step < 0 and is_huge(end, -1)) else from_front(end)


@reads("Pad")
def _pad(
    node: Node,
    x: Variable,
    pads: Variable,
    constant_value: Variable | None = None,
    axes: Variable | None = None,
    *,
    mode: str = "constant",
) -> Variable:
    supported("mode", mode, *MODES)
    amounts, chosen = node.sizes(pads), axes_of(node.optional(axes), x.ndim)
    sides = zip(amounts[: len(chosen)], amounts[len(chosen) :], strict=True)
    margins = {axis: pair for axis, pair in zip(chosen, sides, strict=True) if pair != (0, 0)}
    if mode != "constant":
        # ONNX Runtime insists on one reflection. If the op does too, it can be written back.
        is_open = bool(symbols_in((*margins.values(), *(x.shape[axis] for axis in margins))))
        return padded_or_cropped(x, margins, mode=mode, reflects_once=mode == "reflect" and is_open)
    if constant_value is None or constant_value.shape == (0,):
        return padded_or_cropped(x, margins)
    if (value := node.scalar(constant_value)) is None:
        return padded_or_cropped(x, margins, constant_value)
    return padded_or_cropped(x, margins, pad_value=value + 0)


@reads("Trilu")
def _trilu(node: Node, x: Variable, k: Variable | None = None, *, upper: int = 1) -> Variable:
    diagonal = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    bound = 0 if k is None else reshaped(k, ())
    return ops.where(diagonal >= bound if upper else diagonal <= bound, x, filled((), x.dtype, 0))


@reads("DepthToSpace")
def _depth_to_space(node: Node, x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split: Shape
    if supported("mode", mode, "DCR", "CRD") == "DCR":
        split, perm = (*block, depth), (0, 3, 4, 1, 5, 2)
    else:
        split, perm = (depth, *block), (0, 1, 4, 2, 5, 3)
    moved = ops.transpose(reshaped(x, (batch, *split, height, width)), perm=perm)
    return reshaped(moved, (batch, depth, height * blocksize, width * blocksize))


@reads("SpaceToDepth")
def _space_to_depth(node: Node, x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    is_depth_first = supported("mode", mode, "DCR", "CRD") == "DCR"
    blocks = reshaped(x, (batch, channels, rows, blocksize, columns, blocksize))
    moved = ops.transpose(blocks, perm=(0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4))
    return reshaped(moved, (batch, channels * blocksize**2, rows, columns))

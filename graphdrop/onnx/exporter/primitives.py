"""The ONNX writer of each primitive, through which any op can be exported.

A writer takes the builder, the op and the names of its inputs, and returns its result's name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from onnx import numpy_helper

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Primitive, Rules, reaches_devices
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Shape, Size, maximum, minimum, product
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.ops.checks import axes_of, spliced
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.primitives.reductions import Axes, identity_of
from graphdrop.ops.primitives.scheduled import scheduled_value
from graphdrop.ops.primitives.slices import spans

Writer: TypeAlias = Callable[..., str | list[str]]
Condition: TypeAlias = Callable[..., bool]

# The first in which a scatter has each reduction.
REDUCTION_OPSETS = {"add": 16, "mul": 16, "max": 18, "min": 18}


def _by_trait(primitive: Primitive) -> Writer | None:
    return _as_operator(primitive.onnx) if primitive.onnx else None


def _as_operator(kind: str) -> Writer:
    return lambda b, op, *inputs: b.node(kind, *inputs, **op.attrs)


def _reaches_files(primitive: Primitive) -> bool:
    """A file has no state to write and no ranks, and a `scan` is written before it is a `loop`."""
    return reaches_devices(primitive) and not primitive.writes_state and primitive is not ops.loop


WRITERS: Rules[Writer] = Rules("ONNX export", _reaches_files, _by_trait)
# When a formula's writer applies: (opset, *inputs, **attributes) -> bool. Otherwise it is expanded.
CONDITIONS: dict[OpDef, Condition] = {}


def writes(*kinds: OpDef, when: Condition | None = None) -> Callable[[Writer], Writer]:
    def register(function: Writer) -> Writer:
        WRITERS.own.update(dict.fromkeys(kinds, function))
        CONDITIONS.update(dict.fromkeys(kinds, when) if when else {})
        return function

    return register


writes(ops.dot)(_as_operator("MatMul"))
writes(ops.concat)(_as_operator("Concat"))
writes(ops.gather, ops.take)(_as_operator("Gather"))


@writes(ops.not_equal)
def _not_equal(b: Builder, op: Op, x: str, y: str) -> str:
    return b.node("Not", b.node("Equal", x, y))


@writes(ops.maximum, ops.minimum)
def _extreme(b: Builder, op: Op, x: str, y: str) -> str:
    kinds = ("Or", "And") if op.outputs[0].dtype == BOOL else ("Max", "Min")
    return b.node(kinds[op.definition is ops.minimum], x, y)


@writes(ops.multiply_add)
def _multiply_add(b: Builder, op: Op, x: str, factor: str, term: str) -> str:
    return b.node("Add", b.node("Mul", x, factor), term)


@writes(ops.where)
def _where(b: Builder, op: Op, condition: str, x: str, y: str) -> str:
    if op.outputs[0].dtype != BOOL:
        return b.node("Where", condition, x, y)
    return b.node("Or", b.node("And", condition, x), b.node("And", b.node("Not", condition), y))


@writes(ops.truncate_divide, ops.fmod)
def _divide(b: Builder, op: Op, x: str, y: str) -> str:
    dtype = op.outputs[0].dtype
    if dtype.kind == "f":
        return b.node("Mod", x, y, fmod=1)
    zero, one = b.constant(0, dtype), b.constant(1, dtype)
    is_zero = b.node("Equal", y, zero)
    quotient = b.node("Div", x, b.node("Where", is_zero, one, y))
    rest = b.node("Sub", x, b.node("Mul", quotient, y))
    return b.node("Where", is_zero, zero, rest if op.definition is ops.fmod else quotient)


@writes(ops.cast)
def _cast(b: Builder, op: Op, x: str) -> str:
    return b.cast(x, op.outputs[0].dtype)


@writes(ops.check_range, ops.guard)
def _unchecked(b: Builder, op: Op, x: str, *is_valid: str) -> str:
    return x  # ONNX has no assertions.


@writes(ops.fill_constant)
def _fill(b: Builder, op: Op) -> str:
    (dtype, shape), value = op.outputs[0].type, op.attrs["value"]
    if not isinstance(value, Size):
        return b.expand(b.constant(value, dtype), shape)
    size = b.shape([value]) if shape else b.scalar(value)
    size = size if dtype == INT64 else b.cast(size, dtype)
    return size if shape == (1,) else b.expand(size, shape)


@writes(ops.constant)
def _constant(b: Builder, op: Op) -> str:
    """A node, since an initializer of floats would be taken for a weight."""
    if op.outputs[0].dtype.kind != "f" and b.is_tidying:
        return b.constant(op.attrs["value"], op.outputs[0].dtype)
    return b.node("Constant", value=numpy_helper.from_array(op.attrs["value"]))


@writes(ops.iota)
def _iota(b: Builder, op: Op) -> str:
    shape, axis = op.attrs["shape"], op.attrs["axis"]
    return _spread(b, b.arange(shape[axis]), axis % len(shape), shape)


@writes(ops.reshape)
def _reshape(b: Builder, op: Op, x: str) -> str:
    return b.reshape(x, op.outputs[0].shape, op.inputs[0].shape)


@writes(ops.broadcast_to)
def _broadcast(b: Builder, op: Op, x: str) -> str:
    return b.expand(x, op.outputs[0].shape)


@writes(ops.transpose)
def _transpose(b: Builder, op: Op, x: str) -> str:
    perm = axes_of(op.attrs["perm"], op.outputs[0].ndim)
    return b.node("Transpose", x, perm=perm) if perm else x


@writes(ops.slice)
def _slice(b: Builder, op: Op, x: str) -> str:
    shape = op.inputs[0].shape
    for axis, (first, step, length) in enumerate(spans(shape, **op.attrs)):
        if (first, step, length) == (shape[axis] - 1, -1, shape[axis]):
            x = flipped(b, x, axis)
        elif (first, step, length) != (0, 1, shape[axis]):
            start = maximum(first, 0)
            # Going backward, only an end counted from the back can lie before the front.
            end = start + length * step - (shape[axis] if step < 0 else 0)
            x = b.node("Slice", x, *(b.shape([bound]) for bound in (start, end, axis, step)))
    return x


def flipped(b: Builder, x: str, axis: int) -> str:
    return b.node("Slice", x, *(b.constant([bound]) for bound in (-1, -(2**63), axis, -1)))


@writes(ops.unslice)
def _unslice(b: Builder, op: Op, x: str) -> str:
    shape, (y,) = op.inputs[0].shape, op.outputs
    selected = spans(**op.attrs)
    if all(span.step == 1 for span in selected):
        room = [size - span.length for size, span in zip(y.shape, selected, strict=True)]
        before = [minimum(span.first, spare) for span, spare in zip(selected, room, strict=True)]
        after = [spare - used for spare, used in zip(room, before, strict=True)]
        return b.node("Pad", x, b.shape(before + after))
    for axis, (first, step, length) in enumerate(selected):
        if (first, step, length) != (0, 1, y.shape[axis]):
            wider = spliced(shape, axis, y.shape[axis])
            x = _scatter(
                b, x, shape, b.arange(length, first, step), axis, y.type._replace(shape=wider)
            )
            shape = wider
    return x


def _window_positions(b: Builder, shape: Shape, op: Op) -> str:
    """Where each position of each window is on the windowed axis."""
    starts = b.arange(shape[op.attrs["axis"] % (len(shape) - 1)], step=op.attrs["stride"])
    offsets = b.arange(shape[-1], step=op.attrs["dilation"])
    return b.node("Add", b.node("Unsqueeze", starts, b.constant([1])), offsets)


@writes(ops.windows)
def _windows(b: Builder, op: Op, x: str) -> str:
    (y,), axis = op.outputs, op.attrs["axis"] % op.inputs[0].ndim
    picked = b.node("Gather", x, _window_positions(b, y.shape, op), axis=axis)
    return b.node("Transpose", picked, perm=[*range(axis + 1), *range(axis + 2, y.ndim), axis + 1])


@writes(ops.overlap_add)
def _overlap_add(b: Builder, op: Op, x: str) -> str:
    shape, (y,) = op.inputs[0].shape, op.outputs
    axis = op.attrs["axis"] % y.ndim
    x = b.node("Transpose", x, perm=[*range(axis + 1), y.ndim, *range(axis + 1, y.ndim)])
    flat = spliced(y.shape, axis, shape[axis] * shape[-1])
    return _scatter(b, b.reshape(x, flat), flat, _window_positions(b, shape, op), axis, y.type)


@writes(ops.scatter_add)
def _scatter_add(b: Builder, op: Op, x: str, index: str) -> str:
    (y,), axis = op.outputs, op.attrs["axis"]
    flat = spliced(y.shape, axis, product(op.inputs[1].shape))
    return _scatter(b, b.reshape(x, flat), flat, index, axis, y.type)


def _scatter(b: Builder, x: str, shape: Shape, index: str, axis: int, result: TensorType) -> str:
    return folded_by_index(b, x, _spread(b, index, axis, shape), axis, result, "add")


def folded_by_index(
    b: Builder, x: str, index: str, axis: int, result: TensorType, reduction: str
) -> str:
    """`put`, with an index for each element."""
    if b.opset < (first := REDUCTION_OPSETS[reduction]):
        raise ValueError(f"ONNX can {reduction} by index only from opset {first} on")
    if result.dtype == FLOAT16:  # ONNX Runtime cannot add these by index.
        wide = result._replace(dtype=FLOAT32)
        return b.cast(folded_by_index(b, b.cast(x, FLOAT32), index, axis, wide, reduction), FLOAT16)
    identity = b.constant(identity_of(COMBINERS[reduction], result.dtype), result.dtype)
    start = b.expand(identity, result.shape)
    return b.node("ScatterElements", start, index, x, axis=axis, reduction=reduction)


def _spread(b: Builder, line: str, axis: int, shape: Shape) -> str:
    """The elements of `line` along `axis`, repeated over the rest of `shape`."""
    return b.expand(b.reshape(line, (shape[axis],) + (1,) * (len(shape) - axis - 1)), shape)


def _is_euclidean(opset: int, x: Variable, p: float, dim: Axes, **_: Any) -> bool:
    return p == 2 and x.dtype == FLOAT32 and bool(axes_of(dim, x.ndim))


@writes(ops.reduce_norm, when=_is_euclidean)
@writes(ops.reduce_sum, ops.reduce_max, ops.reduce_min)
def _reduce(b: Builder, op: Op, x: str) -> str:
    axes, keep = axes_of(op.attrs["dim"], op.inputs[0].ndim), int(op.attrs["keep_dim"])
    kind = "ReduceL2" if op.definition is ops.reduce_norm else op.type.title().replace("_", "")
    is_bool = op.inputs[0].dtype == BOOL
    if not axes:
        return x
    x = b.cast(x, INT32) if is_bool else x
    if kind == "ReduceSum" or b.opset >= 18:
        x = b.node(kind, x, b.constant(axes), keepdims=keep)
    else:
        x = b.node(kind, x, axes=axes, keepdims=keep)
    return b.node("Greater", x, b.constant(0, INT32)) if is_bool else x


@writes(ops.scheduled)
def _current_value(b: Builder, op: Op) -> str:
    """A file has no steps, so a schedule stays where it is now."""
    run = Run(b.program, b.program.state.iteration)
    return b.constant(scheduled_value(run, **op.attrs), FLOAT64)


@writes(ops.run_seed, ops.run_position)
def _left_to_the_runtime(b: Builder, op: Op) -> str:
    return ""


@writes(ops.keep_mask)
def _keep_mask(b: Builder, op: Op, rate: str, key: str, position: str) -> str:
    """Not a Dropout node: ONNX Runtime's masks for one are not independent from run to run."""
    uniform = _uniform(b, op.outputs[0].shape, key, 0.0, 1.0)
    if op.attrs["stream"] in b.dropout_streams:  # `idioms` reads this, and only this, as dropout.
        return b.node("Less", uniform, b.node("Sub", b.constant(1, FLOAT64), rate))
    return b.node("LessOrEqual", rate, uniform)


@writes(ops.random_draws)
def _random_draws(b: Builder, op: Op, key: str, position: str) -> str:
    uniform = _uniform(b, op.outputs[0].shape, key, -(2.0**31), 2.0**31)
    return b.cast(b.node("Floor", uniform), INT32)


def _uniform(b: Builder, shape: Shape, key: str, low: float, high: float) -> str:
    if key:
        raise ValueError("ONNX cannot repeat the draws that seed= freezes; export in test mode")
    like = b.expand(b.constant(0, FLOAT64), shape)
    return b.node("RandomUniformLike", like, low=low, high=high)

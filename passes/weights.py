"""What the passes that compute new weights from old ones share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import cast

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.scope import target_program
from graphdrop.ir.sizes import symbols_in
from graphdrop.ir.types import FLOAT16, FLOAT64, Array, DType
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import parameter
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS
from graphdrop.rewrite import Skip, analysis, is_private, program_of

# Ops that multiply their first two inputs, and add the third if there is one.
LINEAR = (ops.fc, ops.matmul, ops.einsum, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
# About the least that a file spends on a node, so a pass that removes one may store this much.
NODE_BYTES = 16
# Past this, the new weights that are held beside the old ones may add only an eighth to them.
LARGE_MODEL_BYTES = 2**31 - 1
TOO_LARGE = Skip("the model is over 2 GiB, so its large weights are not copied")
_SHARED = Skip("others read the weight too, so it would be stored twice")

_VIEWS = (ops.reshape, ops.transpose, ops.identity)


def _viewed(value: Variable) -> list[Variable]:
    """`value`, and each value that it is a view of, down to the one that holds the elements."""
    values = [value]
    while (op := values[-1].producer) and op.definition in _VIEWS:
        values.append(op.inputs[0])
    return values


def is_fixed(value: Variable) -> bool:
    """Whether `value` is a float constant, a weight that is never updated, or a view of one."""
    if value.dtype.kind != "f":
        return False
    base = _viewed(value)[-1]
    if (op := base.producer) is None:
        return base.is_stored and not program_of(base).writer(base)
    is_constant = op.definition in (ops.constant, ops.fill_constant) and not op.symbols
    return is_constant and not symbols_in(value.shape)


def is_own(value: Variable) -> bool:
    """Whether the bytes of a fixed value go away with its reader. A fill has none."""
    values = _viewed(value)
    is_fill = (op := values[-1].producer) is not None and op.definition is ops.fill_constant
    return all(map(is_private, values)) and not (is_fill and bytes_of(value) > NODE_BYTES)


def is_too_large(value: Variable) -> bool:
    return value.is_stored and bytes_of(value) > _most_bytes_to_copy(program_of(value))


@analysis
def _most_bytes_to_copy(program: Program) -> float:
    sizes = [bytes_of(value) for value in program.declarations if value.is_stored]
    return sum(sizes) / len(sizes) / 8 if sum(sizes) > LARGE_MODEL_BYTES else math.inf


def must_stay(*values: Variable) -> Skip | None:
    """Why these fixed values cannot be replaced by new ones."""
    if any(is_too_large(_viewed(value)[-1]) for value in values):
        return TOO_LARGE
    return None if all(map(is_own, values)) else _SHARED


def bytes_of(value: Variable, shortest_axis: int = 0) -> int:
    sizes = cast(tuple[int, ...], value.shape)
    return math.prod(max(size, shortest_axis) for size in sizes) * value.dtype.itemsize


def freed_bytes(values: Iterable[Variable]) -> int:
    """What a file saves when an op goes, and with it these fixed values unless they are shared."""
    return NODE_BYTES + sum(bytes_of(value) for value in values if is_own(value))


def stored_name(value: Variable) -> str:
    return _viewed(value)[-1].name


def weight_side(op: Op) -> int | None:
    """The position of the fixed weight of a product, a convolution or a norm."""
    if op.definition is ops.einsum and len(op.inputs) != 2:  # A third operand is no bias.
        return None
    sides = (1, 0) if op.definition in LINEAR else range(1, min(len(op.inputs), 2))
    return next((side for side in sides if is_fixed(op.inputs[side])), None)


def exact(weight: Variable) -> Array:
    """A fixed value in float64, so that what is computed from it is rounded only once."""
    *views, base = _viewed(weight)
    if base.producer is None:
        array = program_of(base).state[base.name]
    else:
        value = np.asarray(base.producer.attrs["value"], base.dtype)
        array = np.broadcast_to(value, cast(tuple[int, ...], base.shape))
    for view in reversed(views):
        perm = cast(Op, view.producer).attrs.get("perm")
        array = array.transpose(perm) if perm else array.reshape(cast(tuple[int, ...], view.shape))
    return array.astype(FLOAT64)


def out_of_range(dtype: DType, weight: Array, *others: Array) -> Skip | None:
    """Why a new weight, and the vectors that go with it, cannot be stored as `dtype`."""
    limits = np.finfo(dtype)
    peaks = [float(np.abs(array).max(initial=0)) for array in (weight, *others)]
    if not all(peak <= float(limits.max) for peak in peaks):
        return Skip(f"the new weights would not be finite in {dtype}")
    # A wider float underflows only where no real input is large enough to show it.
    if dtype == FLOAT16 and 0 < peaks[0] < float(limits.tiny):
        return Skip("the new weights would be too small for float16")
    return None


def derived(name: str, value: Array, like: Variable) -> Variable:
    """A new weight that trains if `like` does."""
    program = target_program()
    is_taken = name in program.variables or name in program_of(like).variables
    trainable = _viewed(like)[-1].kind == "parameter" and value.dtype.kind == "f"
    return parameter(program.fresh_name(name) if is_taken else name, value, trainable)

"""The dtype in which Variables meet each other, and meet numbers, sizes and arrays.

Those three are weak: they do not decide the result's dtype. Nor are they rounded or wrapped to fit
it where that would change the result: the op then runs in a wider dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdrop.base.errors import DTypeError, located
from graphdrop.ir.definition import Narrowing, OpDef
from graphdrop.ir.scope import current_origin
from graphdrop.ir.sizes import Size
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, Array, DType, as_array
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.casting import cast
from graphdrop.ops.primitives.sources import constant, fill_constant

_WEAK = {"b": False, "i": 0, "u": 0, "f": 0.0}


@dataclass(frozen=True)
class Promotion:
    """How an op brings its inputs, from the `first` on, to a common dtype."""

    first: int = 0
    needs_floats: bool = False
    # Its result only compares them, so it has no dtype to go back to.
    compares: bool = False

    def __call__(self, op: OpDef, inputs: list[Any]) -> tuple[list[Variable], Narrowing | None]:
        promoted = inputs[self.first :]
        dtype = working = result_dtype(promoted, self.needs_floats)
        if dtype == FLOAT16 and op.selects:
            promoted = [finite_in_float16(x) for x in promoted]
        elif dtype == FLOAT16 and not op.keeps_float16:
            promoted = [comparable_with_float16(x) if self.compares else x for x in promoted]
            working = dtype if all(is_exact_in(dtype, x) for x in promoted) else FLOAT32
        elif dtype == INT32 and self.compares:
            working = dtype if all(is_exact_in(dtype, x) for x in promoted) else INT64
        inputs[self.first :] = [as_variable(x, working) for x in promoted]
        was_widened = working != dtype and not self.compares
        return [as_variable(x) for x in inputs], _narrowed if was_widened else None


TO_COMMON = Promotion()
TO_FLOATS = Promotion(needs_floats=True)
TO_COMPARE = Promotion(compares=True)


def as_variable(value: Any, dtype: DType | None = None) -> Variable:
    """`value` as a Variable, adding a constant or a cast to the current graph if need be."""
    if isinstance(value, Variable):
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, Size):
        return fill_constant(shape=(), dtype=(dtype or INT64).name, value=value)
    if np.ndim(value) == 0 and dtype is not None:
        return fill_constant(shape=(), dtype=dtype.name, value=np.asarray(value).item())
    try:
        array = as_array(value, dtype)
    except DTypeError as error:
        raise located(DTypeError(str(error)), current_origin().location) from None
    return constant(value=array) if array.ndim else as_variable(value, array.dtype)


def result_dtype(operands: Sequence[Any], needs_floats: bool) -> DType:
    """NumPy's promotion, with anything that is not a Variable as weak as a Python number."""
    parts: list[Any] = [0.0] * needs_floats
    for value in operands:
        if isinstance(value, Variable):
            parts.append(value.dtype)
        elif (kind := "i" if isinstance(value, Size) else np.asarray(value).dtype.kind) in _WEAK:
            parts.append(_WEAK[kind])
        else:
            reason = f"expected a Variable, a number or an array, got {value!r}"
            raise located(TypeError(reason), current_origin().location)
    dtype = np.result_type(*parts)
    has_variable = any(isinstance(x, Variable) and x.dtype.kind != "b" for x in operands)
    return FLOAT32 if dtype == FLOAT64 and not has_variable else dtype


def is_exact_in(dtype: DType, operand: Any) -> bool:
    """Whether `dtype` is sure to hold a weak operand as it is. Variables are cast anyway."""
    if isinstance(operand, Variable | Size):
        return isinstance(operand, Variable)
    array = np.asarray(operand)
    return bool(np.array_equal(_rounded(array, dtype), array, equal_nan=True))


def comparable_with_float16(operand: Any) -> Any:
    """A fraction stands for the nearest float16, so that `x == 0.1` finds what was fed as 0.1.

    Whole numbers stay exact, and so does whatever would round to 0 or to infinity.
    """
    if isinstance(operand, Variable | Size):
        return operand
    array = np.asarray(operand, FLOAT64)
    nearest = _rounded(array, FLOAT16)
    is_fraction = (array != np.floor(array)) & (nearest != 0) & np.isfinite(nearest)
    return np.where(is_fraction, nearest, array)


def finite_in_float16(operand: Any) -> Any:
    """A fill such as -1e9 stops at float16's limit: a row of -inf would make softmax NaN."""
    if isinstance(operand, Variable | Size):
        return operand
    array, limit = np.asarray(operand), float(np.finfo(FLOAT16).max)
    is_past = np.isfinite(array) & (np.abs(array.astype(FLOAT64)) > limit)
    return np.where(is_past, np.copysign(limit, array), array)[()] if is_past.any() else operand


def _rounded(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def _narrowed(y: Variable, name: str | None) -> Variable:
    return cast(y, dtype=(FLOAT16 if y.dtype == FLOAT32 else y.dtype).name, name=name)

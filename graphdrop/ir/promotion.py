"""The dtype in which Variables meet each other, and meet numbers, sizes and arrays.

Those three are weak: they do not decide the result's dtype. Nor are they rounded or wrapped to fit
it where that would change the result: the op then runs in a wider dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdrop.base.errors import located
from graphdrop.ir.scope import current_origin
from graphdrop.ir.sizes import Size
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, Array, DType
from graphdrop.ir.variable import Variable

_WEAK = {"b": False, "i": 0, "u": 0, "f": 0.0}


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
    has_variable = any(
        isinstance(value, Variable) and value.dtype.kind != "b" for value in operands
    )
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

"""Element types, and the type of a tensor: a dtype with a shape."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.base.memory import on_host
from graphdrop.ir.sizes import Shape

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any  # A NumPy array, or its CuPy twin.

BOOL, INT32, INT64, FLOAT16, FLOAT32, FLOAT64 = (
    np.dtype(name) for name in ("bool", "int32", "int64", "float16", "float32", "float64")
)
SHORT_NAMES: dict[DType, str] = {
    BOOL: "bool",
    INT32: "i32",
    INT64: "i64",
    FLOAT16: "f16",
    FLOAT32: "f32",
    FLOAT64: "f64",
}
# For a value of an imported file that is none of those, and that only opaque ops can take.
FOREIGN = np.dtype("V1")
TYPE_NAMES: dict[DType, str] = SHORT_NAMES | {FOREIGN: "foreign"}
_OWN_DTYPES = {dtype: dtype for dtype in SHORT_NAMES}  # `longlong` equals int64, but is not it.

MAX_AXES = 64  # As in NumPy.
MAX_ELEMENTS = 1 << 56  # So that an offset in bytes fits in 64 bits, with room to spare.


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        name = TYPE_NAMES.get(self.dtype) or self.dtype.name
        return f"{name}[{','.join(map(str, self.shape))}]"


def check_limits(type: TensorType) -> None:
    if len(type.shape) > MAX_AXES:
        raise ShapeError(f"a value has at most {MAX_AXES} axes, not {len(type.shape)}")
    if math.prod(size for size in type.shape if isinstance(size, int) and size) > MAX_ELEMENTS:
        raise ShapeError(f"a value has at most {MAX_ELEMENTS} elements")


def check_fits(number: float, dtype: DType) -> None:
    """Refuse a number that is outside an integer dtype's range."""
    if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise DTypeError(f"{number} does not fit in {dtype}")


def as_dtype(dtype: Any) -> DType:
    """The supported dtype that `dtype` names."""
    if isinstance(dtype, np.dtype) and (own := _OWN_DTYPES.get(dtype)) is not None:
        return own
    try:
        found: DType | None = None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        found = None
    if found is None or found not in SHORT_NAMES:
        names = ", ".join(known.name for known in SHORT_NAMES)
        raise DTypeError(f"expected a dtype among {names}; got {dtype!r}")
    return _OWN_DTYPES[found]


def as_array(value: Any, dtype: Any = None) -> Array:
    """A private, read-only copy of `value`. Python floats become float32, and no integer wraps."""
    array = np.asarray(on_host(value))
    if dtype is None:
        is_python_float = array.dtype == FLOAT64 and not hasattr(value, "dtype")
        dtype = FLOAT32 if is_python_float else array.dtype
    dtype = as_dtype(dtype)
    is_narrowed = array.dtype.kind in "iufO" and not np.can_cast(array.dtype, dtype)
    if dtype.kind == "i" and is_narrowed and array.size:
        for extreme in np.array([array.min(), array.max()], array.dtype).tolist():
            check_fits(extreme, dtype)
        # In a list that also holds a float, NumPy has taken every integer through float64.
        array = np.array(value, dtype) if isinstance(value, list | tuple) else array
    array = np.array(array, dtype, order="C")
    array.flags.writeable = False
    return array


def as_typed(number: Array) -> Any:
    """A one-element array as a Python number: for a float32, 0.1 and not 0.10000000149."""
    return float(str(number.flat[0])) if number.dtype == FLOAT32 else number.item()


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)

"""Operators that make a tensor of constants and sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.ir.sizes import Size, ceil_divide, maximum, product
from graphdrop.ir.types import FLOAT16, FLOAT32, INT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.files import dtype_of
from graphdrop.onnx.importer.operators.node import Node, filled, positions, reads, supported


@reads("Constant")
def _constant(
    node: Node,
    *,
    value: Array = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    """An array, which the importer makes a constant or a weight of when it is first read."""
    forms = [(value, None), (value_float, FLOAT32), (value_floats, FLOAT32)]
    forms += [(value_int, INT64), (value_ints, INT64)]
    given = [np.asarray(item, dtype) for item, dtype in forms if item is not None]
    if len(given) != 1:
        raise ValueError(f"expected one value, got {len(given)}")
    return given[0]


@reads("Shape")
def _shape(node: Node, x: Variable, *, start: int = 0, end: int | None = None) -> Variable:
    sizes = x.shape[start:end]
    if all(isinstance(size, int) for size in sizes):
        return ops.constant(value=np.array(sizes, INT64))
    parts = [filled((1,), INT64, size) for size in sizes]
    return ops.concat(*parts) if len(parts) > 1 else parts[0]


@reads("Size")
def _size(node: Node, x: Variable) -> Variable:
    return filled((), INT64, product(x.shape))


@reads("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Variable, *, value: Array = None) -> Variable:
    value = np.zeros((), FLOAT32) if value is None else value
    return filled(tuple(node.sizes(shape)), value.dtype, value.item())


@reads("EyeLike")
def _eye_like(node: Node, x: Variable, *, dtype: int | None = None, k: int = 0) -> Variable:
    is_diagonal = positions(x.shape, 1) - positions(x.shape, 0) == k
    return is_diagonal.astype(x.dtype if dtype is None else dtype_of(dtype))


@reads("Range")
def _range(
    node: Node, start: Variable, limit: Variable, delta: Variable, *, stash_type: int = 1
) -> Variable:
    supported("stash_type", stash_type, 1)
    (step,) = node.numbers(delta)
    if step == 0:
        raise ValueError("delta cannot be 0")
    first, last = (node.settings(bound).item() for bound in (start, limit))
    if isinstance(first, Size) or isinstance(last, Size) or start.dtype.kind == "i":
        first, last, step = map(_whole, (first, last, step))
        count = ceil_divide(last - first if step > 0 else first - last, abs(step))
    else:
        count = int(np.ceil((last - first) / step))
    line = ops.iota(shape=(maximum(count, 0),))
    line = line.astype(FLOAT32 if start.dtype == FLOAT16 else start.dtype)
    line = line if step == 1 else line * step
    return (line if first == 0 else line + first).astype(start.dtype)


def _whole(bound: Any) -> Any:
    if not isinstance(bound, Size) and bound != int(bound):
        raise ValueError(f"a range over a run-time size must be of whole numbers, got {bound}")
    return bound if isinstance(bound, Size) else int(bound)

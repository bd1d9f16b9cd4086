"""What op definitions ask of their inputs and attributes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.ir.definition import require_at_least, require_equal
from graphdrop.ir.sizes import Dim, Shape, Size, substitute, symbol
from graphdrop.ir.types import DType, check_fits
from graphdrop.ir.variable import Variable
from graphdrop.ops.shards import SHARD, SHARD_START, SHARD_TOTAL

# Sets of NumPy's dtype kinds.
FLOATS, INTEGERS, BOOLS, NUMBERS, ANY = "f", "i", "b", "if", "bif"
_KIND_NAMES = {FLOATS: "floats", INTEGERS: "integers", BOOLS: "booleans", NUMBERS: "numbers"}


def common_dtype(kinds: str, *inputs: Variable) -> DType:
    """The one dtype that `inputs` have, which must be of one of `kinds`."""
    if len(dtypes := {x.dtype for x in inputs}) != 1:
        names = " and ".join(sorted(dtype.name for dtype in dtypes))
        raise DTypeError(f"expected one dtype, got {names or 'no input'}")
    if (dtype := dtypes.pop()).kind not in kinds:
        raise DTypeError(f"expected {_KIND_NAMES[kinds]}, got {dtype.name}")
    return dtype


def fitting(what: str, value: float | Dim, dtype: DType) -> None:
    """Insist that an integer `dtype` can hold `value`, now or else before each run."""
    if dtype.kind != "i":
        return
    if isinstance(value, Size):
        # A rank checks its feeds before it learns of the others' rows.
        value = substitute(value, {SHARD_START: 0, SHARD_TOTAL: symbol(SHARD)})
    if isinstance(value, Size):
        limits, complaint = np.iinfo(dtype), f"{what} does not fit in {dtype}"
        require_at_least(limits.max, value, complaint)
        require_at_least(value, limits.min, complaint)
    else:
        check_fits(value, dtype)


def axis_of(axis: Any, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= integer("an axis", axis) < rank:
        raise ShapeError(f"there is no axis {axis} in {rank} dimensions")
    return int(axis) % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all, counted from the front."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(axis_of(a, rank) for a in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {list(axes)} name one twice")
    return found


def dim_of(name: str, value: Any) -> Dim:
    return value if isinstance(value, Size) else integer(name, value)


def shape_of(shape: Any) -> Shape:
    if not isinstance(shape, tuple):
        raise TypeError(f"a shape must be a list of sizes, got {shape!r}")
    for size in shape:
        require_at_least(dim_of("a size", size), 0, "a size is negative")
    return shape


def broadcast(*shapes: Shape) -> Shape:
    """The shape that all broadcast to. Only a size declared as 1 stretches."""
    result = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            first = require_equal(first, other, "the sizes do not broadcast")
        result.append(first)
    return tuple(result[::-1])


def same_shape(a: Shape, b: Shape, complaint: str) -> Shape:
    if len(a) != len(b):
        raise ShapeError(f"{complaint}: {list(a)} and {list(b)}")
    return tuple(require_equal(left, right, complaint) for left, right in zip(a, b, strict=True))


def spliced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in place of its size on `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to `axis`."""
    return (slice(None),) * axis + (index,)

"""Loops. `scan` is what programs hold, and `loop` is what is left of one after lowering."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from graphdrop.base.arguments import flag, integer
from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.ir.body import Body, refuse_writes
from graphdrop.ir.definition import OpDef, require_equal
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import NUMBERS, common_dtype, same_shape, shape_of

T = TypeVar("T")


class Parts(NamedTuple, Generic[T]):
    """The inputs or the results of a loop, or those of its body."""

    carries: list[T]
    # Those of the loop have a first axis with a row for each turn.
    stacks: list[T]
    # Inputs that every turn reads whole, or results that are summed over the turns.
    wholes: list[T]


def inputs_of(values: Sequence[T], attrs: Mapping[str, Any]) -> Parts[T]:
    return _parts(values, attrs["carries"], attrs["carries"] + attrs["slices"])


def results_of(values: Sequence[T], attrs: Mapping[str, Any]) -> Parts[T]:
    return _parts(values, attrs["carries"], len(values) - attrs.get("sums", 0))


def _parts(values: Sequence[T], first: int, second: int) -> Parts[T]:
    return Parts(list(values[:first]), list(values[first:second]), list(values[second:]))


def _types(
    *inputs: Variable,
    body: Body,
    length: Dim,
    carries: int = 0,
    slices: int = 0,
    sums: int = 0,
    reverse: bool = False,
) -> list[TensorType]:
    """Run `body` `length` times, from the last row to the first if `reverse`.

    The inputs are the first values of the `carries`, then the `slices`, of which a turn gets one
    row, then what all turns read. The results are the carries' last values, then the body's other
    results, stacked but for the last `sums`, which are added up.
    """
    if not isinstance(body, Body):
        raise TypeError(f"expected a body in braces, got {body!r}")
    counts = {"carries": carries, "slices": slices, "sums": sums}
    counts = {key: integer(key, count, least=0) for key, count in counts.items()}
    has_inputs = carries + slices <= len(inputs) == len(body.inputs)
    if not has_inputs or carries + sums > len(body.results):
        raise ValueError(
            f"{len(inputs)} inputs and {counts} do not fit a body of {len(body.inputs)} inputs "
            f"and {len(body.results)} results"
        )
    flag("reverse", reverse)
    (length,) = shape_of((length,))
    for op in body.ops:
        refuse_writes(op)
    given, made = inputs_of(inputs, counts), results_of(body.results, counts)
    for x in given.stacks:
        if not x.shape:
            raise ShapeError("a scalar has no first axis to scan along")
        require_equal(x.shape[0], length, "the sequences differ in length")
    rows = [TensorType(x.dtype, x.shape[1:]) for x in given.stacks]
    types = [*(x.type for x in given.carries), *rows, *(x.type for x in given.wholes)]
    for type, x in zip(types, body.inputs, strict=True):
        _require_alike(type, x.type, "the body takes another input")
    for x, y in zip(given.carries, made.carries, strict=True):
        _require_alike(x.type, y.type, "the body changes the type of a carry, which init fixes")
    for y in made.wholes:
        common_dtype(NUMBERS, y)
    stacks = [TensorType(y.dtype, (length, *y.shape)) for y in made.stacks]
    return [*(x.type for x in given.carries), *stacks, *(y.type for y in made.wholes)]


def _require_alike(a: TensorType, b: TensorType, complaint: str) -> None:
    if a.dtype != b.dtype:
        raise DTypeError(f"{complaint}: {a} and {b}")
    same_shape(a.shape, b.shape, complaint)


scan = OpDef("scan", _types, is_primitive=True, keeps_float16=True)


@primitive(Kind.OTHER, keeps_float16=True, is_internal=True)
def loop(
    *inputs: Variable, body: Body, length: Dim, carries: int, slices: int, reverse: bool
) -> list[TensorType]:
    """A `scan` of primitives, with no sums. Its masks have their keys among its inputs."""
    return _types(*inputs, body=body, length=length, carries=carries, slices=slices)

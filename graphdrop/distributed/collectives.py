"""The ops that only a data-parallel program has."""

from __future__ import annotations

from graphdrop.base.arguments import flag
from graphdrop.base.errors import ShapeError, unknown_name
from graphdrop.ir.definition import op
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim, product
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, NUMBERS, common_dtype
from graphdrop.ops.primitives.slices import concat
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.shards import has_shard

FUNCTIONS = ("sum", "max", "min")


@primitive(Kind.COLLECTIVE, is_internal=True)
def exchange(x: Variable, *, function: str) -> TensorType:
    """`all_reduce` of one buffer. No device implements it: a run is cut into stages here."""
    if function not in FUNCTIONS:
        raise unknown_name("function", function, FUNCTIONS)
    return TensorType(common_dtype(NUMBERS if function == "sum" else ANY, x), x.shape)


def _no_gradient(*_: Variable, **attrs: str) -> list[Variable]:
    raise ValueError("a data-parallel program cannot be differentiated; call data_parallel last")


@op(grad=_no_gradient)
def all_reduce(*parts: Variable, function: str = "sum") -> list[Variable]:
    """The sum, max or min over all ranks of each of `parts`, which travel as one flat bucket."""
    if any(has_shard(part.shape) for part in parts):
        raise ShapeError("a sharded value has another shape on each rank")
    if len(parts) == 1:
        return [exchange(*parts, function=function)]
    common_dtype(ANY, *parts)
    flat = concat(*(reshaped(part, (product(part.shape),)) for part in parts))
    bucket, results = exchange(flat, function=function), []
    start: Dim = 0
    for part in parts:
        end = start + product(part.shape)
        results.append(reshaped(bucket[start:end], part.shape))
        start = end
    return results


@op(keeps_float16=True)
def by_mode(training: Variable, test: Variable, *, is_test: bool | None = None) -> Variable:
    """One of two values. It keeps the test form of an op whose training form was spelt out."""
    return test if flag("is_test", is_test) else training

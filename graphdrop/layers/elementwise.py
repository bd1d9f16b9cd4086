"""Ops without attributes, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from typing import Any, Protocol

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import named_after, no_outputs, placeholders


class _Function(Protocol):
    def __call__(self, x: Any, name: str | None = None) -> Variable: ...


class _FunctionWithOut(Protocol):
    def __call__(self, x: Any, out: None = None, name: str | None = None) -> Variable: ...


class _Comparison(Protocol):
    def __call__(self, x: Any, y: Any, cond: None = None, name: str | None = None) -> Variable: ...


class _Connective(Protocol):
    def __call__(self, x: Any, y: Any, out: None = None, name: str | None = None) -> Variable: ...


def _function(definition: OpDef) -> _Function:
    @named_after(definition)
    def layer(x: Any, name: str | None = None) -> Variable:
        return definition(x, name=name)

    return layer


def _function_with_out(definition: OpDef) -> _FunctionWithOut:
    @named_after(definition)
    def layer(x: Any, out: None = None, name: str | None = None) -> Variable:
        no_outputs(out=out)
        return definition(x, name=name)

    return layer


def _comparison(definition: OpDef) -> _Comparison:
    @named_after(definition)
    def layer(x: Any, y: Any, cond: None = None, name: str | None = None) -> Variable:
        no_outputs(cond=cond)
        return definition(x, y, name=name)

    return layer


def _connective(definition: OpDef) -> _Connective:
    @named_after(definition)
    def layer(x: Any, y: Any, out: None = None, name: str | None = None) -> Variable:
        no_outputs(out=out)
        return definition(x, y, name=name)

    return layer


abs, sign, ceil, floor = map(_function, (ops.abs, ops.sign, ops.ceil, ops.floor))
square, sqrt, exp, log, erf = map(_function, (ops.square, ops.sqrt, ops.exp, ops.log, ops.erf))
sin, cos, asin, acos, atan = map(_function, (ops.sin, ops.cos, ops.asin, ops.acos, ops.atan))
relu, tanh, sigmoid, mean = map(_function, (ops.relu, ops.tanh, ops.sigmoid, ops.mean))
logsigmoid, softplus, softsign = map(_function, (ops.logsigmoid, ops.softplus, ops.softsign))
log1p, logical_not = map(_function_with_out, (ops.log1p, ops.logical_not))
equal, not_equal, less_equal = map(_comparison, (ops.equal, ops.not_equal, ops.less_equal))
greater_than, greater_equal = map(_comparison, (ops.greater_than, ops.greater_equal))
logical_and, logical_or = map(_connective, (ops.logical_and, ops.logical_or))
logical_xor = _connective(ops.logical_xor)


def less_than(
    x: Any, y: Any, force_cpu: bool | None = None, cond: None = None, name: str | None = None
) -> Variable:
    """`x < y`. `force_cpu` only holds its place."""
    placeholders(force_cpu=force_cpu or False)
    no_outputs(cond=cond)
    return ops.less_than(x, y, name=name)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Variable:
    """`x` where `condition` is true, and `y` elsewhere."""
    if x is None or y is None:
        raise TypeError(
            "where takes a condition and two values to choose from. Paddle's form of one argument "
            "lists the true positions, but no shape here depends on values: to keep those entries, "
            "write where(condition, x, 0), or find the first k with topk(condition.astype(int), k)"
        )
    return ops.where(condition, x, y, name=name)

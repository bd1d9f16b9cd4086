"""NumPy's operators on a Variable, each of which adds an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphdrop.ir.definition import OpDef
from graphdrop.ir.variable import Variable
from graphdrop.ops import elementwise
from graphdrop.ops.indexing import subscript
from graphdrop.ops.linear import matmul
from graphdrop.ops.primitives import scalar
from graphdrop.ops.primitives.casting import astype
from graphdrop.ops.primitives.views import transpose

_ARITHMETIC = {
    "add": scalar.add,
    "sub": scalar.subtract,
    "mul": scalar.multiply,
    "truediv": scalar.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "matmul": matmul,
    "and": scalar.logical_and,
    "or": scalar.logical_or,
    "xor": elementwise.logical_xor,
}
_UNREFLECTED = {
    "lt": scalar.less_than,
    "le": scalar.less_equal,
    "gt": elementwise.greater_than,
    "ge": elementwise.greater_equal,
    "eq": scalar.equal,
    "ne": scalar.not_equal,
    "neg": scalar.negative,
    "abs": scalar.abs,
    "invert": scalar.logical_not,
}


def _method(definition: OpDef) -> Callable[..., Variable]:
    return lambda *operands: definition(*operands)


def _reflected(definition: OpDef) -> Callable[..., Variable]:
    return lambda right, left: definition(left, right)


def _power(x: Variable, exponent: Any) -> Variable:
    if isinstance(exponent, int | float):
        return elementwise.pow(x, factor=exponent)
    return scalar.power(x, exponent)


_METHODS = {
    **{f"__{name}__": _method(op) for name, op in (_ARITHMETIC | _UNREFLECTED).items()},
    **{f"__r{name}__": _reflected(op) for name, op in _ARITHMETIC.items()},
    "__pow__": _power,
    "__rpow__": _reflected(scalar.power),
    "__getitem__": subscript,
    "astype": astype,
    "T": property(lambda x: transpose(x, perm=range(x.ndim)[::-1])),
}
for _name, _function in _METHODS.items():
    setattr(Variable, _name, _function)

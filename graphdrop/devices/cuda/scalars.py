"""The scalar primitives as CUDA C expressions. Their operands are names, so may be repeated."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, SHORT_NAMES, DType

_ON_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less_than": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
}
# {f} is the suffix by which C's library names a function's float32 form.
_ON_FLOATS = _ON_ANY | {
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "power": "pow{f}({0}, {1})",
    "fmod": "fmod{f}({0}, {1})",
    "abs": "fabs{f}({0})",
    **{name: name + "{f}({0})" for name in ("floor", "sqrt", "exp", "log", "tanh", "sin", "cos")},
}
# {u} is the unsigned type, in which overflow wraps around as NumPy's does.
_ON_INTEGERS = _ON_ANY | {
    "add": "{u}({0}) + {u}({1})",
    "subtract": "{u}({0}) - {u}({1})",
    "multiply": "{u}({0}) * {u}({1})",
    "negative": "-{u}({0})",
    "abs": "{0} < 0 ? -{u}({0}) : {u}({0})",
    "truncate_divide": "{1} == 0 || {1} == -1 ? {u}({0}) * {u}({1}) : {u}({0} / {1})",
    "fmod": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
}
_FORMS = {"b": _ON_ANY, "f": _ON_FLOATS, "i": _ON_INTEGERS}


def type_name(dtype: DType) -> str:
    return SHORT_NAMES[dtype]


def stored_type_name(dtype: DType) -> str:
    """A boolean in memory is any byte, where C's own may only be 0 or 1."""
    return "u8" if dtype == BOOL else type_name(dtype)


def apply(function: str, dtype: DType, *operands: str) -> str:
    """An expression for `function`, to be assigned to a variable of its result's `dtype`."""
    suffix, unsigned = "f" * (dtype == FLOAT32), f"u{8 * dtype.itemsize}"
    return _FORMS[dtype.kind][function].format(*operands, f=suffix, u=unsigned)


def cast(x: str, source: DType, dtype: DType) -> str:
    if source == dtype:
        return x
    if source == FLOAT16:
        return cast(f"from_f16({x}.bits)", FLOAT32, dtype)
    if dtype == FLOAT16:
        return f"f16{{to_f16({x if source.kind == 'f' else cast(x, source, FLOAT32)})}}"
    plain = f"{type_name(dtype)}({x})"
    if (source.kind, dtype.kind) != ("f", "i"):
        return plain
    # C leaves NaN, and what is out of range, undefined.
    limits = np.iinfo(dtype)
    edge = literal(-limits.min, source)
    return (
        f"{x} >= {edge} ? {literal(limits.max, dtype)} : "
        f"{x} <= -{edge} ? {literal(limits.min, dtype)} : {x} == {x} ? {plain} : 0"
    )


def literal(value: Any, dtype: DType) -> str:
    """`value`, exactly, in a form that can stand as any operand."""
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.kind == "i":
        suffix = "LL" * (dtype.itemsize == 8)
        # The lowest integer has no positive twin to write a minus sign before.
        return f"{value}{suffix}" if value >= 0 else f"(~{~value}{suffix})"
    number = dtype.type(value)
    bits = int(number.view(f"i{dtype.itemsize}"))
    if dtype == FLOAT16:
        return f"f16{{{bits & 0xFFFF:#x}}}"
    if not math.isfinite(number):
        return f"{'__int_as_float' if dtype == FLOAT32 else '__longlong_as_double'}({bits})"
    text = repr(float(number)) + "f" * (dtype == FLOAT32)
    return f"({text})" if bits < 0 else text

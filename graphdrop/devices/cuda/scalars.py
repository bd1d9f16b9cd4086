"""The scalar primitives as CUDA C expressions. Their operands are names, so may be repeated."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.ir.primitive import Primitive, Rules, is_elementwise
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, SHORT_NAMES, DType


class _Forms(NamedTuple):
    """{f} is the suffix of C's functions on float32. {u} is the unsigned type, which wraps."""

    plain: str
    on_integers: str | None = None


def _from_libm(primitive: Primitive) -> _Forms | None:
    return _Forms(f"{primitive.libm}{{f}}({{all}})") if primitive.libm else None


_FORMS: Rules[_Forms] = Rules(
    "CUDA", covers=lambda each: is_elementwise(each) and each is not ops.cast, derived=_from_libm
)
_FORMS.own |= {
    ops.add: _Forms("{0} + {1}", "{u}({0}) + {u}({1})"),
    ops.subtract: _Forms("{0} - {1}", "{u}({0}) - {u}({1})"),
    ops.multiply: _Forms("{0} * {1}", "{u}({0}) * {u}({1})"),
    ops.multiply_add: _Forms("fma{f}({all})"),
    ops.divide: _Forms("{0} / {1}"),
    ops.negative: _Forms("-{0}", "-{u}({0})"),
    ops.abs: _Forms("fabs{f}({0})", "{0} < 0 ? -{u}({0}) : {u}({0})"),
    ops.maximum: _Forms("{0} > {1} || {0} != {0} ? {0} : {1}", "{0} > {1} ? {0} : {1}"),
    ops.minimum: _Forms("{0} < {1} || {0} != {0} ? {0} : {1}", "{0} < {1} ? {0} : {1}"),
    ops.truncate_divide: _Forms("{1} == 0 || {1} == -1 ? {u}({0}) * {u}({1}) : {u}({0} / {1})"),
    ops.fmod: _Forms("fmod{f}({0}, {1})", "{1} == 0 || {1} == -1 ? 0 : {0} % {1}"),
    ops.equal: _Forms("{0} == {1}"),
    ops.not_equal: _Forms("{0} != {1}"),
    ops.less_than: _Forms("{0} < {1}"),
    ops.less_equal: _Forms("{0} <= {1}"),
    ops.logical_and: _Forms("{0} && {1}"),
    ops.logical_or: _Forms("{0} || {1}"),
    ops.logical_not: _Forms("!{0}"),
    ops.where: _Forms("{0} ? {1} : {2}"),
}


def type_name(dtype: DType) -> str:
    return SHORT_NAMES[dtype]


def stored_type_name(dtype: DType) -> str:
    """A boolean in memory is any byte, where C's own may only be 0 or 1."""
    return "u8" if dtype == BOOL else type_name(dtype)


def apply(function: Primitive, dtype: DType, *operands: str) -> str:
    """An expression for `function`, to be assigned to a variable of its result's `dtype`."""
    suffix, unsigned = "f" * (dtype == FLOAT32), f"u{8 * dtype.itemsize}"
    plain, on_integers = _FORMS[function]
    form = plain if dtype.kind == "f" else on_integers or plain
    return form.format(*operands, all=", ".join(operands), f=suffix, u=unsigned)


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

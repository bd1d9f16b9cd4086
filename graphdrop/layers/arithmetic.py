"""Arithmetic and reductions under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.types import BOOL, INT64, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import Axes, activated, named_after, one_layer, variable
from graphdrop.ops.primitives.views import reshaped


def _from_axis(x: Any, y: Any, axis: int) -> Any:
    """`y` with the trailing axes that line it up with `x`. A number or an array stays weak."""
    outer, shape = (v.shape if isinstance(v, Variable) else np.shape(v) for v in (x, y))
    if not 0 <= axis <= len(outer) - len(shape):
        raise ValueError(f"{y!r} does not fit into {x!r} from axis {axis}")
    unit_axes = (1,) * (len(outer) - len(shape) - axis)
    if isinstance(y, Variable):
        return reshaped(y, shape + unit_axes)
    return np.asarray(y)[(..., *[None] * len(unit_axes))] if shape else y


def _aligned(definition: OpDef) -> Callable[..., Variable]:
    def layer(
        x: Any, y: Any, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        with one_layer(x, y):
            if axis != -1:
                y = _from_axis(x, y, axis)
            return activated(partial(definition, x, y), act, name)

    layer.__name__ = layer.__qualname__ = f"elementwise_{definition.name[:3]}"
    layer.__doc__ = f"`{definition.name}`, with the axes of `y` matched to `x`'s from `axis` on."
    return layer


elementwise_add = _aligned(ops.add)
elementwise_sub = _aligned(ops.subtract)
elementwise_mul = _aligned(ops.multiply)
elementwise_div = _aligned(ops.divide)
elementwise_pow = _aligned(ops.power)
elementwise_max = _aligned(ops.maximum)
elementwise_min = _aligned(ops.minimum)


def _reduction(definition: OpDef) -> Callable[..., Variable]:
    @named_after(definition)
    def layer(
        input: Variable, dim: Axes = None, keep_dim: bool = False, name: str | None = None
    ) -> Variable:
        with one_layer(input):
            counts = definition is ops.reduce_sum and variable(input, "reduce_sum").dtype == BOOL
            x = input.astype(INT64) if counts else input
            return definition(x, dim=dim, keep_dim=keep_dim, name=name)

    return layer


reduce_sum = _reduction(ops.reduce_sum)
reduce_mean = _reduction(ops.reduce_mean)
reduce_max = _reduction(ops.reduce_max)
reduce_min = _reduction(ops.reduce_min)
reduce_any = _reduction(ops.reduce_any)
reduce_all = _reduction(ops.reduce_all)


def argmax(x: Variable, axis: int = 0, name: str | None = None) -> Variable:
    """The position of the first largest entry along `axis`."""
    return ops.argmax(x, axis=axis, name=name)


def argmin(x: Variable, axis: int = 0, name: str | None = None) -> Variable:
    """The position of the first smallest entry along `axis`."""
    return ops.argmin(x, axis=axis, name=name)


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`x * scale + bias`, or `(x + bias) * scale`."""
    with one_layer(x):
        if isinstance(scale, Variable):
            x, bias = (x * scale, bias) if bias_after_scale else ((x + bias) * scale, 0.0)
            scale = 1.0
        build = partial(ops.scale, x, scale=scale, bias=bias, bias_after_scale=bias_after_scale)
        return activated(build, act, name)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    """`x ** factor`."""
    if isinstance(factor, Variable):
        return ops.power(x, factor, name=name)
    return ops.pow(x, factor=factor, name=name)


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """`x` held between `min` and `max`."""
    return ops.clip(x, min=min, max=max, name=name)


def cast(x: Variable, dtype: Any, name: str | None = None) -> Variable:
    """`x` converted to `dtype`."""
    return ops.cast(x, dtype=as_dtype(dtype).name, name=name)


def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """`alpha * x @ y`, with either's last two axes swapped first. Leading axes broadcast."""
    return ops.matmul(
        x, y, transpose_x=transpose_x, transpose_y=transpose_y, alpha=alpha, name=name
    )


def einsum(equation: str, *operands: Variable, name: str | None = None) -> Variable:
    """`numpy.einsum`, as in `einsum("bqd,bkd->bqk", queries, keys)`."""
    return ops.einsum(*operands, equation=equation, name=name)


def cumsum(
    x: Variable,
    axis: int | None = None,
    exclusive: bool | None = None,
    reverse: bool | None = None,
    name: str | None = None,
) -> Variable:
    """Running sums along `axis`, by default the last.

    `exclusive` leaves each entry out of its own sum, and `reverse` sums from the end.
    """
    given = {"axis": axis, "exclusive": exclusive, "reverse": reverse}
    return ops.cumsum(x, name=name, **{key: v for key, v in given.items() if v is not None})

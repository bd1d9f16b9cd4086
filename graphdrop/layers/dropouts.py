"""The dropout family. A rate is a number, a schedule or a fed scalar, and is that of dropping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.base.errors import ShapeError, unknown_name
from graphdrop.ir.definition import OpDef
from graphdrop.ir.formula import formula_of
from graphdrop.ir.scope import Building
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer
from graphdrop.ops.noise import SELU_FLOOR
from graphdrop.ops.random import DOWNGRADE, UPSCALE
from graphdrop.ops.rates import Rate

Axis: TypeAlias = int | Sequence[int] | None

_CHANNEL_AXES = {"NCL": 1, "NCHW": 1, "NCDHW": 1, "NLC": -1, "NHWC": -1, "NDHWC": -1}


def dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = DOWNGRADE,
    *,
    axis: Axis = None,
) -> Variable:
    """Zero each element of `x` with probability p = `dropout_prob`.

    With m the mask, "downgrade_in_infer" gives x * m in training and x * (1 - p) in test mode;
    "upscale_in_train" gives x * m / (1 - p) and x. `is_test=None` takes the program's mode.
    `axis` lists the axes along which the mask varies; by default, all. A `seed` here freezes
    the mask, so for repeatable training give the seed to the Program instead.
    """
    kind = DOWNGRADE if dropout_implementation == "downscale_in_infer" else dropout_implementation
    attrs = {"is_test": is_test, "seed": seed, "dropout_implementation": kind, "axis": axis}
    return _with_rate(ops.dropout, x, dropout_prob, "dropout_prob", name=name, **attrs)


def spatial_dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    *,
    data_format: str = "NCHW",
) -> Variable:
    """Drop whole channels of each sample, and scale up the rest. `x` has 3 to 5 axes.

    `data_format` says whether the channels come second, as in "NCHW", or last, as in "NHWC".
    """
    with layer("spatial_dropout", x):
        if data_format not in _CHANNEL_AXES:
            raise unknown_name("data_format", data_format, _CHANNEL_AXES)
        if not 3 <= x.ndim <= 5:
            raise ShapeError(f"expected samples, channels and 1 to 3 spatial axes, got {x!r}")
        axes = (0, _CHANNEL_AXES[data_format] % x.ndim)
        return dropout(x, dropout_prob, is_test, seed, name, UPSCALE, axis=axes)


def drop_path(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Variable:
    """Drop whole samples, and scale up the rest: stochastic depth, on a residual branch."""
    return dropout(x, dropout_prob, is_test, seed, name, UPSCALE, axis=0)


def drop_connect(
    weight: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = UPSCALE,
) -> Variable:
    """Drop single weights, with one mask for the whole batch: `x @ drop_connect(w, 0.5)`."""
    return dropout(weight, dropout_prob, is_test, seed, name, dropout_implementation)


def alpha_dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    *,
    axis: Axis = None,
    saturation: float = SELU_FLOOR,
) -> Variable:
    """Dropout for SELU networks: it drops to `saturation`, and keeps mean 0 and variance 1."""
    attrs = {"is_test": is_test, "seed": seed, "axis": axis, "saturation": saturation}
    return _with_rate(ops.alpha_dropout, x, dropout_prob, "dropout_prob", name=name, **attrs)


def gaussian_dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    *,
    axis: Axis = None,
) -> Variable:
    """Multiply by normal noise of mean 1 and variance p / (1 - p). p must be below 1."""
    attrs = {"is_test": is_test, "seed": seed, "axis": axis}
    return _with_rate(ops.gaussian_dropout, x, dropout_prob, "dropout_prob", name=name, **attrs)


def gaussian_noise(
    x: Variable,
    stddev: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    *,
    axis: Axis = None,
) -> Variable:
    """Add normal noise of mean 0."""
    attrs = {"is_test": is_test, "seed": seed, "axis": axis}
    return _with_rate(ops.gaussian_noise, x, stddev, "stddev", name=name, **attrs)


def dropout_mask(dropped: Variable, name: str | None = None) -> Variable:
    """Where the dropout whose result is `dropped` kept its input. In test mode that is everywhere.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program(seed=1)) as program:
    ...     y = dropout(gd.data("x", [4]), 0.5)
    ...     kept = dropout_mask(y)
    >>> values, mask = gd.Executor().run(program, {"x": [1, 2, 3, 4]}, [y, kept])
    >>> mask.tolist() == [value != 0 for value in values]
    True
    """
    with layer("dropout_mask", dropped):
        op = dropped.producer
        if op is not None and op.is_composite:
            formula = formula_of(op)
            position = next(i for i, y in enumerate(op.outputs) if y is dropped)
            with Building(formula):
                mask = dropout_mask(formula.results[position])
            (mask,) = formula.inline(op.inputs, [mask])
            return mask if name is None else ops.identity(mask, name=name)
        if op is None or op.definition not in (ops.dropout, ops.alpha_dropout):
            source = f"the result of {op.type}" if op else f"a declared {dropped.kind}"
            raise ValueError(
                f"expected the result of a dropout that draws a mask, but {dropped!r} is {source}"
            )
        # The same stream draws the same bits, and the compiler draws them once.
        attrs = {key: value for key, value in op.attrs.items() if key in ops.dropout.defaults}
        attrs["dropout_implementation"] = UPSCALE
        ones = ops.fill_constant(shape=dropped.shape, dtype="float32", value=1.0)
        return ops.not_equal(ops.dropout(ones, *op.inputs[1:], **attrs), 0, name=name)


def _with_rate(definition: OpDef, x: Variable, rate: Rate, key: str, /, **attrs: Any) -> Variable:
    """A fed rate is the op's second input, and any other its attribute `key`."""
    if isinstance(rate, Variable):
        return definition(x, rate, **attrs)
    attrs[key] = rate
    return definition(x, **attrs)

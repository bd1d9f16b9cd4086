"""The dropout family. A rate is a number, a schedule or a fed scalar, and is that of dropping."""

from __future__ import annotations

import math
from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import FINITE, in_range, number
from graphdrop.base.errors import ShapeError, unknown_name
from graphdrop.initializer import Constant
from graphdrop.ir.definition import OpDef
from graphdrop.ir.formula import formula_of
from graphdrop.ir.op import Op
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import product
from graphdrop.ir.types import FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.layers import weights
from graphdrop.layers.building import Axes, layer
from graphdrop.ops.checks import FLOATS, common_dtype
from graphdrop.ops.noise import SELU_FLOOR
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.random import DOWNGRADE, UPSCALE, mask_shape
from graphdrop.ops.rates import Rate

_CHANNEL_AXES = {"NCL": 1, "NCHW": 1, "NCDHW": 1, "NLC": -1, "NHWC": -1, "NDHWC": -1}


def dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = DOWNGRADE,
    *,
    axis: Axes = None,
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
    axis: Axes = None,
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
    axis: Axes = None,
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
    axis: Axes = None,
) -> Variable:
    """Add normal noise of mean 0."""
    attrs = {"is_test": is_test, "seed": seed, "axis": axis}
    return _with_rate(ops.gaussian_noise, x, stddev, "stddev", name=name, **attrs)


def concrete_dropout(
    x: Variable,
    dropout_prob: float = 0.1,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    *,
    axis: Axes = None,
    temperature: float = 0.1,
    param_attr: weights.Attr = None,
) -> Variable:
    """Upscaling dropout that learns its rate, from `dropout_prob` on (Gal, Hron and Kendall, 2017).

    The rate is the sigmoid of the parameter NAME.logit. Add `concrete_regularizer` to the loss,
    or training will take it to 0.
    """
    with layer("concrete_dropout", x):
        if not 0 < number("dropout_prob", dropout_prob) < 1:
            raise ValueError(f"dropout_prob must start above 0 and below 1, got {dropout_prob}")
        start = Constant(math.log(dropout_prob / (1 - dropout_prob)))
        dtype = max(common_dtype(FLOATS, x), FLOAT32)
        prefix = weights.state_prefix("concrete_dropout", name)
        logit = weights.weight(param_attr, f"{prefix}.logit", (), dtype, start)
        attrs = {"is_test": is_test, "seed": seed, "axis": axis, "temperature": temperature}
        return ops.concrete_dropout(x, logit, name=name, **attrs)


def learned_rate(dropped: Variable, name: str | None = None) -> Variable:
    """The rate of the `concrete_dropout` whose result is `dropped`."""
    with layer("learned_rate", dropped):
        return ops.sigmoid(_concrete(dropped).inputs[1], name=name)


def concrete_regularizer(
    dropped: Variable,
    rows: float | Variable,
    weight: Variable | None = None,
    length_scale: float = 0.01,
    name: str | None = None,
) -> Variable:
    """What a `concrete_dropout` adds to a mean negative log-likelihood over `rows` training rows.

    It is (length_scale**2 * sum(weight**2) / (2 * (1 - p)) - units * entropy(p)) / rows, where
    `weight` is that of the layer that reads `dropped`, and `units` the mask's size for one row.
    """
    with layer("concrete_regularizer", dropped):
        op = _concrete(dropped)
        if not isinstance(rows, Variable) and not number("rows", rows) > 0:
            raise ValueError(f"rows must be above 0, got {rows}")
        logit, mask = op.inputs[1], mask_shape(dropped.shape, op.attrs["axis"])
        # A weight has no axis for the batch.
        units = product(mask[0 if op.inputs[0].is_stored else 1 :])
        entropy = ops.softplus(logit) - logit * ops.sigmoid(logit)
        total = -entropy * as_variable(units, logit.dtype)
        if weight is not None:
            squares = ops.reduce_sum(ops.square(weight.astype(logit.dtype)))
            precision = in_range("length_scale", length_scale, FINITE) ** 2
            total += squares * (1 + ops.exp(logit)) * (precision / 2)
        return ops.divide(total, as_variable(rows, logit.dtype), name=name)


def _concrete(dropped: Variable) -> Op:
    if (op := dropped.producer) is None or op.definition is not ops.concrete_dropout:
        raise ValueError(
            f"expected the result of concrete_dropout, but {dropped!r} is {_source(dropped)}"
        )
    return op


def _source(x: Variable) -> str:
    return f"the result of {x.producer.type}" if x.producer else f"a declared {x.kind}"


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
            raise ValueError(
                "expected the result of a dropout that keeps or drops each element, "
                f"but {dropped!r} is {_source(dropped)}"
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

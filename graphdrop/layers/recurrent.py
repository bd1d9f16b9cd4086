"""Recurrent layers, with their five kinds of dropout."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.base.arguments import flag, in_range, integer
from graphdrop.base.errors import ShapeError
from graphdrop.initializer import Uniform
from graphdrop.ir.definition import OpDef
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import fixed_size, layer, without_unit_axis
from graphdrop.layers.dropouts import dropout
from graphdrop.layers.weights import state_prefix, weight
from graphdrop.ops.checks import FLOATS, common_dtype, same_shape
from graphdrop.ops.primitives.sources import filled_like
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.random import DOWNGRADE, UPSCALE
from graphdrop.ops.rates import Rate
from graphdrop.ops.recurrent import UPDATES
from graphdrop.schedules import Schedule

Pair: TypeAlias = tuple[Variable, Variable]


def lstm(
    x: Variable,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    sequence_length: Variable | None = None,
    initial_state: Sequence[Variable] | None = None,
    dropout_prob: Rate = 0,
    input_dropout: Rate = 0,
    recurrent_dropout: Rate = 0,
    weight_dropout: Rate = 0,
    zoneout: Rate = 0,
    is_test: bool | None = None,
    name: str | None = None,
) -> tuple[Variable, Pair]:
    """PyTorch's LSTM on `x` [batch, steps, features]. Gives the outputs and `(hidden, cell)`.

    The outputs are [batch, steps, directions * hidden_size], and each state, like the initial ones,
    is [num_layers * directions, batch, hidden_size]. Past its `sequence_length`, a row gives zeros
    and keeps its state.

    `dropout_prob` drops the outputs between layers, anew at each step. `input_dropout` drops each
    layer's input and `recurrent_dropout` the state that enters the recurrent product, each with
    one mask per sequence. `weight_dropout` drops the recurrent matrix, with one mask per run.
    With the chance `zoneout`, a unit keeps its last value.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()):
    ...     y, (hidden, cell) = lstm(gd.data("x", ["n", "t", 3]), 8, recurrent_dropout=0.25)
    >>> y.shape, hidden.shape
    ((n, t, 8), (1, n, 8))
    """
    with layer("lstm", x):
        is_pair = isinstance(initial_state, tuple | list) and len(initial_state) == 2
        if not is_pair and initial_state is not None:
            raise TypeError(f"initial_state must be (hidden, cell), got {initial_state!r}")
        rates = _Rates(
            dropout_prob, input_dropout, recurrent_dropout, weight_dropout, zoneout, is_test
        )
        network = _Network(ops.lstm, 4, hidden_size, num_layers, bidirectional, rates, name)
        y, (hidden, cell) = network(x, initial_state or (None, None), sequence_length)
        return y, (hidden, cell)


def gru(
    x: Variable,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    sequence_length: Variable | None = None,
    initial_state: Variable | None = None,
    dropout_prob: Rate = 0,
    input_dropout: Rate = 0,
    recurrent_dropout: Rate = 0,
    weight_dropout: Rate = 0,
    zoneout: Rate = 0,
    is_test: bool | None = None,
    name: str | None = None,
) -> Pair:
    """PyTorch's GRU. It is used as `lstm` is, and has one state."""
    with layer("gru", x):
        rates = _Rates(
            dropout_prob, input_dropout, recurrent_dropout, weight_dropout, zoneout, is_test
        )
        network = _Network(ops.gru, 3, hidden_size, num_layers, bidirectional, rates, name)
        y, (hidden,) = network(x, [initial_state], sequence_length)
        return y, hidden


def simple_rnn(
    x: Variable,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    sequence_length: Variable | None = None,
    initial_state: Variable | None = None,
    dropout_prob: Rate = 0,
    input_dropout: Rate = 0,
    recurrent_dropout: Rate = 0,
    weight_dropout: Rate = 0,
    zoneout: Rate = 0,
    activation: str = "tanh",
    is_test: bool | None = None,
    name: str | None = None,
) -> Pair:
    """PyTorch's RNN, with "tanh" or "relu". It is used as `lstm` is, and has one state."""
    with layer("simple_rnn", x):
        rates = _Rates(
            dropout_prob, input_dropout, recurrent_dropout, weight_dropout, zoneout, is_test
        )
        network = _Network(ops.simple_rnn, 1, hidden_size, num_layers, bidirectional, rates, name)
        y, (hidden,) = network(x, [initial_state], sequence_length, activation=activation)
        return y, hidden


@dataclass(frozen=True)
class _Rates:
    dropout_prob: Rate
    input_dropout: Rate
    recurrent_dropout: Rate
    weight_dropout: Rate
    zoneout: Rate
    is_test: bool | None

    def is_on(self, kind: str) -> bool:
        rate = getattr(self, kind)
        return isinstance(rate, Variable | Schedule) or in_range(kind, rate, 1.0) != 0

    def dropped(self, kind: str, x: Variable, how: str = UPSCALE, axis: Any = None) -> Variable:
        if not self.is_on(kind):
            return x
        return dropout(x, getattr(self, kind), self.is_test, dropout_implementation=how, axis=axis)


class _Network:
    """A stack of layers, whose weights have PyTorch's names, shapes and initial distribution."""

    def __init__(
        self,
        cell: OpDef,
        gates: int,
        size: int,
        depth: int,
        bidirectional: bool,
        rates: _Rates,
        name: str | None,
    ) -> None:
        self.cell, self.gates, self.rates, self.name = cell, gates, rates, name
        self.size, self.depth = integer("hidden_size", size, 1), integer("num_layers", depth, 1)
        self.directions = (False, True) if flag("bidirectional", bidirectional) else (False,)
        self.prefix = state_prefix(cell.name, name)
        if rates.is_on("dropout_prob") and self.depth == 1:
            warnings.warn(
                f"{cell.name}'s dropout_prob applies between layers, and it has only one; use "
                "input_dropout or recurrent_dropout, or drop its outputs",
                stacklevel=3,
            )

    def __call__(
        self, x: Variable, initial: Sequence[Any], lengths: Any, **attrs: Any
    ) -> tuple[Variable, list[Variable]]:
        if x.ndim != 3:
            raise ShapeError(f"expected [batch, steps, features], got {x!r}")
        common_dtype(FLOATS, x)
        shape = (self.depth * len(self.directions), x.shape[0], self.size)
        states = [None if s is None else as_variable(s, x.dtype) for s in initial]
        for state in (state for state in states if state is not None):
            same_shape(
                state.shape, shape, "initial_state must be [layers * directions, batch, size]"
            )
        shared = {} if lengths is None else {"lengths": without_unit_axis(as_variable(lengths))}
        lasts: list[Sequence[Variable]] = []
        for level in range(self.depth):
            x = self.rates.dropped("dropout_prob", x) if level else x
            x, outputs = self.rates.dropped("input_dropout", x, axis=(0, 2)), []
            is_top = level == self.depth - 1
            name = self.name if is_top else None
            for reverse in self.directions:
                firsts = [
                    filled_like(x, 0, shape[1:]) if s is None else s[len(lasts)] for s in states
                ]
                w_ih, w_hh, given = self._inputs(x, f"l{level}{'_reverse' * reverse}", len(states))
                given |= shared
                y, *last = self.cell.apply(
                    *(x, *firsts, w_ih, w_hh, *given.values()),
                    given=[*given],
                    reverse=reverse,
                    name=name if len(self.directions) == 1 else None,
                    **attrs,
                )
                outputs.append(y)
                lasts.append(last)
            x = outputs[0] if len(outputs) == 1 else ops.concat(*outputs, axis=2, name=name)
        return x, [_stacked(each) for each in zip(*lasts, strict=True)]

    def _inputs(
        self, x: Variable, suffix: str, states: int
    ) -> tuple[Variable, Variable, dict[str, Variable]]:
        """One direction's matrices, and its optional inputs by name."""
        rows, bound, rates = self.gates * self.size, 1 / math.sqrt(self.size), self.rates
        shapes = {
            "weight_ih": (rows, fixed_size(x.shape[2], "features", x)),
            "weight_hh": (rows, self.size),
            "bias_ih": (rows,),
            "bias_hh": (rows,),
        }
        start = Uniform(-bound, bound)
        given = {
            key: weight(None, f"{self.prefix}.{key}_{suffix}", shape, x.dtype, start)
            for key, shape in shapes.items()
        }
        w_ih, w_hh = given.pop("weight_ih"), rates.dropped("weight_dropout", given.pop("weight_hh"))
        if rates.is_on("recurrent_dropout"):
            ones = filled_like(x, 1, (x.shape[0], self.size))
            given["state_mask"] = rates.dropped("recurrent_dropout", ones)
        for key in UPDATES[: states * rates.is_on("zoneout")]:
            ones = filled_like(x, 1, (*x.shape[:2], self.size))
            given[key] = rates.dropped("zoneout", ones, DOWNGRADE)
        return w_ih, w_hh, given


def _stacked(values: Sequence[Variable]) -> Variable:
    rows = [ops.reshape(x, shape=(1, *x.shape)) for x in values]
    return rows[0] if len(rows) == 1 else ops.concat(*rows)

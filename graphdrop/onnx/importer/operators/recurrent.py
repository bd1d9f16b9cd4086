"""LSTM, GRU and RNN: as our own ops where those have the same cell, and else as a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphdrop import ops
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.evaluation import NotKnownError
from graphdrop.onnx.importer.operators.node import (
    InvalidNodeError,
    Node,
    filled,
    positions,
    reads,
    supported,
)
from graphdrop.onnx.standard import CELLS
from graphdrop.ops.checks import same_shape
from graphdrop.ops.indexing import check_range
from graphdrop.ops.looping import Values
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.ops.recurrent import RNN_ACTIVATIONS, gates, recur

Activation = Callable[[Variable], Variable]

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Variable], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (lambda x, alpha: ops.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda x, a, b: ops.hard_sigmoid(x, slope=a, offset=b), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: ops.leaky_relu(x, alpha=alpha), (0.01,)),
    "relu": (ops.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (ops.softsign, ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@reads(*CELLS, is_sealed=True)
def _recurrent(
    node: Node,
    x: Variable,
    w: Variable,
    r: Variable,
    b: Variable | None = None,
    lengths: Variable | None = None,
    hidden: Variable | None = None,
    cell: Variable | None = None,
    peepholes: Variable | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Values:
    definition, order, usual = CELLS[node.kind]
    directions = _DIRECTIONS[supported("direction", direction, *_DIRECTIONS)]
    batch_axis, size = 1 - supported("layout", layout, 0, 1), hidden_size or r.shape[-1]
    same_shape(r.shape, (len(directions), len(order) * size, size), "R has the wrong shape")
    x = moved_axis(x, batch_axis, 0)
    batch, steps, _ = x.shape
    limits = {} if lengths is None or _is_full(node, lengths, steps) else {"lengths": lengths}
    states = [hidden, cell][: 1 + (node.kind == "LSTM")]
    names = [name.decode().lower() for name in activations] or [*usual] * len(directions)
    functions = [*_activations(names, iter(activation_alpha), iter(activation_beta))]
    is_plain = clip is None and peepholes is None and not input_forget
    is_plain &= node.kind != "GRU" or bool(linear_before_reset)
    if node.kind == "RNN":
        is_plain &= RNN_ACTIVATIONS.keys() >= {*names}
    else:
        is_plain &= names == [*usual] * len(directions)
    matrices, biases = [w, r], None if b is None else reshaped(b, (b.shape[0], 2, r.shape[1]))
    if is_plain and len(order) > 1:
        matrices = [_reordered(matrix, order, 1) for matrix in matrices]
        biases = None if biases is None else _reordered(biases, order, 2)

    found = []
    for d, reverse in enumerate(directions):
        firsts = [
            filled((batch, size), x.dtype, 0) if s is None else s[:, d] if layout else s[d]
            for s in states
        ]
        weights = [matrix[d] for matrix in matrices]
        weights += [] if biases is None else [biases[d, 0], biases[d, 1]]
        if is_plain:
            attrs = {"activation": names[d]} if node.kind == "RNN" else {}
            given = [*("bias_ih", "bias_hh")[: len(weights) - 2], *limits]
            inputs = x, *firsts, *weights, *limits.values()
            found.append(definition.apply(*inputs, given=given, reverse=reverse, **attrs))
        else:
            w_ih, w_hh, *pair = map(widened, weights)
            bias_ih, bias_hh = pair or [filled(w_hh.shape[:1], w_hh.dtype, 0)] * 2
            peep = None if peepholes is None else gates(widened(peepholes[d]), 3)
            flags = bool(input_forget), bool(linear_before_reset)
            unusual = _Cell(w_hh, bias_hh, functions[d * len(usual) :], clip, peep, *flags)
            step = {"LSTM": unusual.lstm, "GRU": unusual.gru, "RNN": unusual.rnn}[node.kind]
            wide = [*map(widened, firsts)]
            results = recur(step, widened(x), wide, w_ih, bias_ih, limits, reverse)
            found.append(tuple(y.astype(x.dtype) for y in results))

    outputs, *lasts = zip(*found, strict=True)
    y = _stacked(outputs, 2) if layout else _stacked([moved_axis(y, 0, 1) for y in outputs], 1)
    finals = [_stacked(last, layout) for last in lasts]
    if lengths is not None and limits:  # The standard is silent on no steps, so as ONNX Runtime.
        has_run = reshaped(lengths > 0, (batch, 1, 1) if layout else (batch, 1))
        pairs = zip(finals, states, strict=True)
        finals = [last if first is None else ops.where(has_run, last, 0) for last, first in pairs]
    return y, *finals


def _activations(
    names: Sequence[str], alphas: Iterator[float], betas: Iterator[float]
) -> Iterator[Activation]:
    """Only one that has an alpha or a beta takes the next."""
    for name in names:
        function, defaults = _ACTIVATIONS[supported("activations", name, *_ACTIVATIONS)]
        numbers = [next(*pair) for pair in zip((alphas, betas), defaults, strict=False)]
        yield partial(lambda function, numbers, x: function(x, *numbers), function, numbers)


@dataclass(frozen=True, eq=False)
class _Cell:
    """The standard's cells with all their options, on gates in its own order."""

    weight: Variable
    bias: Variable
    activations: Sequence[Activation]
    clip: float | None
    peepholes: Values | None
    input_forget: bool
    linear_before_reset: bool

    def lstm(self, projected: Variable, old: Variable, states: Values) -> Values:
        def gate(x: Variable, at: int, cell: Variable) -> Variable:
            return self._activated(0, x + self.peepholes[at] * cell if self.peepholes else x)

        enter, leave, forget, new = gates(projected + self._product(old), 4)
        enter = gate(enter, 0, states[1])
        forget = 1 - enter if self.input_forget else gate(forget, 2, states[1])
        cell = forget * states[1] + enter * self._activated(1, new)
        return gate(leave, 1, cell) * self.activations[2](cell), cell

    def gru(self, projected: Variable, old: Variable, states: Values) -> Values:
        front, back = slice(2 * old.shape[1]), slice(2 * old.shape[1], None)
        update, reset = gates(
            self._activated(0, projected[:, front] + self._product(old, front)), 2
        )
        if self.linear_before_reset:
            product = reset * self._product(old, back)
        else:
            product = self._product(reset * old, back)
        new = self._activated(1, projected[:, back] + product)
        return [new + update * (old - new)]

    def rnn(self, projected: Variable, old: Variable, states: Values) -> Values:
        return [self._activated(0, projected + self._product(old))]

    def _product(self, state: Variable, rows: slice = slice(None)) -> Variable:
        return state @ self.weight[rows].T + self.bias[rows]

    def _activated(self, at: int, x: Variable) -> Variable:
        x = x if self.clip is None else ops.clip(x, min=-self.clip, max=self.clip)
        return self.activations[at](x)


def _reordered(x: Variable, order: Sequence[int], axis: int) -> Variable:
    blocks = ops.split.apply(x, sections=[x.shape[axis] // len(order)] * len(order), axis=axis)
    return ops.concat(*(blocks[at] for at in order), axis=axis)


def _stacked(values: Values, axis: int) -> Variable:
    rows = [reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values]
    return ops.concat(*rows, axis=axis) if len(rows) > 1 else rows[0]


def _is_full(node: Node, lengths: Variable, steps: Dim) -> bool:
    """Whether each is sure to be `steps`."""
    while (op := lengths.producer) and op.definition in (ops.broadcast_to, ops.cast, ops.tile):
        lengths = op.inputs[0]
    if op and op.definition is ops.fill_constant:
        return bool(op.attrs["value"] == steps)
    try:
        return all(length == steps for length in node.constants(lengths).ravel().tolist())
    except NotKnownError:
        return False


@reads("ReverseSequence")
def reverse_sequence(
    node: Node, x: Variable, lengths: Variable, *, batch_axis: int = 1, time_axis: int = 0
) -> Variable:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidNodeError(f"its axes must be 0 and 1, got {batch_axis} and {time_axis}")
    steps, step = x.shape[time_axis], positions(x.shape, time_axis)
    same_shape(lengths.shape, (x.shape[batch_axis],), "expected a length for each sequence")
    if _is_full(node, lengths, steps):
        return x[:, ::-1] if time_axis else x[::-1]
    lengths = check_range(lengths, low=0, high=steps, what="sequence length")
    lengths = reshaped(lengths, tuple(n if i == batch_axis else 1 for i, n in enumerate(x.shape)))
    source = ops.where(step < lengths, lengths - 1 - step, step)
    return ops.gather_elements(x, ops.broadcast_to(source, shape=x.shape), axis=time_axis)

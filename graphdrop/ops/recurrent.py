"""One direction of one recurrent layer, with PyTorch's cells and weights, as formulas over `scan`.

Each takes x [batch, steps, features], its first states [batch, size], `weight_ih` [gates * size,
features] and `weight_hh` [gates * size, size]. It gives the outputs [batch, steps, size] and the
last states. `given` names the inputs that follow the weights, from among:

    bias_ih, bias_hh   [gates * size]
    lengths            [batch]. Past its own, a row gives zeros and keeps its states
    state_mask         [batch, size]. It multiplies the state that enters the recurrent product
    hidden_updates     [batch, steps, size]. The share of the new state, beside the last: zoneout
    cell_updates       the same, for an LSTM's cell

None of them draws. The masks come from ordinary dropout ops, which passes and modes reach as ever.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from graphdrop.base.arguments import choice, flag
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import relu, sigmoid
from graphdrop.ops.checks import FLOATS, INTEGERS, common_dtype, same_shape
from graphdrop.ops.indexing import check_range
from graphdrop.ops.looping import Values, scanned
from graphdrop.ops.primitives.products import dot, transposed
from graphdrop.ops.primitives.scalar import tanh, where
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.primitives.views import moved_axis
from graphdrop.ops.shaping import split

UPDATES = ("hidden_updates", "cell_updates")
OPTIONAL = ("bias_ih", "bias_hh", "lengths", "state_mask", *UPDATES)
RNN_ACTIVATIONS = {"tanh": tanh, "relu": relu}

Optional: TypeAlias = Mapping[str, Variable]
# (the step's projected input, the state that is to enter the product, the states) -> new states.
Cell: TypeAlias = Callable[[Variable, Variable, Values], Values]


@op
def lstm(
    x: Variable,
    hidden: Variable,
    cell: Variable,
    weight_ih: Variable,
    weight_hh: Variable,
    *others: Variable,
    given: Sequence[str] = (),
    reverse: bool = False,
) -> Values:
    """Its gates are in the order input, forget, cell, output."""
    optional = _checked(4, x, [hidden, cell], weight_ih, weight_hh, others, given)

    def step(projected: Variable, entering: Variable, states: Values) -> Values:
        # Added gate by gate, the sums fuse with the rest of the cell.
        parts = zip(
            gates(projected, 4), gates(dot(entering, transposed(weight_hh)), 4), strict=True
        )
        i, f, g, o = (a + b for a, b in parts)
        new = sigmoid(f) * states[1] + sigmoid(i) * tanh(g)
        return sigmoid(o) * tanh(new), new

    return recur(step, x, [hidden, cell], weight_ih, _biases(optional), optional, reverse)


@op
def gru(
    x: Variable,
    hidden: Variable,
    weight_ih: Variable,
    weight_hh: Variable,
    *others: Variable,
    given: Sequence[str] = (),
    reverse: bool = False,
) -> Values:
    """Its gates are in the order reset, update, new. The reset follows the recurrent product."""
    optional = _checked(3, x, [hidden], weight_ih, weight_hh, others, given)

    def step(projected: Variable, entering: Variable, states: Values) -> Values:
        product = dot(entering, transposed(weight_hh))
        product = product + optional["bias_hh"] if "bias_hh" in optional else product
        (xr, xz, xn), (hr, hz, hn) = gates(projected, 3), gates(product, 3)
        new = tanh(xn + sigmoid(xr + hr) * hn)
        return [new + sigmoid(xz + hz) * (states[0] - new)]

    return recur(step, x, [hidden], weight_ih, optional.get("bias_ih"), optional, reverse)


@op
def simple_rnn(
    x: Variable,
    hidden: Variable,
    weight_ih: Variable,
    weight_hh: Variable,
    *others: Variable,
    given: Sequence[str] = (),
    reverse: bool = False,
    activation: str = "tanh",
) -> Values:
    """Elman's network."""
    optional = _checked(1, x, [hidden], weight_ih, weight_hh, others, given)
    activate = RNN_ACTIVATIONS[choice("activation", activation, list(RNN_ACTIVATIONS))]

    def step(projected: Variable, entering: Variable, states: Values) -> Values:
        return [activate(projected + dot(entering, transposed(weight_hh)))]

    return recur(step, x, [hidden], weight_ih, _biases(optional), optional, reverse)


RECURRENT = (lstm, gru, simple_rnn)


def inputs_by_use(op: Op) -> tuple[Values, dict[str, Variable]]:
    """A recurrent op's inputs up to its weights, and the rest by name."""
    count = len(op.inputs) - len(given := op.attrs["given"])
    return op.inputs[:count], dict(zip(given, op.inputs[count:], strict=True))


def gates(x: Variable, count: int) -> Values:
    return split.apply(x, sections=[x.shape[-1] // count] * count)


def recur(
    cell: Cell,
    x: Variable,
    firsts: Values,
    weight_ih: Variable,
    bias: Variable | None,
    optional: Optional,
    reverse: bool,
) -> Values:
    """Run `cell` along the steps of `x`. Gives the outputs, and then the last states."""
    steps, count, mask = x.shape[1], len(firsts), optional.get("state_mask")
    sequences = {key: moved_axis(optional[key], 1, 0) for key in UPDATES if key in optional}
    x = moved_axis(x, 1, 0)
    if "lengths" in optional:
        lengths = check_range(optional["lengths"], low=0, high=steps, what="sequence length")
        sequences["is_live"] = iota(shape=(steps, 1, 1)) < lengths[:, None]
        x = where(sequences["is_live"], x, 0)  # NaN as padding must not reach a gradient.
    projected = dot(x, transposed(weight_ih))
    sequences["projected"] = projected if bias is None else projected + bias

    # The masked state is a carry too, so that the cell's own kernel computes it.
    def carried(states: Values) -> Values:
        return states if mask is None else [*states, states[0] * mask]

    def turn(carries: Values, rows: Values) -> tuple[Values, Values]:
        row, old = dict(zip(sequences, rows, strict=True)), carries[:count]
        new = list(cell(row["projected"], carries[0 if mask is None else -1], old))
        for i, key in enumerate(UPDATES[:count]):
            new[i] = row[key] * new[i] + (1 - row[key]) * old[i] if key in row else new[i]
        if "is_live" not in row:
            return carried(new), new[:1]
        new = [where(row["is_live"], *pair) for pair in zip(new, old, strict=True)]
        return carried(new), [where(row["is_live"], new[0], 0)]

    reverse = flag("reverse", reverse)
    last, (outputs,) = scanned(turn, carried(firsts), [*sequences.values()], steps, reverse)
    return moved_axis(outputs, 0, 1), *last[:count]


def _biases(optional: Optional) -> Variable | None:
    first, second = optional.get("bias_ih"), optional.get("bias_hh")
    return second if first is None else first if second is None else first + second


def _checked(
    count: int,
    x: Variable,
    states: Values,
    weight_ih: Variable,
    weight_hh: Variable,
    others: Values,
    given: Sequence[str],
) -> Optional:
    if x.ndim != 3 or weight_hh.ndim != 2:
        raise ShapeError(f"expected [batch, steps, features] and matrices, got {x.type}")
    if len(set(given)) != len(others) or len(given) != len(others):
        raise ValueError(f"given must name each of the {len(others)} inputs after the weights")
    known = OPTIONAL[: len(OPTIONAL) - len(UPDATES) + len(states)]
    optional = {choice("given", key, known): y for key, y in zip(given, others, strict=True)}
    (batch, steps, features), size = x.shape, weight_hh.shape[1]
    shapes = dict.fromkeys(("bias_ih", "bias_hh"), (count * size,)) | {"lengths": (batch,)}
    expected = {
        **shapes,
        "state_mask": (batch, size),
        **dict.fromkeys(UPDATES, (batch, steps, size)),
    }
    same_shape(weight_ih.shape, (count * size, features), "weight_ih does not fit the input")
    same_shape(weight_hh.shape, (count * size, size), "weight_hh has the wrong shape")
    for state in states:
        same_shape(state.shape, (batch, size), "a first state must be [batch, size]")
    for key, y in optional.items():
        same_shape(y.shape, expected[key], f"{key} has the wrong shape")
    floats = (y for key, y in optional.items() if key != "lengths")
    common_dtype(FLOATS, x, *states, weight_ih, weight_hh, *floats)
    if "lengths" in optional:
        common_dtype(INTEGERS, optional["lengths"])
    return optional

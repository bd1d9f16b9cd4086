"""Loops and recurrent cells, against formulas that take one row and one step at a time."""

import numpy as np

from graphdrop import layers, ops
from samples.sample import Sample, between, real, whole

LENGTHS = [{"n": 0, "m": 3}, {"n": 1, "m": 2}, {"n": 5, "m": 19}]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_cell(projected, product, hidden, cell):
    i, f, g, o = np.split(projected + product, 4)
    cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(cell), cell


def gru_cell(projected, product, hidden):
    (xr, xz, xn), (hr, hz, hn) = np.split(projected, 3), np.split(product, 3)
    z = sigmoid(xz + hz)
    return [(1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * hidden]


def rnn_cell(projected, product, hidden):
    return [np.tanh(projected + product)]


CELLS = {"lstm": lstm_cell, "gru": gru_cell, "simple_rnn": rnn_cell}


def recurrence(kind, x, states, weight_ih, weight_hh, reverse=False, **given):
    """The outputs and the last states of one direction."""
    outputs, lasts = np.zeros((*x.shape[:2], weight_hh.shape[1])), [np.array(s) for s in states]
    for row in range(len(x)):
        old = [state[row] for state in states]
        length = given["lengths"][row] if "lengths" in given else x.shape[1]
        for step in range(length)[:: -1 if reverse else 1]:
            entering = old[0] * given["state_mask"][row] if "state_mask" in given else old[0]
            projected = weight_ih @ x[row, step] + given.get("bias_ih", 0)
            new = list(CELLS[kind](projected, weight_hh @ entering + given.get("bias_hh", 0), *old))
            for i, key in enumerate(["hidden_updates", "cell_updates"]):
                if key in given:
                    new[i] = old[i] + given[key][row, step] * (new[i] - old[i])
            outputs[row, step], old = new[0], new
        for last, state in zip(lasts, old, strict=True):
            last[row] = state
    return [outputs, *lasts]


def recurrent(kind, gates, states, label, reverse=False, **optional):
    def build(*inputs):
        y, *lasts = getattr(ops, kind).apply(*inputs, given=[*optional], reverse=reverse)
        return layers.concat([y, *(last[:, None] for last in lasts)], axis=1)

    def formula(x, *rest):
        given = dict(zip(optional, rest[states + 2 :], strict=True))
        y, *lasts = recurrence(kind, x, rest[:states], *rest[states : states + 2], reverse, **given)
        return np.concatenate([y, *(last[:, None] for last in lasts)], axis=1)

    inputs = [real("n", "m", 2), *[between(-1, 1, "n", 3)] * states]
    inputs += [between(-0.6, 0.6, 3 * gates, 2), between(-0.6, 0.6, 3 * gates, 3)]
    return Sample(kind, build, formula, *inputs, *optional.values(), label=label, sizes=LENGTHS)


def smoothed(xs, first, w):
    def turn(h, x):
        h = layers.tanh(h @ w + x)
        return h, h * x

    last, ys = layers.scan(turn, first, xs, reverse=True)
    return layers.concat([last[None], ys])


def smoothed_by_hand(xs, h, w):
    ys = np.zeros(xs.shape)
    for t in reversed(range(len(xs))):
        h = np.tanh(h @ w + xs[t])
        ys[t] = h * xs[t]
    return np.concatenate([h[None], ys])


SAMPLES = [
    Sample(
        "scan",
        smoothed,
        smoothed_by_hand,
        *(real("m", "n", 3), real("n", 3), between(-0.5, 0.5, 3, 3)),
    ),
    recurrent("lstm", 4, 2, "plain", bias_ih=real(12), bias_hh=real(12)),
    recurrent(
        "lstm",
        4,
        2,
        "masked",
        reverse=True,
        lengths=whole(0, 3, "n"),
        state_mask=between(0, 2, "n", 3),
        hidden_updates=between(0, 1, "n", "m", 3),
        cell_updates=between(0, 1, "n", "m", 3),
    ),
    recurrent("gru", 3, 1, "", bias_ih=real(9), bias_hh=real(9), lengths=whole(0, 3, "n")),
    recurrent("simple_rnn", 1, 1, "", reverse=True, bias_hh=real(3)),
]

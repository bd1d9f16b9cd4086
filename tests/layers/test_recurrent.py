"""The recurrent layers, against a NumPy loop that is given their masks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples.loops import CELLS, recurrence
from support import op_types

import graphdrop as gd
from graphdrop import layers, ops

RATES = {
    "dropout_prob": 0.1,
    "input_dropout": 0.2,
    "recurrent_dropout": 0.3,
    "weight_dropout": 0.4,
    "zoneout": 0.25,
}
LENGTHS = np.array([6, 0, 1, 4])


def sequences(steps=6):
    return np.random.default_rng(0).normal(size=(4, steps, 3))


def network(kind, **options):
    """The outputs, and then each state, of two bidirectional layers."""
    x, lengths = gd.data("x", ["n", "t", 3], "float64"), gd.data("lengths", ["n"], "int32")
    options = {"num_layers": 2, "bidirectional": True, "sequence_length": lengths, **options}
    y, state = getattr(layers, kind)(x, 5, name="rnn", **options)
    return [y, *state] if kind == "lstm" else [y, state]


def by_hand(kind, state, x, factor):
    """`factor(keyword, shape)` gives each mask, as it multiplies, in the order of the layers."""
    count, lasts = 1 + (kind == "lstm"), []
    for level in range(2):
        x = x * factor("dropout_prob", x.shape) if level else x
        x, outputs = x * factor("input_dropout", (4, 1, x.shape[2])), []
        for suffix in ("", "_reverse"):
            keys = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            given = {key: state[f"rnn.{key}_l{level}{suffix}"] for key in keys}
            given["weight_hh"] = given["weight_hh"] * factor(
                "weight_dropout", given["weight_hh"].shape
            )
            given["state_mask"] = factor("recurrent_dropout", (4, 5))
            for key in ["hidden_updates", "cell_updates"][:count]:
                given[key] = factor("zoneout", (4, 6, 5))
            firsts = np.zeros((count, 4, 5))
            y, *last = recurrence(kind, x, firsts, reverse=bool(suffix), lengths=LENGTHS, **given)
            outputs.append(y)
            lasts.append(last)
        x = np.concatenate(outputs, axis=2)
    return [x, *np.swapaxes(lasts, 0, 1)]


@pytest.mark.parametrize("kind", CELLS)
def test_the_five_dropouts_follow_their_formulas_in_both_modes(program, exe, kind):
    results, feed = network(kind, **RATES), {"x": sequences(), "lengths": LENGTHS}
    masks = [
        layers.dropout_mask(op.outputs[0]) for op in program.ops if op.definition is ops.dropout
    ]
    found = exe.run(program, feed, results + masks)
    drawn = iter(found[len(results) :])

    def in_training(keyword, shape):
        mask = next(drawn)
        varying = mask[:, :1] if keyword == "input_dropout" else mask
        assert varying.shape == shape
        assert (mask == varying).all()
        return varying / (1 if keyword == "zoneout" else 1 - RATES[keyword])

    def in_test(keyword, shape):
        return np.full(shape, 1 - RATES[keyword] if keyword == "zoneout" else 1)

    model = gd.optimize_for_inference(program, results)
    assert "dropout" not in str(model)
    assert "state_mask" not in str(model)
    for actual, factor in [(found, in_training), (exe.run(model, feed), in_test)]:
        for y, expected in zip(
            actual, by_hand(kind, program.state, feed["x"], factor), strict=False
        ):
            assert_allclose(y, expected, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("kind", CELLS)
def test_gradients_pass_through_every_mask(program, kind):
    results = network(kind, bidirectional=False, **RATES)
    gd.testing.assert_gradients(program, results, feed={"x": sequences(), "lengths": LENGTHS})


def test_padding_reaches_nothing_even_if_it_is_nan(program, exe):
    y, hidden, cell = network("lstm")
    slopes = gd.gradients([y, hidden, cell], program.parameters()[:2])
    padded = np.where(np.arange(6)[:, None] < LENGTHS[:, None, None], sequences(), np.nan)
    runs = [
        exe.run(program, {"x": x, "lengths": LENGTHS}, [y, *slopes]) for x in (padded, sequences())
    ]
    for a, b in zip(*runs, strict=True):
        assert_array_equal(a, b)
    with pytest.raises(ValueError, match=r"sequence length 7 at \[1\].* expected 0 to 6"):
        exe.run(program, {"x": padded, "lengths": [1, 7, 0, 0]}, [y])


def test_a_state_that_is_fed_back_continues_the_sequence(program, exe):
    first = [gd.data(name, [2, "n", 5]) for name in "hc"]
    y, state = layers.lstm(gd.data("x", ["n", "t", 3]), 5, num_layers=2, initial_state=first)
    x, zeros = sequences().astype("float32"), np.zeros((2, 4, 5), "float32")
    whole, h, c, pieces = (
        exe.run(program, {"x": x, "h": zeros, "c": zeros}, [y])[0],
        zeros,
        zeros,
        [],
    )
    for piece in np.split(x, [0, 1, 4], axis=1):
        outputs, h, c = exe.run(program, {"x": piece, "h": h, "c": c}, [y, *state])
        pieces.append(outputs)
    assert_allclose(np.concatenate(pieces, axis=1), whole, atol=1e-6)


def test_monte_carlo_samples_are_the_live_clones_runs(program, exe):
    (y, _), feed = network("gru", **RATES), {"x": sequences(), "lengths": LENGTHS}
    live = program.clone(keep_dropout=True)
    expected = [exe.run(live, feed, [y])[0] for _ in range(3)]
    assert_allclose(gd.mc_predict(exe, program, feed, y, 3).samples, expected, atol=1e-13)


def test_a_hundred_thousand_steps_train(program):
    x = gd.data("x", [None, None, 1])
    y, _ = layers.gru(x, 4, recurrent_dropout=0.1)
    loss = layers.mean((layers.fc(y, 1, num_flatten_dims=2) - x) ** 2)
    gd.optimizer.Adam(0.05).minimize(loss)
    feed = {"x": np.sin(np.arange(100_000, dtype="float32") / 9).reshape(1, -1, 1)}
    losses = [gd.Executor().run(program, feed, [loss])[0] for _ in range(12)]
    assert losses[-1] < losses[0] / 2


def test_results_do_not_depend_on_the_threads(program):
    y, _ = layers.lstm(gd.data("x", [None, None, 16]), 96, recurrent_dropout=0.2)
    fetches = [y, *gd.gradients(y * y, program.parameters())]
    live = program.clone(keep_dropout=True)
    feed, runs = {"x": np.random.default_rng(0).normal(size=(37, 9, 16)).astype("float32")}, []
    for threads in (1, 2, 3):
        live.draws = 0
        runs.append(gd.Executor(threads=threads).run(live, feed, fetches))
    for other in runs[1:]:
        for a, b in zip(runs[0], other, strict=True):
            assert_array_equal(a, b)


def test_without_dropout_a_layer_is_one_op_per_direction(program):
    y, _, _ = network("lstm", num_layers=1)
    assert op_types(gd.optimize_for_inference(program, [y])) == [
        "fill_constant",
        "lstm",
        "lstm",
        "concat",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zoneout": 1.5}, "zoneout"),
        ({"num_layers": 0}, "num_layers"),
        ({"initial_state": np.zeros((1, 4, 5))}, r"\(hidden, cell\)"),
        ({"initial_state": [np.zeros((4, 5))] * 2}, "layers . directions, batch, size"),
        ({"sequence_length": np.ones(4)}, "integers"),
    ],
)
def test_bad_arguments_are_named(program, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layers.lstm(gd.data("x", [4, None, 3]), 5, **options)
    assert not program.ops
    assert not program.state


def test_dropout_between_one_layer_warns():
    with pytest.warns(UserWarning, match="between layers"):
        layers.gru(gd.data("x", [4, None, 3]), 5, dropout_prob=0.5)


def test_max_norm_limits_each_units_incoming_weights(program):
    x = gd.data("x", [None, None, 3])
    y, _ = layers.gru(x, 5, weight_dropout=0.1, name="rnn")
    w = gd.parameter("w", np.ones((2, 5), "float32"))
    _, ys = layers.scan(lambda _, row: (None, row @ w.T), None, y)
    gd.optimizer.SGD(0.0, max_norm=0.01).minimize(layers.mean(ys))
    gd.Executor().run(program, {"x": sequences()})
    for name in ("rnn.weight_ih_l0", "rnn.weight_hh_l0", "w"):
        assert_allclose(np.linalg.norm(program.state[name], axis=1), 0.01, rtol=1e-4)

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import DOWNGRADE, UPSCALE, batch, classifier, onnx_runner, reference_mask

import graphdrop as gd
from graphdrop import layers
from graphdrop.passes import set_dropout_rate
from graphdrop.schedules import Linear

EXE = gd.Executor(jit=False)
X = np.random.default_rng(0).normal(size=(6, 5, 4))
upscaling = partial(layers.dropout, dropout_implementation=UPSCALE)


@gd.op
def block(x, *, rate):
    return layers.tanh(upscaling(layers.fc(x, 4, 2), rate))


def looped(x, rate):
    def turn(carry, row):
        new = layers.tanh(upscaling(layers.fc(carry, 4), rate) + row)
        return new, new

    rows = layers.transpose(x, [1, 0, 2])
    return layers.transpose(layers.scan(turn, x[:, 0], rows)[1], [1, 0, 2])


def recurrent(x, rate):
    kinds = ("dropout_prob", "input_dropout", "recurrent_dropout", "weight_dropout")
    return layers.lstm(x, 4, num_layers=2, **dict.fromkeys(kinds, rate))[0]


PLACES = {
    "dropout": upscaling,
    "spatial": layers.spatial_dropout,
    "alpha": layers.alpha_dropout,
    "gaussian": layers.gaussian_dropout,
    "concrete": layers.concrete_dropout,
    "masked": lambda x, rate: x * layers.dropout_mask(upscaling(x, rate)).astype("float64"),
    "op": lambda x, rate: block(x, rate=rate),
    "scan": looped,
    "concrete in a scan": lambda x, rate: layers.scan(
        lambda c, _: (layers.concrete_dropout(c, rate), c), x, length=2
    )[0],
    "lstm": recurrent,
}


def built(place, rate):
    with gd.program_guard(gd.Program(seed=1)) as program:
        y = place(layers.fc(gd.data("x", [None, 5, 4], "float64"), 4, 2), rate)
        program.outputs = y
        gd.optimizer.SGD(0.1).minimize(layers.mean(layers.square(y - 1)))
    return program


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_loaded_model_trains_as_if_built_at_the_new_rate(place, tmp_path):
    original, expected = built(place, 0.5), built(place, 0.2)
    gd.save(original, tmp_path / "model")
    loaded = gd.load(tmp_path / "model")
    changed = set_dropout_rate(loaded, 0.2)
    gd.verify(changed)
    for _ in range(2):
        np.testing.assert_allclose(*(EXE.run(p, {"x": X}) for p in (changed, expected)), atol=1e-12)
    assert str(loaded) == str(original)
    np.testing.assert_equal(dict(loaded.state), dict(original.state))


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_monte_carlo_by_rows_follows_the_new_rate(place, monkeypatch):
    changed, expected = set_dropout_rate(built(place, 0.5), 0.2), built(place, 0.2)
    live = expected.clone(keep_dropout=True)
    runs = [EXE.run(live, {"x": X})[0] for _ in range(2)]
    monkeypatch.setattr(gd.uncertainty.monte_carlo, "CHUNK_BYTES", 700)
    samples = gd.mc_predict(EXE, changed, {"x": X}, changed.outputs, 2).samples
    np.testing.assert_allclose(samples, runs, atol=1e-12)


@pytest.mark.parametrize("new", [0, 0.6, 1, Linear("iteration", 0.6, 0.1, 9)])
@pytest.mark.parametrize("old", [0.25, Linear("iteration", 0.25, 0.9, 9), None])
def test_a_dropout_that_scales_in_test_mode_keeps_that_scale(program, old, new):
    x = gd.data("x", [None, 5, 4], "float64")
    y = layers.dropout(x, old or gd.data("p", []), dropout_implementation=DOWNGRADE, name="y")
    program.outputs = [y, *gd.gradients(y, x)]
    changed, feed = set_dropout_rate(program, new), {"x": X} | ({} if old else {"p": 0.25})
    np.testing.assert_array_equal(EXE.run(changed.clone(for_test=True), feed, "y")[0], X * 0.75)
    p = 0.6 if isinstance(new, Linear) else new
    factors = reference_mask(X.shape, p, seed=1) * 0.75 / (1 - p or 1)
    np.testing.assert_allclose(EXE.run(changed, feed), [X * factors, factors])


def test_zoneout_keeps_its_test_mode_too():
    program = built(lambda x, rate: layers.gru(x, 4, zoneout=rate)[0], 0.3)
    expected = EXE.run(program.clone(for_test=True), {"x": X})
    np.testing.assert_allclose(EXE.run(set_dropout_rate(program, 0), {"x": X}), expected)


def test_only_the_chosen_change_and_noise_only_by_name(program):
    x = gd.data("x", [None, 5, 4])
    noisy = layers.gaussian_noise(upscaling(x, 0.5, name="first"), 2, name="noisy")
    y = block(upscaling(noisy, 0.5), rate=0.5)

    def rates(given):
        found = gd.passes.inline_ops(set_dropout_rate(program, given)).ops
        return [op.attrs.get("dropout_prob") or op.attrs["stddev"] for op in found if op.is_random]

    assert rates(0.1) == [0.1, 2, 0.1, 0.1]
    assert rates({"first": 0.1, y: 0.3, "noisy": 4}) == [0.1, 4, 0.5, 0.3]


def test_an_onnx_dropout_keeps_its_switch_and_is_written_back(tmp_path):
    tensor = helper.make_tensor_value_info
    graph = helper.make_graph(
        [helper.make_node("Dropout", ["x", "", "on"], ["y"])],
        "model",
        [tensor("x", TensorProto.FLOAT, [None]), tensor("on", TensorProto.BOOL, [])],
        [tensor("y", TensorProto.FLOAT, [None])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, tmp_path / "model.onnx")
    changed = set_dropout_rate(gd.onnx.load(tmp_path / "model.onnx"), 0.75)
    for run in (partial(EXE.run, changed), onnx_runner(changed, tmp_path / "changed.onnx")):
        off, on = (
            run({"x": np.ones(4000, "float32"), "on": np.array(b)})[0] for b in (False, True)
        )
        assert (set(off), set(on)) == ({1}, {0, 4})
        assert (on == 0).mean() == pytest.approx(0.75, abs=0.04)


def test_the_inference_model_is_as_before():
    before = classifier(gd.optimizer.Adam())
    models = [
        gd.optimize_for_inference(p, "logits") for p in (before, set_dropout_rate(before, 0.6))
    ]
    assert [op.type for op in models[1].ops] == ["fc", "relu", "fc"]
    np.testing.assert_array_equal(*(EXE.run(model, batch()) for model in models))


def test_what_cannot_be_changed_is_refused(program):
    @gd.op(grad=lambda g, y, x: [g])
    def straight_through(x):
        return upscaling(x, 0.5)

    x = gd.data("x", [3])
    with pytest.raises(ValueError, match="no dropout to change"):
        set_dropout_rate(program, 0.1)
    layers.concrete_dropout(upscaling(straight_through(x), 0.5, name="plain"), name="learned")
    for given, message in [
        (0.1, "cannot reach inside this straight_through"),
        ({"x": 0.1}, "is not the result of a dropout"),
        ({"plane": 0.1}, "no .* named 'plane'"),
        ({"plain": 1.5}, "must be from 0 to 1"),
        ({"learned": 1}, "below 1"),
        ({"learned": Linear("epoch", 0, 0.5, 3)}, "only to a number"),
    ]:
        with pytest.raises(ValueError, match=message):
            set_dropout_rate(program, given)

"""Loops and recurrent layers as ONNX Runtime runs them."""

from collections import Counter

import numpy as np
import onnx
import pytest
from harmless import nodes_in
from onnx_support import NODES, assert_agree, normal
from support import UPSCALE, onnx_runner

import graphdrop as gd
from graphdrop import layers


def counted(path):
    return Counter(node.op_type for node in nodes_in(onnx.load(path)))


def without_a_sequence(x):
    first = layers.reduce_sum(x, dim=0)
    return layers.scan(lambda h, _: (h * 0.5 + 1, h), first, length=x.shape[0] // 2)


def without_a_carry(x):
    return layers.scan(lambda _, row: (None, layers.softmax(row)), None, x, reverse=True)[1:]


def passing_on(x):
    total = layers.reduce_sum(x, dim=0)
    (a, b), ys = layers.scan(lambda h, row: ((h[1], h[0]), (row, row, total)), (total, -total), x)
    return a, b, *ys


def nested(x):
    def outer(h, row):
        last, ys = layers.scan(lambda c, r: (layers.tanh(c + r), c * r), h, row, reverse=True)
        return layers.relu(layers.fc(last[None], 3))[0], ys

    return layers.scan(outer, layers.reduce_sum(x, dim=[0, 1]), x)


@pytest.mark.parametrize("build", [without_a_sequence, without_a_carry, passing_on, nested])
@pytest.mark.parametrize(("dtype", "opset"), [("float32", 13), ("float16", 18)])
def test_a_loop_and_its_gradients(build, dtype, opset, tmp_path):
    with gd.program_guard(gd.Program(seed=0)) as program:
        x = gd.data("x", ["t", "n", 3], dtype)
        results = [*build(x)]
        loss = sum(layers.reduce_sum(layers.sin(y)) for y in results)
        program.outputs = [*results, *gd.gradients(loss, [x, *program.parameters()])]
    run = onnx_runner(program, tmp_path / "model.onnx", opset=opset)
    for shape in [(0, 2, 3), (1, 2, 3), (5, 4, 3)]:
        feed = {"x": normal(*shape).astype(dtype)}
        assert_agree(run(feed), NODES.run(program, feed), 1e-5 if dtype == "float32" else 1e-2)


def dropping():
    with gd.program_guard(gd.Program(seed=0)) as program:
        x = gd.data("x", [None, 2000])

        def turn(h, row):
            y = layers.dropout(row, 0.25, dropout_implementation=UPSCALE)
            return h + layers.relu(y), y

        program.outputs = layers.scan(turn, x[0], x)
    return program


def test_a_live_dropout_is_new_at_each_turn(tmp_path):
    path = tmp_path / "model.onnx"
    total, ys = onnx_runner(dropping(), path)({"x": np.ones((3, 2000), "float32")})
    np.testing.assert_allclose(total, 1 + ys.sum(axis=0), rtol=1e-6)
    np.testing.assert_allclose(np.unique(ys), [0, 1 / 0.75], rtol=1e-6)
    assert abs(ys.all(axis=0).mean() - 0.75**3) < 0.05
    assert counted(path)["Relu"] == 1


def test_masks_that_two_loops_share_are_refused(tmp_path):
    with gd.program_guard(program := dropping()):
        program.outputs = [program.outputs[0], *gd.gradients(program.outputs[0], program.inputs)]
    with pytest.raises(ValueError, match="cannot draw one loop's masks again"):
        gd.onnx.save(program, tmp_path / "model.onnx")


KINDS = {"lstm": "LSTM", "gru": "GRU", "simple_rnn": "RNN"}
RATES = dict.fromkeys(["dropout_prob", "input_dropout", "recurrent_dropout", "weight_dropout"], 0.2)


def network(kind, is_fed=False, dtype="float32", **options):
    with gd.program_guard(gd.Program(seed=0)) as program:
        x = gd.data("x", ["n", "t", 3], dtype)
        if is_fed:
            state = gd.data("state", [2 + 2 * options["bidirectional"], "n", 4], dtype)
            options["initial_state"] = (state, -state) if kind == "lstm" else state
        if is_fed == "with lengths":
            options["sequence_length"] = gd.data("lengths", ["n"], "int64")
        y, last = getattr(layers, kind)(x, 4, num_layers=2, **options)
        program.outputs = [y, *(last if kind == "lstm" else [last])]
    return program


def feeds(program):
    for steps in (0, 1, 5):
        made = {"x": normal(3, steps, 3), "lengths": np.array([steps, 0, steps // 2])}
        made["state"] = normal(program.outputs[1].shape[0], 3, 4)
        yield {x.name: made[x.name].astype(x.dtype) for x in program.inputs}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("is_fed", "bidirectional", "dtype"),
    [(False, True, "float16"), (True, False, "float32"), ("with lengths", True, "float32")],
)
def test_a_layer_is_one_node_with_stored_weights(kind, is_fed, bidirectional, dtype, tmp_path):
    relu = {"activation": "relu"} if kind == "simple_rnn" and is_fed else {}
    program = network(kind, is_fed, dtype, bidirectional=bidirectional, **RATES, **relu)
    run = onnx_runner(gd.optimize_for_inference(program), path := tmp_path / "model.onnx")
    graph = onnx.load(path).graph
    weights = [
        name for node in graph.node if node.op_type == KINDS[kind] for name in node.input[1:4]
    ]
    stored = {t.name: np.prod(t.dims) for t in graph.initializer if t.data_type != t.INT64}
    assert sum(map(stored.get, weights)) == sum(array.size for array in program.state.values())
    assert sum(size > 1 for size in stored.values()) == len(weights) == 6
    assert counted(path).keys().isdisjoint(["Loop", "Dropout", "Mul", "RandomUniformLike"])
    for feed in feeds(program):
        expected = NODES.run(program.clone(for_test=True), feed)
        assert_agree(run(feed), expected, 1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.parametrize("options", [{"zoneout": 0.2}, {"dtype": "float64"}], ids=str)
def test_what_the_operator_lacks_is_written_as_a_loop(options, tmp_path):
    program = network("lstm", "with lengths", bidirectional=False, **options)
    model = gd.optimize_for_inference(program)
    run = onnx_runner(model, path := tmp_path / "model.onnx")
    assert (counted(path)["Loop"], counted(path)["Dropout"]) == (2, 0)
    for feed in feeds(program):
        assert_agree(run(feed), NODES.run(model, feed))


def test_a_direction_that_starts_where_the_other_ends_has_its_own_node(tmp_path):
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, w = gd.data("x", [2, 5, 3]), gd.parameter("w", normal(3, 3))
        _, last = gd.ops.simple_rnn.apply(x, x[:, 0], w, w)
        program.outputs = gd.ops.simple_rnn.apply(x, last, w, w, reverse=True)
    run, feed = onnx_runner(program, path := tmp_path / "model.onnx"), {"x": normal(2, 5, 3)}
    assert_agree(run(feed), NODES.run(program, feed))
    assert counted(path)["RNN"] == 2
    assert sum(t.data_type == t.FLOAT for t in onnx.load(path).graph.initializer) == 1

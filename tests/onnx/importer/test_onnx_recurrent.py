"""LSTM, GRU and RNN with each of their inputs and attributes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from harmless import assert_harmless
from onnx_support import (
    NODES,
    assert_agree,
    assert_runs_alike,
    loaded,
    model_of,
    normal,
    operators,
    session,
    without_source,
    written,
)
from support import op_types

import graphdrop as gd
from graphdrop import layers

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = 'direction="bidirectional"'


def recurrent(kind, attributes="", inputs="B, lengths, h", opset=14, **tensors):
    ways, rows = 1 + (BOTH in attributes), GATES[kind] * 4
    shapes = {"W": (ways, rows, 3), "R": (ways, rows, 4), "B": (ways, 2 * rows), "P": (ways, 12)}
    used = ["W", "R", *inputs.split(", ")]
    weights = {name: normal(*shapes[name], seed=1) / 2 for name in used if name in shapes}
    state = f"float[n,{ways},4]" if "layout=1" in attributes else f"float[{ways},n,4]"
    fed = {"lengths": "int32[n] lengths", "h": f"{state} h", "c": f"{state} c"}
    fed = [fed[name] for name in used if name in fed.keys() - tensors]
    x = "float[n,t,3] x" if "layout=1" in attributes else "float[t,n,3] x"
    lasts = ["last", "cell"][: 1 + (kind == "LSTM")]
    return model_of(
        f"""({", ".join([x, *fed])})
            => (float[?,?,?,4] y, {", ".join(f"{state} {y}" for y in lasts)})
        {{ y, {", ".join(lasts)} = {kind}<{", ".join(filter(None, ["hidden_size=4", attributes]))}>
           (x, {", ".join(filter(None, used))}) }}""",
        opset,
        **weights | tensors,
    )


def feed_for(model, steps=5):
    ways = model.graph.initializer[0].dims[0]
    made = {"x": normal(steps, 3, 3), "lengths": np.array([steps, 0, 1], "int32")}
    made |= {"h": normal(ways, 3, 4), "c": normal(ways, 3, 4, seed=1)}
    return {x.name: made[x.name] for x in model.graph.input}


ALL = "B, lengths, h, c"
# Each with the op that it is read as.
CASES = {
    "LSTM": ("lstm", recurrent("LSTM", BOTH, ALL)),
    "LSTM of opset 7": ("lstm", recurrent("LSTM", 'direction="reverse"', "", 7)),
    "LSTM with a cell alone": ("lstm", recurrent("LSTM", inputs='"", "", "", c', opset=22)),
    "peepholes": ("scan", recurrent("LSTM", f"{BOTH}, clip=0.7", f"{ALL}, P")),
    "input_forget": ("scan", recurrent("LSTM", "input_forget=1", "")),
    "LSTM's activations": (
        "scan",
        recurrent(
            "LSTM",
            f"""{BOTH}, activation_alpha=[0.3, 0.1, 0.8, 0.6], activation_beta=[0.4, 1.2],
            activations=["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]""",
        ),
    ),
    "GRU": ("gru", recurrent("GRU", f"{BOTH}, linear_before_reset=1")),
    "GRU that resets first": ("scan", recurrent("GRU", BOTH)),
    "GRU's clip": ("scan", recurrent("GRU", "clip=0.6, linear_before_reset=1")),
    "GRU's activations": (
        "scan",
        recurrent(
            "GRU",
            'activations=["Sigmoid", "Affine"], activation_alpha=[0.5], activation_beta=[0.1]',
            "",
        ),
    ),
    "RNN": ("simple_rnn", recurrent("RNN", f'{BOTH}, activations=["Relu", "Tanh"]')),
    "RNN's clip": ("scan", recurrent("RNN", 'clip=0.9, activations=["Softplus"]')),
    "a threshold": (
        "scan",
        recurrent(
            "RNN", 'activations=["ThresholdedRelu"], activation_alpha=[0.2], activation_beta=[0.0]'
        ),
    ),
}


@pytest.mark.parametrize(("op", "model"), CASES.values(), ids=CASES)
def test_it_runs_and_is_written_back_as_it_came(op, model, tmp_path):
    program = assert_runs_alike(model, tmp_path, feed_for(model), feed_for(model, 1))
    assert {"lstm", "gru", "simple_rnn", "scan", "opaque"} & {*op_types(program)} == {op}
    assert assert_harmless(written(model, tmp_path), tmp_path).graph.node == model.graph.node


@pytest.mark.parametrize(("kind", "inputs"), [("LSTM", ALL), ("GRU", "B, lengths, h")])
def test_the_batch_may_come_first(kind, inputs, tmp_path):
    """ONNX Runtime lacks that layout."""
    usual = recurrent(kind, BOTH, inputs)
    feed = feed_for(usual)
    y, *lasts = session(usual).run(None, feed)
    program = loaded(recurrent(kind, f"{BOTH}, layout=1", inputs), tmp_path)
    swapped = {name: x.swapaxes(0, 1) if x.ndim > 1 else x for name, x in feed.items()}
    expected = [y.transpose(2, 0, 1, 3), *(last.swapaxes(0, 1) for last in lasts)]
    assert_agree(NODES.run(program, swapped), expected)


@pytest.mark.parametrize("name", ["LSTM", "peepholes", "GRU", "GRU that resets first", "RNN"])
def test_a_step_of_training_follows_the_runtimes_slope(name, tmp_path):
    model, rate = CASES[name][1], 1e-3
    program, feed = loaded(model, tmp_path), feed_for(model)
    before = {name: array.copy() for name, array in program.state.items()}
    assert before.keys() == {tensor.name for tensor in model.graph.initializer}
    with gd.program_guard(program):
        outputs = program.outputs
        gd.optimizer.SGD(rate).minimize(sum(map(layers.reduce_sum, outputs)) * 0.1)
    NODES.run(program, feed)
    trained = gd.optimize_for_inference(program, outputs)
    gd.onnx.save(trained, tmp_path / "trained.onnx")
    assert onnx.load(tmp_path / "trained.onnx").graph.node == model.graph.node
    old, new = (
        sum(y.sum(dtype="float64") for y in session(each).run(None, feed)) * 0.1
        for each in (model, tmp_path / "trained.onnx")
    )
    steps = [((program.state[name] - array) ** 2).sum() for name, array in before.items()]
    assert all(steps)
    np.testing.assert_allclose(old - new, sum(steps) / rate, rtol=0.03)


def test_a_first_state_trains_unless_it_is_zeros(tmp_path):
    model = recurrent("LSTM", "", '"", "", h, c', h=np.zeros((1, 3, 4), "f"), c=normal(1, 3, 4))
    assert {x.name for x in loaded(model, tmp_path).parameters()} == {"W", "R", "c"}


def test_without_its_file_it_has_the_same_node_and_weights(tmp_path):
    model = recurrent("LSTM", BOTH, "B")
    gd.onnx.save(without_source(loaded(model, tmp_path)), path := tmp_path / "saved.onnx")
    assert operators(path).count("LSTM") == 1
    assert all(tensor in onnx.load(path).graph.initializer for tensor in model.graph.initializer)


@pytest.mark.parametrize("kind", ["lstm", "gru", "simple_rnn"])
def test_our_own_export_loads_back(kind, tmp_path):
    with gd.program_guard(gd.Program(seed=0)) as original:
        x = gd.data("x", ["n", "t", 3])
        original.outputs = getattr(layers, kind)(x, 4, bidirectional=True, name="y")[:1]
    gd.onnx.save(original, tmp_path / "model.onnx")
    program, feed = gd.onnx.load(tmp_path / "model.onnx"), {"x": normal(2, 5, 3)}
    given = [op.attrs["given"] for op in program.ops if op.type == kind]
    assert given == [("bias_ih", "bias_hh")] * 2
    assert_agree(NODES.run(program, feed), NODES.run(original, feed))


def test_a_length_past_the_steps_is_refused(tmp_path):
    model = CASES["GRU"][1]
    feed = feed_for(model) | {"lengths": np.array([6, 1, 1])}
    with pytest.raises(ValueError, match="sequence length"):
        NODES.run(loaded(model, tmp_path), feed)

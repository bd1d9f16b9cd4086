"""Valid files that exporters seldom write keep their results."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import (
    NODES,
    assert_agree,
    assert_runs_alike,
    floats,
    loaded,
    model_of,
    normal,
    operators,
    session,
)

import graphdrop as gd

X = {"x": normal(3, 4)}
LOCAL = '<domain: "local", opset_import: ["": 19, "local": 1]>'


def graph(body, opset=19, inputs="float[n,4] x", outputs="float[?,4] y", after="", **tensors):
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }} {after}", opset, **tensors)


def saved(program, folder):
    gd.onnx.save(program, folder / "written.onnx")
    return session(folder / "written.onnx")


def loop(result, start, state, body):
    return f"""{result} = Loop(two, , {start}) <body = g (int64 i_{result}, bool go_{result},
        float[?,4] {state}) => (bool more_{result}, float[?,4] {result}_next) {{
        more_{result} = Identity(go_{result})  {body} }}>"""


SHADOWING = {
    "in the graph": ("d = Dropout(x) " + loop("y", "d", "x", "y_next = Add(x, d)"), 3),
    "in a body": (
        loop(
            "y", "x", "u", "d = Dropout(u) " + loop("y_next", "d", "u", "y_next_next = Add(u, d)")
        ),
        9,
    ),
}


@pytest.mark.parametrize(("body", "times"), SHADOWING.values(), ids=SHADOWING)
def test_a_body_that_shadows_a_dropouts_input_still_reads_the_outer_value(body, times, tmp_path):
    program = gd.optimize_for_inference(loaded(graph(body, two=np.int64(2)), tmp_path))
    np.testing.assert_allclose(saved(program, tmp_path).run(None, X)[0], times * X["x"], rtol=1e-6)


LEAKY = f"{LOCAL} f <slope: float = 0.5> (a) => (z) {{ z = LeakyRelu<alpha: float = @slope>(a) }}"


def test_a_functions_default_attributes_apply(tmp_path):
    outer = f"{LOCAL} g <k: float = 0.25> (a) => (z) {{ b = local.f(a) "
    outer += "z = local.f<slope: float = @k>(b) }"
    model = graph("h = local.f(x)  y = local.g(h)", after=LEAKY + outer)
    (y,) = NODES.run(loaded(model, tmp_path), X, ["y"])
    np.testing.assert_array_equal(y, np.maximum(X["x"], X["x"] / 16))
    assert_runs_alike(model, tmp_path, X)


def test_a_default_behind_an_absent_reference_is_not_lost(tmp_path):
    outer = f"{LOCAL} g <k> (a) => (z) {{ z = local.f<slope: float = @k>(a) }}"
    program = loaded(graph("y = local.g(x)", after=LEAKY + outer), tmp_path)
    assert [op.type for op in program.ops] == ["opaque"]


def test_a_repeated_output_keeps_its_places(tmp_path):
    outputs = "float[n,4] y, float[n,4] y, float[n,4] z"
    model = graph("a = Relu(x)  y = Dropout(a)  z = Neg(x)", outputs=outputs)
    results = saved(gd.optimize_for_inference(loaded(model, tmp_path)), tmp_path).run(None, X)
    np.testing.assert_array_equal(results, [X["x"].clip(0), X["x"].clip(0), -X["x"]])


def test_an_expand_from_one_run_time_size_to_another_stays(tmp_path):
    model = graph(
        "s = Shape(x)  e = Expand(row, s)  y = Relu(e)", inputs="float[n,4] x, float[m,4] row"
    )
    program, feed = loaded(model, tmp_path), X | {"row": floats([1, 2, 3, 4])}
    (y,) = saved(gd.optimize_for_inference(program), tmp_path).run(None, feed)
    assert y.tolist() == [[1, 2, 3, 4]] * 3
    with pytest.raises(ValueError, match="do not broadcast"):
        NODES.run(program, feed, ["y"])


def test_a_runtimes_fused_dropout_is_reported_as_random(tmp_path):
    tensors = {"b": normal(4), "rate": np.float32(0.5), "on": np.True_}
    model = graph("y = com.microsoft.BiasDropout(x, b, , rate, on)", **tensors)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    with pytest.warns(UserWarning, match="still random"):
        gd.optimize_for_inference(loaded(model, tmp_path))


@pytest.mark.parametrize("opset", [21, 22, 25])
def test_dropout_that_is_made_live_runs_at_any_opset(opset, tmp_path):
    program = loaded(graph("a = Relu(x)  y = Dropout(a)", opset), tmp_path)
    kept = gd.optimize_for_inference(program, keep_dropout=True)
    inserted = gd.passes.insert_dropout(program, after="relu", dropout_prob=0.5)
    for live in (kept, inserted):
        (y,) = saved(live, tmp_path).run(None, {"x": np.ones((100, 4), "float32")})
        assert np.unique(y).tolist() == [0, 2]


def test_a_files_own_live_dropout_keeps_its_opset(tmp_path):
    model = graph("y = Dropout(x, rate, on)", 23, rate=np.float32(0.5), on=np.True_)
    saved(loaded(model, tmp_path), tmp_path)
    assert onnx.load(tmp_path / "written.onnx").opset_import == model.opset_import


def test_nodes_after_a_squeeze_without_axes_take_either_rank(tmp_path):
    body = "a = Squeeze(x)  m = MatMul(a, w)  e = Add(m, b)  d = Dropout(e)  y = Mul(d, b)"
    w, b = normal(4, 4), normal(4)
    model = graph(body, inputs="float[n,4,1] x", outputs="float[] y", w=w, b=b)
    file = saved(gd.optimize_for_inference(loaded(model, tmp_path)), tmp_path)
    assert "Dropout" not in operators(tmp_path / "written.onnx")
    for x in (normal(1, 4, 1), normal(3, 4, 1)):
        assert_agree(file.run(None, {"x": x}), [(x.squeeze() @ w + b) * b])

"""Other ways to spell what graphdrop has one op or one size for."""

import numpy as np
import onnx
import pytest
from onnx_support import (
    NODES,
    assert_agree,
    assert_runs_alike,
    ints,
    loaded,
    model_of,
    normal,
    session,
)
from support import op_types

import graphdrop as gd

NUMBERS = {"keep": 0.8, "rate": 0.2, "factor": 1.25, "zero": 0, "other": 0.5}
ROWS = "u = RandomUniform<shape=[2000,1,1]>()"
FLOORED = f"{ROWS} a = Add(keep, u) m = Floor(a)"
EACH = "u = RandomUniformLike(x)"


def with_numbers(body, dtype="float32"):
    element = "float" if dtype == "float32" else dtype
    body = body.replace("Uniform<", f"Uniform<dtype={1 if dtype == 'float32' else 10}, ")
    text = f"({element}[2000,2,3] x) => ({element}[2000,2,3] y) {{ {body} }}"
    numbers = {name: np.array(value, dtype) for name, value in NUMBERS.items()}
    return model_of(text, column=ints(-1, 1, 1), **numbers)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "body",
    [
        f"{FLOORED} d = Div(x, keep) y = Mul(d, m)",
        f"{FLOORED} d = Div(m, keep) y = Mul(x, d)",
        f"{FLOORED} d = Mul(m, x) y = Mul(factor, d)",
        f"{ROWS} k = Less(u, keep) m = CastLike(k, x) d = Mul(m, factor) y = Mul(d, x)",
        f"{ROWS} k = Greater(keep, u) m = Cast<to=1>(k) f = Cast<to=1>(keep) d = Div(m, f) "
        "c = CastLike(d, x) y = Mul(x, c)",
        "u = RandomUniform<shape=[2000]>() k = GreaterOrEqual(u, rate) r = Reshape(k, column) "
        "m = CastLike(r, x) d = Mul(x, factor) y = Mul(m, d)",
        f"{EACH} k = Greater(u, rate) m = CastLike(k, x) d = Mul(x, m) y = Div(d, keep)",
        f"{EACH} k = Less(u, rate) d = Where(k, zero, x) y = Div(d, keep)",
        f"{EACH} l = Less(u, rate) k = Not(l) d = Div(x, keep) y = Where(k, d, zero)",
        "s = Shape(x) p = Expand(keep, s) m = Bernoulli(p) d = Div(m, keep) y = Mul(x, d)",
    ],
)
def test_dropout_by_hand_is_one_op(body, dtype, tmp_path):
    model, x = with_numbers(body, dtype), np.ones((2000, 2, 3), dtype)
    program = loaded(model, tmp_path)
    assert op_types(program) == ["dropout"]
    (ours,) = NODES.run(program, {"x": x})
    (theirs,) = session(with_numbers(body)).run(None, {"x": x.astype("float32")})
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-3)
    # ONNX Runtime's Bernoulli has the opposite chance to the standard's text.
    assert abs(np.mean(ours == 0) - NUMBERS["rate"]) < 0.04
    assert np.all(ours == ours[:, :1, :1]) == np.all(theirs == theirs[:, :1, :1])
    np.testing.assert_array_equal(NODES.run(gd.optimize_for_inference(program), {"x": x}), [x])


@pytest.mark.parametrize(
    "body",
    [
        f"{FLOORED} y = Mul(x, m)",
        f"{FLOORED} d = Div(x, other) y = Mul(d, m)",
        f"{EACH} k = Greater(u, keep) d = Where(k, x, zero) y = Div(d, keep)",
        "u = RandomUniformLike<high=2.0>(x) a = Add(u, keep) m = Floor(a) d = Div(m, keep) "
        "y = Mul(x, d)",
    ],
)
def test_noise_that_changes_the_mean_is_no_dropout(body, tmp_path):
    assert "dropout" not in op_types(loaded(with_numbers(body), tmp_path))


@pytest.mark.parametrize(
    "index", [np.s_[::-1], np.s_[::-2], np.s_[3::-1], np.s_[:1:-1], np.s_[-2::-3]]
)
def test_a_backward_slice_of_a_run_time_size_loads_again(index, program, tmp_path):
    program.outputs = [gd.data("x", [None])[index]]
    gd.onnx.save(program, tmp_path / "model.onnx")
    again = gd.onnx.load(tmp_path / "model.onnx")
    for x in map(normal, (0, 1, 2, 7)):
        np.testing.assert_array_equal(NODES.run(again, {"x": x})[0], x[index])


def test_a_batch_norm_with_statistics_for_each_position(tmp_path):
    text = "(float[n,4,3] x) => (float[n,4,3] y) {{ y = BatchNormalization{}(x, s, b, m, v) }}"
    arrays = {name: 0.5 + normal(4, 3, seed=i) ** 2 for i, name in enumerate("sbmv")}
    feed = {"x": normal(2, 4, 3)}
    expected = session(model_of(text.format("<spatial=0>"), 8, **arrays)).run(None, feed)
    assert_agree(NODES.run(loaded(model_of(text.format(""), **arrays), tmp_path), feed), expected)


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) i = Identity(b) r = Reshape(i, row) y = Add(p, r)",
        "f = Reshape(x, matrix) p = MatMul(f, w) r = Reshape(p, back) y = Add(r, b)",
    ],
)
def test_paddles_fc_is_one_op_with_two_parameters(body, tmp_path):
    weights = (
        "w = Constant<value=float[2,3] {1,2,3,4,5,6}>() b = Constant<value=float[3] {7,8,9}>()"
    )
    shapes = {"row": ints(1, 1, 3), "matrix": ints(-1, 2), "back": ints(-1, 4, 3)}
    model = model_of(f"(float[n,4,2] x) => (float[n,4,3] y) {{ {weights} {body} }}", **shapes)
    program = assert_runs_alike(model, tmp_path, {"x": normal(5, 4, 2)})
    assert (op_types(program), len(program.parameters())) == (["fc"], 2)


def test_all_of_paddles_parameters_train_under_their_names(tmp_path):
    model = model_of(
        """(float[n,2,3] x) => (float[n,2,3] y) {
            "norm.w_0" = Constant<value=float[2] {1,2}>()  gain = Constant<value=float[1] {3}>()
            "helper.constant.0" = Constant<value=float[2] {1,1}>()
            "helper.constant.1" = Constant<value=float[2] {0,0}>()
            "p2o.full.0" = Constant<value=float[1] {0.5}>()
            a = InstanceNormalization(x, "helper.constant.0", "helper.constant.1")
            "helper.unsqueeze.0" = Unsqueeze("norm.w_0", last)  b = Mul(a, "helper.unsqueeze.0")
            "auto.cast.0" = Identity(gain)  c = Mul(b, "auto.cast.0")
            "auto.cast.1" = Identity(gain)  d = Add(c, "auto.cast.1")
            y = Mul(d, "p2o.full.0") }""",
        last=ints(1),
    )
    model.graph.name = "PaddlePaddle Graph in PIR mode"
    program = assert_runs_alike(model, tmp_path, {"x": normal(4, 2, 3)})
    assert [weight.name for weight in program.parameters()] == ["norm.w_0", "gain"]


def test_a_dotted_size_prints_plainly_and_keeps_its_name(tmp_path):
    model = model_of("(float[n,2] x) => (float[m] y) { y = Reshape(x, flat) }", flat=ints(-1))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "DynamicDimension.0"
    program = assert_runs_alike(model, tmp_path, {"x": normal(3, 2)})
    assert "f32[2*DynamicDimension.0]" in str(program)
    gd.onnx.save(gd.parse(str(program)), tmp_path / "again.onnx")
    assert onnx.load(tmp_path / "again.onnx").graph.input[0].type == model.graph.input[0].type


def test_slicing_twice_gives_the_size_of_slicing_once(program):
    x = gd.data("x", [None])
    assert x[:1][: x.shape[0]].shape == x[:1][:1].shape == x[:1].shape

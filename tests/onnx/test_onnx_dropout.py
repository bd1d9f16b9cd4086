"""Dropout in each of its ONNX forms: read, removed, turned on, written back and put in."""

import numpy as np
import pytest
from onnx_support import assert_agree, loaded, model_of, normal, operators, session, written
from support import DOWNGRADE, UPSCALE, op_types

import graphdrop as gd
from graphdrop import layers, ops, passes

NODES = gd.Executor(jit=False)
ONES = {"x": np.ones(20_000, "float32")}
SETTINGS = {"rate": np.float32(0.2), "on": np.bool_(True), "off": np.bool_(False)}


def dropout_model(body, opset=18, inputs="", outputs=""):
    text = f"(float[n] x {inputs}) => (float[n] y {outputs}) {{ {body} }}"
    return model_of(text, opset, **{k: v for k, v in SETTINGS.items() if f" {k}" in body})


def assert_drops(y, rate, kept=None):
    np.testing.assert_allclose(y[y != 0], 1 / (1 - rate) if kept is None else kept, rtol=1e-6)
    assert abs((y == 0).mean() - rate) < 5 * (rate * (1 - rate) / y.size) ** 0.5


@pytest.mark.parametrize(
    ("opset", "node", "rate", "is_live"),
    [
        (7, "Dropout<ratio=0.2>(x)", 0.2, False),
        (10, "Dropout(x)", 0.5, False),
        (12, "Dropout(x)", 0.5, False),
        (13, "Dropout(x, rate, off)", 0.2, False),
        (13, "Dropout(x, rate, on)", 0.2, True),
        (22, 'Dropout(x, "", on)', 0.5, True),
    ],
)
def test_each_form_has_the_files_mode_until_a_pass_changes_it(tmp_path, opset, node, rate, is_live):
    first = loaded(dropout_model(f"y = {node}", opset), tmp_path)
    gd.onnx.save(first, tmp_path / "saved.onnx")
    for program in (first, gd.onnx.load(tmp_path / "saved.onnx")):
        (op,) = program.ops
        assert (op.type, op.is_test, op.attrs["dropout_prob"]) == ("dropout", not is_live, rate)
        assert not program.is_test
        assert not program.parameters()
        (y,) = NODES.run(program, ONES)
        assert_drops(y, rate) if is_live else np.testing.assert_array_equal(y, 1)
        stripped = gd.optimize_for_inference(program)
        assert op_types(stripped) == ["identity"]
        assert_drops(
            NODES.run(gd.optimize_for_inference(program, keep_dropout=True), ONES)[0], rate
        )


@pytest.mark.parametrize(("opset", "type"), [(7, "float32"), (10, "bool"), (13, "bool")])
def test_the_mask_is_true_in_inference_and_the_kept_set_when_live(tmp_path, exe, opset, type):
    mask = f", {type.removesuffix('32')}[n] mask"
    program = loaded(dropout_model("y, mask = Dropout(x)", opset, outputs=mask), tmp_path)
    stripped = gd.optimize_for_inference(program)
    assert "dropout" not in op_types(stripped)
    for model in (program, stripped):
        np.testing.assert_array_equal(exe.run(model, ONES)[1], np.ones(20_000, type), strict=True)
    live = gd.optimize_for_inference(program, keep_dropout=True)
    gd.onnx.save(live, tmp_path / "live.onnx")
    runs = [exe.run(model, ONES) for model in (live, gd.onnx.load(tmp_path / "live.onnx"))]
    for y, kept in (*runs, session(tmp_path / "live.onnx").run(None, ONES)):
        assert_drops(y, 0.5)
        np.testing.assert_array_equal(kept, y != 0)


def test_a_fed_ratio_and_mode_are_followed_and_then_pruned(tmp_path, exe):
    model = dropout_model("y = Dropout(x, p, training)", inputs=", float p, bool training")
    first = loaded(model, tmp_path)
    gd.onnx.save(first, tmp_path / "saved.onnx")
    for program in (first, gd.onnx.load(tmp_path / "saved.onnx")):
        for p in (0.1, 0.75):
            assert_drops(exe.run(program, {**ONES, "p": p, "training": True})[0], p)
        assert (exe.run(program, {**ONES, "p": 0.5, "training": False})[0] == 1).all()
        stripped = gd.optimize_for_inference(program)
        assert ([x.name for x in stripped.inputs], op_types(stripped)) == (["x"], ["identity"])
    live = gd.optimize_for_inference(first, keep_dropout=True)
    assert [x.name for x in live.inputs] == ["x", "p"]
    assert_drops(exe.run(live, {**ONES, "p": 0.3})[0], 0.3)
    with pytest.raises(ValueError, match=r"dropout_prob 1\.5.* is out of range"):
        exe.run(first, {**ONES, "p": 1.5, "training": True})


@pytest.mark.parametrize("seed", [0, 1, -5, 2**40 + 3])
def test_a_seed_picks_a_stream_and_does_not_freeze_the_mask(tmp_path, seed):
    body = f"""y = Dropout(x, rate, on)  a = Dropout<seed={seed}>(x, rate, on)
        b = Dropout<seed={seed + 1}>(x, rate, on)  c = Dropout<seed={seed}>(x, rate, on)"""
    model = dropout_model(body, outputs=", float[n] a, float[n] b, float[n] c")
    program, again = (gd.onnx.load(written(model, tmp_path)) for _ in range(2))
    first, second = (NODES.run(program, ONES) for _ in range(2))
    np.testing.assert_array_equal(first[1], first[3])
    np.testing.assert_allclose(np.corrcoef(first[:3] + second[:3]), np.eye(6), atol=0.04)
    np.testing.assert_array_equal(NODES.run(again, ONES), first)


def channel_dropout(divisor="keep"):
    """What PyTorch writes for Dropout2d(0.3) in train mode."""
    return model_of(
        f"""(float[n,8,2,3] x) => (float[n,8,2,3] y) {{
            n = Shape<end=1>(x)  s = Concat<axis=0>(n, rest)  like = ConstantOfShape(s)
            [draw] u = RandomUniformLike(like)  kept = Less(u, keep)  f = Cast<to=1>(kept)
            noise = Div(f, {divisor})  y = Mul(x, noise) }}""",
        rest=np.array([8, 1, 1]),
        keep=np.float32(0.7),
        other=np.float32(0.9),
    )


def test_pytorchs_channel_dropout_is_a_dropout(tmp_path, exe):
    program = loaded(channel_dropout(), tmp_path)
    (op,) = program.ops
    assert (op.type, op.attrs["dropout_prob"], op.attrs["axis"]) == ("dropout", 0.3, (0, 1))
    (y,) = exe.run(program, {"x": np.ones((500, 8, 2, 3))})
    assert (y == y[..., :1, :1]).all()
    assert_drops(y[..., 0, 0], 0.3)
    assert op_types(gd.optimize_for_inference(program)) == ["identity"]


def test_a_mask_that_is_applied_and_then_scaled_is_a_dropout(tmp_path):
    body = """u = RandomUniformLike(x)  kept = Less(u, keep)  mask = Cast<to=1>(kept)
        masked = Mul(x, mask)  y = Div(masked, keep)"""
    model = model_of(f"(float[n] x) => (float[n] y) {{ {body} }}", keep=np.float32(0.7))
    program = loaded(model, tmp_path)
    assert_drops(NODES.run(program, ONES)[0], 0.3)
    assert op_types(gd.optimize_for_inference(program)) == ["identity"]


def test_other_readers_of_the_chain_see_the_same_draws(tmp_path):
    model = channel_dropout()
    model.graph.output.add().name = "kept"
    y, kept = NODES.run(loaded(model, tmp_path), {"x": np.ones((500, 8, 2, 3))})
    np.testing.assert_array_equal(y[..., :1, :1] != 0, kept)


def test_randomness_that_is_not_dropout_stays_and_is_reported(tmp_path):
    program = loaded(channel_dropout(divisor="other"), tmp_path)
    with pytest.warns(UserWarning, match="(?s)still random.*the RandomUniformLike node 'draw'"):
        model = gd.optimize_for_inference(program)
    assert_drops(NODES.run(model, {"x": np.ones((500, 8, 2, 3))})[0][..., 0, 0], 0.3, 1 / 0.9)


def test_random_tensors_have_their_distributions_here_and_when_written_back(tmp_path, exe):
    body = """y = RandomNormalLike<mean=1.0, scale=2.0>(x)
        u = RandomUniform<shape=[20000], low=3.0, high=5.0, dtype=11>()"""
    program = loaded(dropout_model(body, outputs=", double[20000] u"), tmp_path)
    gd.onnx.save(program, tmp_path / "saved.onnx")
    for y, u in (exe.run(program, ONES), session(tmp_path / "saved.onnx").run(None, ONES)):
        np.testing.assert_allclose([y.mean(), y.std(), u.mean()], [1, 2, 4], atol=0.08)
        assert u.dtype == "float64"
        assert 3 <= u.min() < 3.01
        assert 4.99 < u.max() < 5


@pytest.mark.parametrize("implementation", [UPSCALE, DOWNGRADE])
@pytest.mark.parametrize(
    ("dtype", "rate", "axis"),
    [
        ("float32", 0.3, None),
        ("float16", 0.3, 0),
        ("float64", 0.123456789, 1),
        ("float32", 1.0, None),
    ],
)
def test_a_live_export_comes_back_as_the_same_dropout(tmp_path, implementation, dtype, rate, axis):
    x = gd.data("x", [None, 50], dtype)
    layers.dropout(x, rate, dropout_implementation=implementation, axis=axis, name="y")
    gd.onnx.save(gd.optimize_for_inference(x.program, keep_dropout=True), tmp_path / "live.onnx")
    program = gd.onnx.load(tmp_path / "live.onnx")
    (op,) = (op for op in program.ops if op.is_random)
    assert op.attrs["dropout_prob"] == pytest.approx(rate, abs=1e-14)
    assert op.attrs["dropout_implementation"] == implementation
    assert op.attrs["axis"] == (None if axis is None else (axis,))
    feed = {"x": np.ones((40, 50))}
    live = gd.optimize_for_inference(program, keep_dropout=True)
    assert rate == 1 or (NODES.run(live, feed)[0] != NODES.run(live, feed)[0]).any()
    stripped = NODES.run(gd.optimize_for_inference(program), feed)
    assert_agree(stripped, NODES.run(x.program.clone(for_test=True), feed))


def test_a_live_alpha_dropout_does_not_come_back_as_a_dropout(tmp_path, program):
    """Were its mask taken for one, test mode would leave its correction applied to everything."""
    layers.alpha_dropout(gd.data("x", [None]), 0.3)
    gd.onnx.save(program, tmp_path / "live.onnx")
    with pytest.warns(UserWarning, match="still random"):
        gd.optimize_for_inference(gd.onnx.load(tmp_path / "live.onnx"))


def test_a_frozen_mask_is_not_exported(tmp_path, program):
    layers.dropout(gd.data("x", [None]), 0.3, seed=4)
    with pytest.raises(ValueError, match="seed= freezes"):
        gd.onnx.save(program, tmp_path / "live.onnx")


def eval_export(folder):
    text = """(float[n,4] x) => (float[n,2] y, float[n,64] h) {
        a = MatMul(x, u)  h = Relu(a)  b = MatMul(h, v)  g = Relu(b)  y = MatMul(g, w) }"""
    weights = {"u": normal(4, 64), "v": normal(64, 64), "w": normal(64, 2)}
    return loaded(model_of(text, **weights), folder)


@pytest.mark.parametrize(
    ("after", "dropped"),
    [("relu", "hg"), (ops.relu, "hg"), ("h", "h"), (["x", "g"], "xg"), ("matmul", "ab")],
)
def test_insert_dropout_leaves_test_mode_and_the_original_alone(tmp_path, after, dropped):
    program, feed = eval_export(tmp_path), {"x": normal(3, 4)}
    text, result = str(program), passes.insert_dropout(program, after, 0.25)
    gd.verify(result)
    assert str(program) == text
    assert "".join(op.inputs[0].name for op in result.ops if op.type == "dropout") == dropped
    expected = NODES.run(program, feed)
    assert_agree(NODES.run(gd.optimize_for_inference(result), feed), expected)
    assert not np.allclose(NODES.run(result, feed)[0], expected[0])


def test_mc_predict_points_to_insert_dropout_and_then_works(tmp_path):
    program, feed = eval_export(tmp_path), {"x": normal(1, 4)}
    with pytest.raises(ValueError, match="insert_dropout"):
        gd.mc_predict(NODES, program, feed, "y", 10)
    result = passes.insert_dropout(program, program.var("g"), 0.2)
    prediction = gd.mc_predict(NODES, result, feed, "y", 4000)
    y, g = NODES.run(program, feed, ["y", "g"])
    spread = np.sqrt(g**2 @ program.state["w"] ** 2 * 0.2 / 0.8)
    np.testing.assert_allclose(prediction.std, spread, rtol=0.06)
    np.testing.assert_allclose(prediction.mean, y, atol=5 * spread.max() / 4000**0.5)
    gd.onnx.save(result.clone(for_test=True), tmp_path / "idle.onnx")
    assert operators(tmp_path / "idle.onnx").count("Dropout") == 1


@pytest.mark.parametrize(
    ("after", "rate", "message"),
    [
        ("rleu", 0.1, "no type of op or value named 'rleu'.*'relu'"),
        (ops.gelu, 0.1, "no op in this program named 'gelu'"),
        ("y", 0.1, "no op reads 'y'"),
        ([], 0.1, "after is empty"),
        ("relu", 1.5, "dropout_prob must be from 0 to 1"),
    ],
)
def test_insert_dropout_refuses_what_would_do_nothing(tmp_path, after, rate, message):
    with pytest.raises(ValueError, match=message):
        passes.insert_dropout(eval_export(tmp_path), after, rate)


def test_insert_dropout_comes_before_minimize(tmp_path):
    program = eval_export(tmp_path)
    gd.optimizer.SGD(0.1).minimize(layers.mean(program.var("y")))
    with pytest.raises(ValueError, match="before minimize"):
        passes.insert_dropout(program, "relu", 0.1)

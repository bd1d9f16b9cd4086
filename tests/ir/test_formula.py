"""Users' ops that call layers. The reference is the same layers, written inline."""

import pickle

import numpy as np
import pytest
from support import UPSCALE, assert_same_state, onnx_runner, op_types, reference_mask

import graphdrop as gd
from graphdrop import dl4j, layers, passes
from graphdrop.cli import reports
from graphdrop.ir.formula import leaves
from graphdrop.training.steps import running_statistics

NODES = gd.Executor(jit=False)
X = {"x": np.random.default_rng(0).normal(size=(6, 4)).astype("float32")}
ONES = {"x": np.ones((6, 4), "float32")}
FALLING = gd.schedules.Exponential("iteration", 0.5, 0.5)


def network(define, dtype="float32", train=True):
    """`define` is `gd.op`, or else leaves each function as it is."""

    @define
    def noisy(x, *, p):
        return layers.dropout(x, p) + layers.alpha_dropout(x, 0.2) + dl4j.Dropout(0.7)(x)

    @define
    def block(x, *, width):
        h = layers.batch_norm(layers.fc(x, width, bias_attr=False), act="tanh")
        tied = layers.fc(noisy(h, p=FALLING), width, param_attr="tied")
        return layers.gaussian_noise(layers.prelu(layers.layer_norm(tied), "all"), 0.1)

    @define
    def stack(x):
        return block(noisy(block(x, width=4), p=0.3), width=4)

    with gd.program_guard(gd.Program(seed=3)) as program:
        h = layers.dropout(gd.data("x", [None, 4], dtype), 0.1)
        y = layers.dropout(stack(h), 0.1, name="y")
        if train:
            gd.optimizer.SGD(0.1).minimize(layers.mean(y * y))
    return program


def inline(function):
    return function


def assert_same_results(a, b, feed=X, exe=NODES):
    np.testing.assert_allclose(exe.run(a, feed, "y"), NODES.run(b, feed, "y"), atol=2e-5)


def test_an_op_trains_as_its_layers_do_inline(exe):
    composed, plain = network(gd.op), network(inline)
    assert op_types(composed)[:4] == ["dropout", "stack", "dropout", "multiply"]
    assert_same_state(composed.state.snapshot(), plain.state.snapshot())
    for _ in range(2):
        assert_same_results(composed, plain, exe=exe)
    for name, value in plain.state.items():
        np.testing.assert_allclose(composed.state[name], value, atol=2e-5)


@pytest.fixture(scope="module")
def trained():
    programs = network(gd.op), network(inline)
    for program in programs * 2:
        NODES.run(program, X, "y")
    return programs


@pytest.mark.parametrize("keep", [False, True])
def test_clones_and_passes_reach_inside(trained, keep):
    composed, plain = (p.clone(for_test=True, keep_dropout=keep) for p in trained)
    assert [(op.is_test, op.is_random) for op in composed.ops[1:2]] == [(not keep, keep)]
    assert_same_results(composed, plain)
    for apply in (passes.simplify_dropout, passes.freeze_schedules, passes.inline_ops):
        assert_same_results(apply(composed), apply(plain))
    frozen = leaves(passes.freeze_schedules(composed).ops)
    assert not any(op.attrs.get("dropout_prob") == FALLING for op in frozen)
    assert ("stack" in op_types(passes.simplify_dropout(composed))) == keep
    composed, plain = (gd.optimize_for_inference(p, "y", keep) for p in trained)
    assert op_types(composed) == op_types(plain)
    assert_same_results(composed, plain)


def test_an_inlined_op_still_updates_its_state():
    program, plain = passes.inline_ops(network(gd.op)), network(inline)
    assert_same_results(program, plain)
    assert_same_results(program.clone(for_test=True), plain.clone(for_test=True))


def test_files_keep_masks_and_weights(tmp_path):
    program = network(gd.op)
    gd.save(program, tmp_path / "model")
    assert str(gd.parse(str(program))) == str(program)
    copies = [gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(program))]
    expected = NODES.run(program, X, "y")
    for copy in copies:
        np.testing.assert_array_equal(NODES.run(copy, X, "y"), expected)


def test_onnx_runtime_agrees(trained, tmp_path):
    composed, plain = (p.clone(for_test=True) for p in trained)
    composed.outputs = "y"
    run = onnx_runner(composed, tmp_path / "model.onnx")
    np.testing.assert_allclose(run(X), NODES.run(plain, X, "y"), atol=2e-5)


def test_reports_and_fit_see_inside(trained):
    composed, plain = (reports.describe(p)["dropouts"] for p in trained)
    assert [(d["type"], d["attrs"]) for d in composed] == [(d["type"], d["attrs"]) for d in plain]
    assert composed[1]["inside"] == "stack"
    assert running_statistics(trained[0]) == running_statistics(trained[1]) != set()


def test_float16_rounds_as_it_does_inline():
    composed, plain = (network(define, "float16", train=False) for define in (gd.op, inline))
    assert_same_results(composed, plain, {"x": X["x"].astype("float16")})


def test_attention_embeddings_and_convolutions():
    def model(ids):
        h = layers.embedding(ids, [5, 4])
        h = layers.multi_head_attention(h, num_heads=2, dropout_prob=0.5)
        h = layers.spatial_dropout(layers.conv2d(h[:, None], 2, 1), 0.5)
        return h * gd.parameter("gain", np.float32(2))

    programs = gd.Program(seed=1), gd.Program(seed=1)
    for program, define in zip(programs, (gd.op, inline), strict=True):
        with gd.program_guard(program):
            y = layers.tanh(define(model)(gd.data("x", [None, 3], "int64")), name="y")
            gd.optimizer.SGD(0.1).minimize(layers.mean(y))
    for _ in range(2):
        assert_same_results(*programs, {"x": [[0, 1, 4], [2, 2, 3]]})


@gd.op
def two_masks(x):
    return layers.dropout(x, 0.5), layers.dropout_mask(layers.dropout(x, 0.5))


def test_each_dropout_has_its_own_stream(exe, program):
    x = gd.data("x", [None, 4])
    first, second = two_masks(x), two_masks(x)
    fetches = [*first, *second, layers.dropout(x, 0.5), layers.dropout_mask(second[0])]
    for stream, found in zip([0, 1, 2, 3, 4, 2], exe.run(program, ONES, fetches), strict=True):
        np.testing.assert_array_equal(found, reference_mask((6, 4), 0.5, 1, stream=stream))


def test_parsed_ops_take_and_reserve_streams():
    lines = '%a, %b = two_masks(%x, _mode="train", _streams=[4, 2])\n%c, %d = two_masks(%x)'
    program = gd.parse(f"input %x: f32[4]\n{lines}")
    assert [op.attrs["stream"] for op in leaves(program.ops) if op.is_random] == [4, 5, 6, 7]


def test_a_clone_overrules_a_mode_given_inside(program):
    @gd.op
    def fixed_modes(x):
        return layers.dropout(x, 0.5, is_test=True), layers.dropout(x, 0.5, is_test=False)

    fixed_modes(gd.data("x", [4]))
    clones = program, program.clone(for_test=True), program.clone(keep_dropout=True)
    modes = [[op.is_test for op in leaves(clone.ops)] for clone in clones]
    assert modes == [[True, False], [True, True], [False, False]]


def test_a_stream_passed_by_hand_is_shared(program):
    @gd.op
    def by_hand(x, *, is_test=None, stream=None):
        attrs = {"dropout_prob": 0.5, "is_test": is_test, "stream": stream}
        return gd.ops.dropout(x, **attrs) * gd.ops.dropout(x, **attrs)

    x = gd.data("x", [None, 4])
    fetches = [by_hand(x), by_hand(x, stream=5), layers.dropout(x, 0.5)]
    assert not any(op.is_composite for op in program.ops)
    for stream, found in zip([0, 5, 6], NODES.run(program, ONES, fetches), strict=True):
        np.testing.assert_array_equal(found, reference_mask((6, 4), 0.5, 1, stream=stream))


def test_attributes_with_familiar_names_are_the_users(program):
    @gd.op
    def cut(x, *, stream=None, offset=0, is_test="never"):
        return layers.dropout(x[:, :stream], 0.5) + offset * len(is_test)

    x = gd.data("x", [None, 4])
    ys = [cut(x), cut(x, stream=1), cut(x, stream=2, offset=1)]
    assert [y.shape[1] for y in ys] == [4, 1, 2]
    assert [op.attrs["stream"] for op in leaves(program.ops) if op.is_random] == [0, 1, 2]
    np.testing.assert_array_equal(NODES.run(program.clone(for_test=True), ONES, ys[2]), 5.5)


def test_a_failed_op_leaves_no_weights(program):
    @gd.op
    def named(x):
        return layers.fc(layers.fc(x, 4), 4, name="head")

    x = named(gd.data("x", [None, 4]))
    with pytest.raises(ValueError, match="'head.w' is used twice"):
        named(x)
    assert list(program.state) == ["fc_0.w", "fc_0.b", "head.w", "head.b"]


def test_what_a_formula_cannot_do():
    x = gd.data("x", [None, 4])

    @gd.op
    def reads_outside(y):
        return x + y

    @gd.op
    def shares_a_mean(y):
        return layers.batch_norm(layers.batch_norm(y, moving_mean_name="m"), moving_mean_name="m")

    with pytest.raises(ValueError, match="cannot read .*'x'.* pass it as an input"):
        reads_outside(x)
    with pytest.raises(ValueError, match="would update 'm' twice"):
        shares_a_mean(x)


def test_a_formula_that_changes_is_refused(program):
    depth = [1]

    @gd.op
    def changing(x):
        for _ in range(depth[0]):
            x = layers.dropout(x, 0.5)
        return x

    y, depth[0] = changing(gd.data("x", [None, 4])), 2
    with pytest.raises(ValueError, match="must call the same layers every time"):
        NODES.run(program, X, y)


def test_a_gradient_for_several_results(program):
    def rule(g, y, x):
        assert g[2] is None
        return [3 * (g[0] * y[1] - g[1] * y[0])]  # Three times the truth, to tell them apart.

    @gd.op(grad=rule)
    def sine_and_cosine(x):
        return layers.sin(x), layers.cos(x), x > 0

    x = gd.data("x", [None, 4])
    _, cosine, _ = sine_and_cosine(x)
    (slope,) = gd.gradients(cosine, x)
    found = NODES.run(program, X, [slope, *gd.gradients(slope, x)])
    np.testing.assert_allclose(found, [-3 * np.sin(X["x"]), -9 * np.cos(X["x"])], rtol=1e-5)


@pytest.mark.parametrize(
    "masked",
    [
        lambda g, y: layers.dropout(g, 0.5, dropout_implementation=UPSCALE),
        lambda g, y: layers.where(layers.dropout_mask(y), g * 2, 0),
    ],
)
def test_a_gradient_gets_the_formulas_masks_and_leaves_it_the_weights(program, masked):
    @gd.op(grad=lambda g, y, x: [masked(g, y) * x * 7])
    def gated(x):
        gain = layers.create_parameter([4], name="gain")
        return layers.dropout(x * gain, 0.5, dropout_implementation=UPSCALE)

    x = gd.data("x", [None, 4])
    dx, dgain = gd.gradients(gated(x), [x, program.var("gain")])
    found = NODES.run(program, X, [dx, dgain, *gd.gradients(dx, x)])
    factor = 2 * reference_mask((6, 4), 0.5, 1)
    expected = [7 * factor * X["x"], (factor * X["x"]).sum(0), 7 * factor]
    for actual, desired in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, desired, rtol=1e-5)

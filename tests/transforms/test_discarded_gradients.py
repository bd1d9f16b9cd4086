"""What a program discards, or takes the norm of at 0, puts no NaN in its gradients."""

import numpy as np
import pytest
from onnx_support import loaded, model_of, normal, operators, without_source
from scipy import special

import graphdrop as gd
from graphdrop import layers, ops

ROWS = np.float32([[0, 0], [3, 4]])
MASK = np.array([[True, False, True], [False] * 3, [True] * 3])


def two_orders(exe, y, x, feed):
    """The gradient of the sum of `y`, and that of the sum of the gradient's squares."""
    (first,) = gd.gradients(y, x)
    return exe.run(y.program, feed, [first, *gd.gradients(first * first, x)])


def imported(folder, inputs, body, opset=18, **tensors):
    return loaded(model_of(f"({inputs}) => (float y) {{ {body} }}", opset, **tensors), folder)


NUMBERS = {"two": np.float32(2), "half": np.float32(0.5), "tiny": np.float32(1e-12), "last": [1]}


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceL2(x, last)",
        "s = Mul(x, x) t = ReduceSum(s, last) y = Sqrt(t)",
        "t = ReduceSumSquare(x, last) y = Sqrt(t)",
        "a = Abs(x) s = Pow(a, two) t = ReduceSum<keepdims=0>(s, last) y = Pow(t, half)",
    ],
)
def test_an_imported_norm_has_a_gradient_of_0_at_0(exe, tmp_path, body):
    program = imported(tmp_path, "float[n,2] x", body, **NUMBERS)
    gd.onnx.save(without_source(program), tmp_path / "again.onnx")
    assert operators(tmp_path / "again.onnx") == ["ReduceL2"]
    first, second = two_orders(exe, program.var("y"), program.var("x"), {"x": ROWS})
    np.testing.assert_allclose(first, [[0, 0], [0.6, 0.8]], rtol=1e-6)
    np.testing.assert_allclose(second, 0, atol=1e-6)  # A unit vector's length does not vary.


@pytest.mark.parametrize(
    ("variance", "slope"),
    [
        ("v = ReduceMean(s, last)", 0.5),
        ("t = ReduceMean<keepdims=0>(s, last) v = Unsqueeze(t, last)", 0.5),
        ("t = ReduceMean(s, last) u = Mul(t, two) n = Sub(two, one) v = Div(u, n)", 0.5**0.5),
        ("t = ReduceSum(s, last) v = Div(t, two)", 0.5),
    ],
)
def test_an_imported_deviation_has_a_gradient_of_0_at_0(exe, tmp_path, variance, slope):
    body = f"m = ReduceMean(x, last) d = Sub(x, m) s = Mul(d, d) {variance} y = Sqrt(v)"
    program = imported(tmp_path, "float[n,2] x", body, one=np.float32(1), **NUMBERS)
    gd.onnx.save(program, tmp_path / "again.onnx")
    assert operators(tmp_path / "again.onnx")[-1] == "Sqrt"
    first, second = two_orders(exe, program.var("y"), program.var("x"), {"x": ROWS})
    np.testing.assert_allclose(first, [[0, 0], [-slope, slope]], rtol=1e-6)
    np.testing.assert_allclose(second, 0, atol=1e-6)


def test_an_imported_3_norm(exe, tmp_path):
    body = "a = Abs(x) s = Pow(a, p) t = ReduceSum(s, last) y = Pow(t, root)"
    numbers = {"p": np.float32(3), "root": np.float32(1 / 3), "last": [1]}
    program = imported(tmp_path, "float[n,2] x", body, **numbers)
    first, second = two_orders(exe, program.var("y"), program.var("x"), {"x": -ROWS})
    np.testing.assert_allclose(first, -(ROWS**2) / 91 ** (2 / 3), rtol=1e-5)
    assert np.isfinite(second).all()


@pytest.mark.parametrize(
    ("body", "at_zero"),
    [
        ("n = ReduceL2(x, last) d = Clip(n, tiny) y = Div(x, d)", 1e12),
        (
            "t = ReduceSumSquare(x, last) u = Abs(t) n = Sqrt(u) d = Max(n, tiny) y = Div(x, d)",
            1e12,
        ),
        ("y = LpNormalization(x)", 1),
    ],
)
def test_normalizing_a_row_of_zeros(exe, tmp_path, body, at_zero):
    program = imported(tmp_path, "float[n,2] x", body, **NUMBERS)
    (found,) = exe.run(program, {"x": ROWS}, gd.gradients(program.var("y"), program.var("x")))
    np.testing.assert_allclose(found, [[at_zero] * 2, [0.032, -0.024]], rtol=1e-5)


def test_a_singularity_that_counts_stays_visible(exe, program):
    x = gd.data("x", [2, 2])
    slope = gd.gradients(layers.sqrt(layers.reduce_sum(x * x, 1)), x)
    assert np.isnan(exe.run(program, {"x": ROWS}, slope)[0][0]).all()


def test_the_slope_in_a_cotangent_of_0_is_kept(exe, program):
    x, weight = gd.data("x", [2]), gd.data("weight", [2])
    (first,) = gd.gradients(layers.sqrt(x), x, weight)
    (found,) = exe.run(program, {"x": [4, 16], "weight": [0, 0]}, gd.gradients(first, weight))
    np.testing.assert_array_equal(found, [0.25, 0.125])


def without_nan(y):
    return layers.where(layers.isnan(y), 0, y)


@pytest.mark.parametrize(
    "attend",
    [
        lambda p, v: without_nan(p) @ v,
        lambda p, v: without_nan(layers.dropout(p.astype("float64"), 0.0) * 1).astype(v.dtype) @ v,
        lambda p, v: layers.where(MASK.any(1, keepdims=True), p @ v, 0),
        lambda p, v: without_nan(v.T @ p.T).T,
    ],
)
def test_a_fully_masked_row_of_attention(exe, program, attend):
    x = gd.data("x", [3, 3])
    feed, bias = {"x": normal(3, 3)}, np.where(MASK, 0, -np.inf)
    found = two_orders(exe, attend(layers.softmax(x + bias), layers.sin(x)), x, feed)
    expected = two_orders(exe, ops.masked_softmax(x, gd.constant(MASK)) @ layers.sin(x), x, feed)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<scale=1.0>(x, x, x, mask)",
        """k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) b = Where(mask, zero, low)
        t = Add(s, b) p = Softmax(t) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, x)""",
    ],
)
def test_imported_attention_with_a_fully_masked_row(exe, tmp_path, body):
    def total(x):
        weights = special.softmax(np.where(MASK, x @ x.T, -1e9), -1) * MASK
        return (weights @ x).sum()

    numbers = {"mask": MASK, "zero": np.float32(0), "low": np.float32(-np.inf)}
    program, x = imported(tmp_path, "float[1,1,3,2] x", body, 23, **numbers), normal(3, 2)
    slope = gd.gradients(program.var("y"), program.var("x"))
    steps = np.eye(6).reshape(6, 3, 2) * 1e-6
    expected = [(total(x + step) - total(x - step)) / 2e-6 for step in steps]
    (found,) = exe.run(program, {"x": x[None, None]}, slope)
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-5)


def test_missing_targets_can_be_masked_out(exe, program):
    x, target = gd.data("x", [2]), gd.constant([np.nan, 1.0])
    loss = layers.where(layers.isnan(target), 0, layers.square(layers.tanh(x) - target))
    np.testing.assert_array_equal(exe.run(program, {"x": [0, 0]}, gd.gradients(loss, x)), [[0, -2]])


LABELS, SOFT = np.array([-100, 1]), np.float32([[0, 0], [0, 1]])
LOSSES = [
    lambda x: layers.softmax_with_cross_entropy(x, gd.constant(LABELS)),
    lambda x: layers.softmax_with_cross_entropy(x, gd.constant(LABELS), label_smoothing=0.1),
    lambda x: layers.softmax_with_cross_entropy(x, gd.constant(SOFT), soft_label=True),
    lambda x: layers.cross_entropy(layers.softmax(x), gd.constant(LABELS)),
    lambda x: layers.cross_entropy(layers.softmax(x), gd.constant(SOFT), soft_label=True),
    lambda x: layers.sigmoid_cross_entropy_with_logits(x, gd.constant([[-100, -100], [0, 1]])),
]


def assert_ignores_the_first_row(exe, loss, x):
    (first,) = gd.gradients(loss, x)
    step = exe.compile(loss.program, [loss, first, *gd.gradients(first * first, x)])
    expected = step(ROWS)
    assert not expected[1][0].any()
    assert expected[1][1].all()
    for junk in (-np.inf, np.inf, np.nan):
        for found, wanted in zip(step(np.float32([[junk] * 2, ROWS[1]])), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("build", LOSSES)
def test_an_ignored_row_may_hold_anything(exe, build):
    x = gd.data("x", [2, 2])
    assert_ignores_the_first_row(exe, build(x), x)


def test_an_ignored_row_of_an_imported_loss(exe, tmp_path):
    body = "y = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, labels)"
    program = imported(tmp_path, "float[2,2] x", body, labels=LABELS)
    assert_ignores_the_first_row(exe, program.var("y"), program.var("x"))


@pytest.mark.parametrize(
    "norm",
    [
        layers.batch_norm,
        lambda x: layers.layer_norm(x, begin_norm_axis=-1),
        lambda x: ops.standardize(x, dim=0) * gd.parameter("w", [1.0, 2.0]),
    ],
)
def test_second_order_gradients_of_a_norm_on_an_empty_batch(exe, program, norm):
    x = gd.data("x", [None, 2])
    y = norm(x * gd.parameter("before", [1.0, 2.0]))
    sources = [x, *program.parameters()]
    first = gd.gradients(y * y, sources)
    second = gd.gradients([slope * slope + slope for slope in first], sources)
    for found in exe.run(program, {"x": np.empty((0, 2))}, first + second):
        np.testing.assert_array_equal(found, 0)

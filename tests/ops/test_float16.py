"""Plain numbers, sizes and arrays enter float16's arithmetic unrounded."""

import operator

import numpy as np
import pytest
from support import onnx_runner, op_types

import graphdrop as gd
from graphdrop import layers, passes

X = np.array([0.1, -0.25, 0, 3e-5, 0.5, 2048, 60000], "float16")
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.mod]
PAIRS = [
    *((f, f) for f in ARITHMETIC),
    (layers.maximum, np.maximum),
    (layers.elementwise_min, np.minimum),
    (layers.elementwise_mul, operator.mul),
]
WEAK = [1e5, -1e9, 1e-8, 2049, np.float32(70000.5), np.float64(0.3), np.geomspace(1e-8, 1e6, 7)]


def run(exe, *results, **feed):
    return exe.run(results[0].program, feed, list(results))


@pytest.mark.parametrize(("build", "formula"), PAIRS)
def test_the_result_is_rounded_once(exe, build, formula):
    x, wide = gd.data("x", [7], "float16"), X.astype("float32")
    found = run(exe, *(y for c in WEAK for y in (build(x, c), build(c, x))), x=X)
    with np.errstate(all="ignore"):
        pairs = [(formula(wide, c), formula(c, wide)) for c in map(np.float32, WEAK)]
        expected = np.reshape(pairs, (-1, 7)).astype("float16")
    np.testing.assert_array_equal(np.stack(found), expected, strict=True)


def test_sizes_masks_and_gradients(exe):
    x = gd.data("x", [None], "float16")
    average = layers.reduce_sum(x) / x.shape[0]
    results = [x * 1e5, x + (x - x) * -1e9, average]
    results += [gd.gradients(y, x)[0] for y in (average, layers.mean(x), layers.reduce_max(x))]
    results += gd.gradients(x * 1e-8, x, layers.fill_constant(x.shape, "float16", 1e4))
    found = run(exe, *results, x=np.full(70_000, 0.1, "float16"))
    for y, expected in zip(found, [10_000, 0.1, 0.1, *[1 / 70_000] * 3, 1e-4], strict=True):
        np.testing.assert_allclose(y, np.full(y.shape, expected, "float16"), rtol=1e-3, strict=True)


def test_an_array_stays_weak_along_an_axis_and_in_a_product(exe):
    x = gd.data("x", [2, 1], "float16")
    results = layers.elementwise_mul(x, [1e5, 2e5], axis=0), x @ np.array([[1e5]])
    scaled, product = run(exe, *results, x=[[0.25], [0.125]])
    np.testing.assert_array_equal(scaled, np.float16([[25_000], [25_000]]), strict=True)
    np.testing.assert_array_equal(product, np.float16([[25_000], [12_500]]), strict=True)


def test_comparisons_round_only_a_fraction_that_float16_can_name(exe):
    x = gd.data("x", [4], "float16")
    results = x == 0.1, x >= 1e-8, x == 2049, x > 1e5, 2049 > x  # noqa: SIM300
    found = run(exe, *results, x=[0.1, 0, 2048, np.inf])
    expected = [[1, 0, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 1], [1, 1, 1, 0]]
    np.testing.assert_array_equal(found, expected)


def test_a_finite_fill_stays_finite_for_softmax(exe):
    x, mask = gd.data("x", [2, 2], "float16"), np.array([[True, False], [False, False]])
    masked, padded = layers.where(mask, x, -1e9), layers.pad(x, [0, 1, 0, 0], -1e9)
    results = layers.softmax(masked), layers.softmax(padded), layers.where(mask, x, -np.inf)
    weights, more, infinite = run(exe, *results, x=np.ones((2, 2)))
    np.testing.assert_array_equal(weights, np.float16([[1, 0], [0.5, 0.5]]), strict=True)
    np.testing.assert_array_equal(more, np.full((3, 2), 0.5))
    np.testing.assert_array_equal(np.isinf(infinite), ~mask)


@gd.op(grad=lambda g, y, x: [g * 1e5 * 0.25])
def magnified(x):
    return x * 1e5 * 0.25


def test_passes_text_and_onnx_keep_the_number(exe, program, tmp_path):
    x = gd.data("x", [None], "float16")
    y = layers.multiply(x, gd.constant(2**-10, "float16") * 1e5, name="y")
    slope = gd.gradients(magnified(x), x, x)[0]
    program.outputs = [y, layers.multiply(x, 1e5, name="z"), magnified(x), slope]
    feed = {"x": np.float16([0.125])}
    expected = np.float16([[12.207], [12_500], [3125], [3125]])
    for copy in (program, gd.parse(str(program)), gd.optimize_for_inference(program)):
        np.testing.assert_allclose(exe.run(copy, feed), expected, rtol=2e-3)
    exported = onnx_runner(program, tmp_path / "model.onnx")(feed)
    np.testing.assert_allclose(exported, expected, rtol=2e-3)


def test_a_number_that_float16_holds_needs_no_cast(program):
    layers.tanh(gd.data("x", [None], "float16") * 0.5)
    assert op_types(program) == ["fill_constant", "multiply", "tanh"]


def test_simplify_dropout_does_not_round_a_fed_rate(exe, program):
    layers.dropout(gd.data("x", [None], "float16"), gd.data("p", []), is_test=True)
    feed = {"x": np.linspace(1, 2, 99), "p": 0.1}
    simplified = passes.simplify_dropout(program)
    np.testing.assert_array_equal(exe.run(simplified, feed), exe.run(program, feed))

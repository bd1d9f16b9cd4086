"""The CPU's matrix products, on small whole numbers, whose sums are exact in any order."""

import itertools

import numpy as np
import pytest
from targets import each_target

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.compiler.steps import MatMul, Pack
from graphdrop.devices.cpu.device import Cpu

SHAPES = [
    (1, 9, 300),
    (1, 600, 7),
    (1, 1100, 4200),
    (7, 0, 5),
    (3, 0, 70),
    (12, 1030, 1500),
    (6, 256, 64),
    (18, 256, 64),
    (13, 513, 65),
    (250, 1030, 33),
    (500, 17, 129),
    (41, 65, 600),
    (1, 70, 1),
    (11, 1300, 1),
    (531, 45, 3),
]


def whole_numbers(shape, density=1.0, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(-4, 5, shape) * (rng.random(shape) < density) * 1.0


@pytest.fixture(scope="module")
def products():
    """`a`, `b` and `a @ b` at each of `SHAPES`, with a dense `a` and with a sparse one."""
    found = []
    for m, k, n in SHAPES:
        b = whole_numbers((k, n), seed=1)
        found += [(a := whole_numbers((m, k), density), b, a @ b) for density in (1, 0.1)]
    return found


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
def test_dense_and_sparse_around_every_boundary(target, dtype, flips, products, program):
    layers.matmul(gd.data("a", [None, None], dtype), gd.data("b", [None, None], dtype), *flips)
    multiply = gd.Executor(Cpu(target, 2)).compile(program)
    for a, b, expected in products:
        (product,) = multiply(a.T if flips[0] else a, b.T if flips[1] else b)
        np.testing.assert_array_equal(product, expected)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("fault", [np.inf, np.nan])
@pytest.mark.parametrize("flip", [False, True])
def test_zero_times_infinity_is_nan(rows, fault, flip, program):
    a, b = whole_numbers((rows, 300), 0.1), whole_numbers((300, 150)).astype("float32")
    a[:, 70] = 0
    layers.matmul(gd.data("a", [None, 300]), gd.parameter("b", b.T if flip else b), False, flip)
    multiply = gd.Executor().compile(program.clone(for_test=True))
    np.testing.assert_array_equal(multiply(a)[0], a @ b)
    expected = a @ b
    b[70, 149], expected[:, 149] = fault, np.nan
    program.state["b"] = b.T if flip else b
    np.testing.assert_array_equal(multiply(a)[0], expected)


@each_target
@pytest.mark.parametrize("stack", [(), (3,), (2, 1), (2, 3)])
def test_a_fixed_operand_is_packed_once_for_all_its_products(target, stack, program):
    a, b = whole_numbers((2, 3, 7, 300)), whole_numbers((*stack, 150, 300)).astype("float16")
    x, w = gd.data("a", [2, 3, None, 300]), gd.parameter("b", b).astype("float32")
    program.outputs = [layers.matmul(each, w, transpose_y=True) for each in (x, -x)]
    run = gd.Executor(Cpu(target, 2)).compile(program.clone(for_test=True))
    expected = a @ b.swapaxes(-1, -2)
    np.testing.assert_array_equal(run(a), [expected, -expected])
    plan = run.executable.plan
    (pack,) = (step for step in plan.setup if isinstance(step, Pack))
    assert [buffer for buffer in plan.buffers if buffer.kind == "derived"] == [pack.out]


@each_target
@pytest.mark.parametrize("columns", [70, 333, 1000])
def test_each_small_batch_of_a_packed_operand(target, columns, program):
    b = whole_numbers((200, columns)).astype("float32")
    gd.data("a", [None, 200]) @ gd.parameter("b", b)
    multiply = gd.Executor(Cpu(target, 2)).compile(program.clone(for_test=True))
    for rows, density in itertools.product(range(2, 14), (1, 0.1)):
        a = whole_numbers((rows, 200), density)
        np.testing.assert_array_equal(multiply(a)[0], a @ b)


def test_weights_that_training_makes_infinite_are_noticed(program):
    y = gd.data("a", [None, 2]) @ gd.parameter("b", np.ones((2, 20), "float32"))
    gd.optimizer.SGD(1.0).minimize(layers.mean(y))
    executor = gd.Executor()
    predict = executor.compile(program.clone(for_test=True), [y])
    assert np.isfinite(predict([[0, 1]])).all()
    executor.run(program, {"a": [[np.inf, 0]]})
    assert np.isnan(predict([[0, 1]])).all()


def test_a_row_gives_the_same_bits_in_any_batch(program):
    layers.fc(layers.relu(gd.data("x", [None, 700])), 200)
    x = np.random.default_rng(0).standard_normal((50, 700))
    x[25:] = abs(x[25:])
    predict = gd.Executor().compile(program.clone(for_test=True))
    (whole,) = predict(x)
    for part in (slice(0, 1), slice(0, 20), slice(20, 50), slice(48, 50)):
        np.testing.assert_array_equal(predict(x[part])[0], whole[part])


@each_target
@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("density", [1, 0.1])
def test_a_convolutions_patches_are_read_in_place(target, channels, density, program):
    x, w = gd.data("x", [None, 9, 11, channels]), gd.data("w", [70, channels, 3, 2])
    y = ops.conv2d(x, w, data_format="NHWC")
    g = gd.data("g", y.shape)
    program.outputs = [y, *gd.gradients(y, [x, w], g)]
    shapes = {"x": (5, 9, 11, channels), "w": w.shape, "g": (5, *y.shape[1:])}
    feed = {name: whole_numbers(shape, density) for name, shape in shapes.items()}
    executor = gd.Executor(Cpu(target, 2))
    np.testing.assert_equal(executor.run(program, feed), gd.Executor(jit=False).run(program, feed))
    steps = executor.compile(program, [y]).executable.plan.steps
    assert [step.a.buffer.kind for step in steps if isinstance(step, MatMul)] == ["feed"]


@each_target
@pytest.mark.parametrize("density", [1, 0.1])
@pytest.mark.parametrize("runs", [(16, 16, 16), (3, 5, 7), (8, 3, 32)])
def test_rows_and_columns_that_span_two_axes_in_any_order(target, density, runs):
    rows, depth, columns = (17, runs[0]), (23, runs[1]), (9, runs[2])
    left, right = whole_numbers(rows + depth, density), whole_numbers(depth + columns)
    expected = np.tensordot(left, right)
    for order in itertools.permutations(range(4)):
        with gd.program_guard(gd.Program()) as program:
            a, b = (layers.transpose(gd.data(name, [None] * 4), order) for name in "ab")
            layers.flatten(a, 2) @ layers.flatten(b, 2)
        feed = {"a": left.transpose(np.argsort(order)), "b": right.transpose(np.argsort(order))}
        (product,) = gd.Executor(Cpu(target, 3)).run(program, feed)
        np.testing.assert_array_equal(product.reshape(rows + columns), expected)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (1, 32), (5, 1), (3, 70)])
def test_a_long_inner_axis_costs_no_accuracy(rows, columns, jit, program):
    rng, depth = np.random.default_rng(0), 300_001
    a, b = rng.random((depth, rows), "float32"), rng.random((depth, columns), "float32")
    gd.data("a", [None, rows]).T @ gd.data("b", [None, columns])
    (product,) = gd.Executor(jit=jit).run(program, {"a": a, "b": b})
    np.testing.assert_allclose(product, a.T.astype("float64") @ b, rtol=1e-6)


@pytest.mark.parametrize("depth", [1023, 1024, 1025, 2048, 3000])
def test_a_row_keeps_its_bits_in_any_batch_across_segments(depth, program):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, depth), "float32"), rng.standard_normal((depth, 75), "float32")
    a[100:] *= rng.random((200, depth)) < 0.1
    gd.data("a", [None, depth]) @ gd.parameter("b", b)
    run = gd.Executor().compile(program.clone(for_test=True))
    (whole,) = run(a)
    np.testing.assert_allclose(whole, a.astype("float64") @ b, atol=2e-4)
    for part in (slice(1), slice(3, 9), slice(150, 151), slice(100, 300)):
        np.testing.assert_array_equal(run(a[part])[0], whole[part])


def test_many_terms_at_one_index_cost_no_accuracy(exe, program):
    table, terms = gd.data("table", [3, 4]), gd.data("terms", [None, 4])
    rows = gd.layers.gather(table, gd.data("ids", [None], "int64"))
    feed = {"table": np.ones((3, 4)), "ids": np.ones(300_000, int)}
    feed["terms"] = np.full((300_000, 4), 0.1, "float32")
    (sums,) = exe.run(program, feed, gd.gradients(rows, table, terms))
    np.testing.assert_allclose(sums, [[0] * 4, [30_000] * 4, [0] * 4], rtol=1e-6)

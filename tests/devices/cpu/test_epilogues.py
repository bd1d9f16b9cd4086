"""What follows a product runs inside it, between guard pages, and gives what it would apart."""

import numpy as np
import pytest
from support import reference_mask
from targets import each_target_if_slow
from test_convolution import fenced
from test_matmul import whole_numbers

import graphdrop as gd
from graphdrop import layers
from graphdrop.compiler.steps import Kernel, MatMul

SHAPES = [(1, 9, 300), (7, 0, 17), (5, 1030, 70), (13, 513, 65), (250, 300, 16), (41, 65, 600)]


def kinds(run):
    return [type(step) for step in run.executable.plan.steps if isinstance(step, Kernel | MatMul)]


@each_target_if_slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bias_activation_dropout_and_residual(target, dtype, program):
    a, b = gd.data("a", ["m", "k"], dtype), gd.data("b", ["k", "n"], dtype)
    product = a @ b
    h = layers.dropout(layers.relu(product + gd.data("bias", ["n"], dtype)), 0.5)
    run = fenced(target).compile(program, [h + gd.data("r", ["m", "n"], dtype) * 2, product])
    assert kinds(run) == [MatMul]
    for m, k, n in SHAPES:
        for density in (1, 0.1):
            left, right = whole_numbers((m, k), density), whole_numbers((k, n), seed=1)
            bias, r = whole_numbers((n,)), whole_numbers((m, n), seed=2)
            program.state.iteration = 0
            wanted = (
                np.maximum(left @ right + bias, 0) * reference_mask((m, n), 0.5, seed=1) + 2 * r
            )
            np.testing.assert_array_equal(run(left, right, bias, r), [wanted, left @ right])


@pytest.mark.parametrize("columns", [16, 100, 640])
def test_a_stack_goes_through_a_series_into_a_padded_place(columns, program):
    a, b = gd.data("a", [2, 3, None, 20]), gd.data("b", [2, 3, 20, columns])
    run = fenced().compile(program, [layers.pad(layers.tanh(a @ b), [0, 1, 1, 0, 2, 2, 0, 3])])
    assert kinds(run)[-1] is MatMul
    left, right = whole_numbers((2, 3, 37, 20)) / 32, whole_numbers(b.shape)
    wanted = np.pad(np.tanh(left @ right), [(0, 1), (1, 0), (2, 2), (0, 3)])
    np.testing.assert_allclose(run(left, right)[0], wanted, atol=1e-6)


def test_an_update_runs_in_its_gradients_product_after_the_old_weight_is_read(program):
    u, w = whole_numbers((300, 20)), whole_numbers((20, 520), seed=1)
    x, g = whole_numbers((9, 300)), whole_numbers((9, 520))
    h = gd.data("x", [None, 300]) @ gd.parameter("u", u.astype("float32"))
    y = h @ gd.parameter("w", w.astype("float32"))
    gd.optimizer.SGD(1.0).minimize(layers.reduce_sum(y * gd.data("g", [None, 520])))
    run = fenced().compile(program, [])
    run(x, g)
    np.testing.assert_array_equal(program.state["w"], w - (x @ u).T @ g)
    np.testing.assert_array_equal(program.state["u"], u - x.T @ (g @ w.T))
    products = [step for step in run.executable.plan.steps if isinstance(step, MatMul)]
    assert {b.source for step in products for b in step.writes if b.kind == "state"} == {"u", "w"}


def test_an_epilogue_never_writes_over_an_operand(program):
    start = whole_numbers((300, 300), 0.2)
    w = gd.parameter("w", start.astype("float32"), trainable=False)
    h = gd.data("x", [300, 300]) + 1
    run = fenced().compile(program, [layers.reduce_sum((h @ w + h) @ w, 0)])
    np.testing.assert_array_equal(run(start)[0], (((start + 1) @ start + start + 1) @ start).sum(0))
    with gd.program_guard(gd.Program()) as other:
        w = gd.parameter("w", start.astype("float32"), trainable=False)
        gd.ops.assign(w, w @ w + 1)
    gd.Executor().run(other, {}, [])
    np.testing.assert_array_equal(other.state["w"], start @ start + 1)


def test_a_product_expects_zeros_only_after_a_rectifier_or_a_mask(program):
    h = gd.data("x", [None, 32])
    for activation in (layers.relu, layers.gelu, lambda x: layers.dropout(x, 0.5), layers.tanh):
        h = activation(layers.fc(h, 32))
    steps = gd.Executor().compile(program, [layers.fc(h, 32)]).executable.plan.steps
    expected = [step.expects_zeros for step in steps if isinstance(step, MatMul)]
    assert expected == [False, True, False, True, False]

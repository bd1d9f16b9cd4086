"""Kernels that transpose as they go, between guard pages."""

import numpy as np
import pytest
from targets import each_target_if_slow
from test_convolution import fenced

import graphdrop as gd
from graphdrop import layers
from graphdrop.compiler.steps import MatMul
from graphdrop.devices.cpu.turning import turned_axes


@each_target_if_slow
@pytest.mark.parametrize("shape", [(3, 9, 700), (2, 25, 333), (1, 270, 67), (2, None, None)])
def test_a_transposed_operand(target, shape, program):
    x = gd.data("x", shape)
    y = gd.data("y", [shape[0], x.shape[2], x.shape[1]])
    program.outputs = [
        layers.reshape(layers.transpose(x, [0, 2, 1]), [-1]) * 2 + layers.reshape(y, [-1])
    ]
    rng = np.random.default_rng(0)
    for at_end in (True, False):
        run = fenced(target, at_end).compile(program)
        for sizes in [shape] if shape[1] else [(2, 1, 1), (2, 17, 300), (2, 300, 5), (2, 0, 4)]:
            a, b = rng.random(sizes, "float32"), rng.random(sizes, "float32").swapaxes(1, 2)
            np.testing.assert_array_equal(run(a, b)[0], (a.swapaxes(1, 2) * 2 + b).ravel())
    assert any(turned_axes(kernel) for kernel in run.executable.plan.kernels) or not shape[1]


def test_the_gradient_of_a_matrix_that_is_read_transposed_lies_as_the_matrix_does(program):
    x, g = np.arange(60.0).reshape(3, 20), np.arange(90.0).reshape(3, 30)
    w = gd.parameter("w", np.zeros((30, 20), "float32"))
    y = layers.matmul(gd.data("x", [None, 20]), w, transpose_y=True)
    gd.optimizer.SGD(1.0).minimize(layers.reduce_sum(y * gd.data("g", [None, 30])))
    run = fenced().compile(program, [])
    run(x, g)
    np.testing.assert_array_equal(program.state["w"], -g.T @ x)
    (update,) = (s for s in run.executable.plan.steps if "w" in [b.source for b in s.writes])
    assert isinstance(update, MatMul)


@pytest.mark.parametrize("width", [9, 90])
def test_rows_picked_from_a_transposed_operand(width, program):
    x, index = gd.data("x", [40, width, 21]), gd.data("index", [123], "int64")
    program.outputs = [layers.transpose(gd.ops.gather(x, index, axis=0), [2, 0, 1])]
    rng = np.random.default_rng(0)
    image, rows = rng.random(x.shape, "float32"), rng.integers(0, 40, 123)
    for at_end in (True, False):
        run = fenced(at_end=at_end).compile(program)
        np.testing.assert_array_equal(run(image, rows)[0], image[rows].transpose(2, 0, 1))
    assert any(turned_axes(kernel) for kernel in run.executable.plan.kernels)


def test_shuffled_channels_stay_last(program):
    x = gd.data("x", [None, 20, 20, 84])
    parts = layers.reshape(layers.transpose(x, [0, 3, 1, 2]), [-1, 4, 21, 20, 20])
    shuffled = layers.reshape(layers.transpose(parts, [0, 2, 1, 3, 4]), [-1, 84, 20, 20])
    program.outputs = [layers.transpose(shuffled, [0, 2, 3, 1])]
    image, run = (
        np.random.default_rng(0).random((2, 20, 20, 84), "float32"),
        fenced().compile(program),
    )
    expected = image.reshape(2, 20, 20, 4, 21).swapaxes(3, 4).reshape(image.shape)
    np.testing.assert_array_equal(run(image)[0], expected)
    (kernel,) = run.executable.plan.kernels
    assert kernel.shape[1:] == (21, 4)

"""Independent loops are joined, and then run side by side with the same results."""

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory

import graphdrop as gd
from graphdrop import layers
from graphdrop.base.errors import OutOfRangeError
from graphdrop.compiler.row_splitting import split_rows
from graphdrop.compiler.steps import Loop
from graphdrop.devices.cpu.shares import shares_of
from graphdrop.devices.cpu.target import host_target


def loops_of(compiled):
    return [step for step in compiled.executable.plan.steps if isinstance(step, Loop)]


def running(xs, first, reverse=False):
    return layers.scan(lambda h, x: (layers.tanh(h + x),) * 2, first, xs, reverse=reverse)


@pytest.mark.parametrize(("batch", "threads", "count"), [(1, 2, 2), (5, 3, 2), (5, 4, 4)])
def test_the_directions_of_a_layer_run_side_by_side(program, batch, threads, count):
    x = gd.data("x", [None, None, 9])
    y, _ = layers.lstm(x, 70, num_layers=2, bidirectional=True)
    program.outputs = [y, *gd.gradients(y * y, [x])]
    feed = np.random.default_rng(0).standard_normal((batch, 30, 9), "float32")
    compiled = gd.Executor(FencedCpu(host_target(), threads, FencedMemory(True))).compile(program)
    _, sizes = compiled.feeder.convert([feed])
    shares = [shares_of(loop, sizes, threads, 16, split_rows) for loop in loops_of(compiled)]
    assert [len(each) for each in shares] == [count] * 4
    results = compiled(feed)
    np.testing.assert_equal(results, gd.Executor(threads=1).compile(program)(feed))
    for actual, expected in zip(
        results, gd.Executor(jit=False).compile(program)(feed), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("second", "parts"),
    [
        (lambda xs, last, ys: running(xs * 2, xs[0], reverse=True), [2]),
        (lambda xs, last, ys: running(xs, last), [0, 0]),
        (lambda xs, last, ys: running(layers.cumsum(ys, 0), xs[0]), [0, 0]),
        (lambda xs, last, ys: running(xs[1:], xs[0]), [0, 0]),
    ],
    ids=["independent", "from the last carry", "through another step", "shorter"],
)
def test_only_loops_that_can_start_together_are_joined(program, second, parts):
    xs = gd.data("xs", [6, 4])
    last, ys = running(xs, xs[0])
    program.outputs = [layers.cumsum(ys, 1), *second(xs, last, ys)]
    feed = np.random.default_rng(0).standard_normal((6, 4), "float32")
    compiled = gd.Executor().compile(program)
    assert [len(loop.parts) for loop in loops_of(compiled)] == parts
    expected = gd.Executor(jit=False).compile(program)(feed)
    for actual, each in zip(compiled(feed), expected, strict=True):
        np.testing.assert_allclose(actual, each, atol=1e-6)


def test_no_step_moves_ahead_of_a_guard(program):
    xs, index = gd.data("xs", [6, 4]), gd.data("index", [6], "int64")
    last, _ = running(xs, xs[0])
    picked = layers.gather(xs, index + (layers.reduce_sum(last) > 9).astype("int64"))
    program.outputs = [picked, *running(layers.gather(xs, index), xs[0])]
    compiled = gd.Executor().compile(program)
    assert [len(loop.parts) for loop in loops_of(compiled)] == [0, 0]
    with pytest.raises(OutOfRangeError):
        compiled(np.ones((6, 4)), [1 << 40] * 6)

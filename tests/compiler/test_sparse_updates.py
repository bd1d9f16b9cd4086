"""A step on an embedding's rows gives what the step on its whole table does."""

import numpy as np
import pytest
from executors import on_every_device
from sweep import assert_close, run_once

import graphdrop as gd
from graphdrop import layers
from graphdrop.base.errors import OutOfRangeError
from graphdrop.compiler.steps import Kernel
from graphdrop.ir.sizes import product
from graphdrop.optimizer import SGD, Adagrad, Adam, AdamW, Momentum
from graphdrop.training.steps import Steps

ROWS, WIDTH = 20_000, 7


def model(optimizer, is_sparse=True, is_tied=False):
    """Two lookups in one table, and a weight whose gradient reads the table too."""
    with gd.program_guard(gd.Program(seed=2)) as program:
        a, b = (
            layers.embedding(
                gd.data(name, shape, "int64"), [ROWS, WIDTH], is_sparse, False, 0, "table"
            )
            for name, shape in (("a", ["n", 3]), ("b", ["n"]))
        )
        gain = gd.parameter("gain", np.ones(WIDTH, "float32"))
        loss = layers.reduce_sum(layers.square(a * b[:, None] * gain * 100 - 1))
        program.outputs = loss = loss + layers.mean(program.var("table")) if is_tied else loss
        optimizer.minimize(loss)
    return program


def feed_of(count):
    ids = np.random.default_rng(count).choice([0, 1, 5, 77, 78, 4000, ROWS - 1], (count, 4))
    return {"a": ids[:, :3], "b": ids[:, 3]}


def largest_kernel(compiled, feed):
    _, sizes = compiled.feeder.convert(compiled.feeder.arrange(feed))
    steps = compiled.executable.plan.steps
    return max(sizes[product(step.shape)] for step in steps if isinstance(step, Kernel))


@on_every_device
@pytest.mark.parametrize(
    "optimizer",
    [SGD(0.01), Adagrad(0.01, grad_clip=0.5), AdamW(0.01, lazy_mode=True)],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_the_rows_alone_give_the_whole_step(exe, optimizer):
    program = model(optimizer)
    for feed in map(feed_of, (9, 0, 1, 40)):
        wanted = run_once(gd.Executor(jit=False), program, feed)
        assert_close(exe.run(program, feed)[0], wanted[0][0])
        for name, value in wanted[1].items():
            assert_close(program.state[name], value)
    assert largest_kernel(gd.Executor().compile(program), feed) < ROWS


@pytest.mark.parametrize(
    "program",
    [
        lambda: model(SGD(0.01, weight_decay=0.1)),
        lambda: model(SGD(0.01, max_norm=0.001)),
        lambda: model(SGD(0.01), is_tied=True),
        lambda: model(Momentum(0.01, 0.9)),
        lambda: model(Adam(0.01)),
        lambda: model(Adam(0.01, lazy_mode=True), is_sparse=False),
    ],
    ids=["decay", "max-norm", "tied", "momentum", "adam", "not-marked"],
)
def test_a_step_that_moves_other_rows_still_does(program):
    program, executor = program(), gd.Executor()
    executor.run(program, {"a": [[2, 2, 2]], "b": [2]})
    program.state["table"] = before = program.state["table"] * 2
    executor.run(program, feed_of(5))
    assert (program.state["table"][2] != before[2]).all()


def test_lazy_adam_counts_all_steps_but_moves_only_the_rows_looked_up(program):
    rows = layers.embedding(gd.data("ids", [None], "int64"), [ROWS, WIDTH], True, name="e")
    Adam(0.1, 0.5, 0.75, 0.0, lazy_mode=True).minimize(layers.reduce_sum(rows))
    expected = program.state["e.w"].astype("float64")
    mean, square = np.zeros((2, ROWS, 1))
    for step, ids in enumerate([[3, 3, 8], [8], [3]], start=1):
        gd.Executor().run(program, {"ids": ids})
        ids, g = np.unique(ids, return_counts=True)
        mean[ids], square[ids] = (
            (mean[ids] + g[:, None]) / 2,
            (3 * square[ids] + g[:, None] ** 2) / 4,
        )
        expected[ids] -= 0.1 * mean[ids] / (1 - 0.5**step) / (square[ids] / (1 - 0.75**step)) ** 0.5
    assert_close(program.state["e.w"], expected)


def test_fit_checks_only_the_rows_and_a_failed_step_changes_nothing():
    program, executor = model(SGD(0.01)), gd.Executor()
    steps = Steps(executor, program, program.outputs)
    assert largest_kernel(steps._plan(False, True), feed_of(5)) < ROWS
    kept = program.state.snapshot()
    before = program.state["table"].copy()
    with pytest.raises(OutOfRangeError):
        executor.run(program, {"a": [[1, 2, ROWS]], "b": [1]})
    np.testing.assert_array_equal(program.state["table"], before)
    gd.fit(executor, program, [feed_of(5)], progress=False)
    assert (program.state["table"] != before).any()
    program.state.restore(kept)
    np.testing.assert_array_equal(program.state["table"], before)

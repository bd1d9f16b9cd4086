"""Shuffling and cutting keep each example's values together, or are refused."""

import numpy as np
import pytest

import graphdrop as gd
from graphdrop import layers
from graphdrop.distributed.parallelize import split_batch
from graphdrop.optimizer import SGD

EXE, N = gd.Executor(jit=False), 12
RANDOM = np.random.default_rng(0)
X, SCALES, SERIES = RANDOM.normal(size=(N, 4)), RANDOM.normal(size=N), RANDOM.normal(size=(N, N, 4))
ORDER = np.roll(np.arange(N), 1)


def data(name, *shape, dtype="float64"):
    return gd.data(name, shape, dtype)


def built(predict):
    """Its loss is 0 just if `predict()`, summed to a number for each example, meets its label."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = predict() * gd.parameter("w", np.float64(1))
        error = layers.reduce_sum(h, dim=1) - data("y", None)
        SGD(0.0).minimize(layers.mean(error * error, name="loss"))
    return program


# Each is a model, its feeds but for the labels, and what it predicts. Lengths coincide on purpose.
GRAPH = {"adj": np.diag(SCALES), "x": X}, SCALES[:, None] * X
ALIGNED = {
    "named": (lambda: data("adj", "n", "n") @ data("x", "n", 4), *GRAPH),
    "unnamed": (lambda: data("adj", None, None) @ data("x", None, 4), *GRAPH),
    "two hops": (
        lambda: (adj := data("adj", None, None)) @ (adj @ data("x", None, 4)),
        GRAPH[0],
        SCALES[:, None] ** 2 * X,
    ),
    "time-major": (lambda: data("x", None, None, 4)[-1], {"x": SERIES}, SERIES[-1]),
    "short time-major": (lambda: data("x", "t", "n", 4)[1], {"x": SERIES[:3]}, SERIES[1]),
    "fixed time-major": (lambda: data("x", N, None, 4)[0], {"x": SERIES}, SERIES[0]),
    "mask": (
        lambda: data("mask", 1, None).T * data("x", None, 4),
        {"mask": SCALES[None], "x": X},
        GRAPH[1],
    ),
    "positions": (
        lambda: (data("x", None, None, 4) + data("position", None, 4))[:, 2],
        {"x": SERIES, "position": X},
        SERIES[:, 2] + X[2],
    ),
    "fed matrix": (
        lambda: data("x", None, None) @ data("m", None, 4),
        {"x": X, "m": X[:4]},
        X @ X[:4],
    ),
    "own row": (
        lambda: layers.gather(
            layers.reshape(x := data("x", None, 4), [-1]),
            (layers.arange(x.shape[0]) * 4 + data("column", None, dtype="int64"))[:, None],
            axis=0,
        ),
        {"x": X, "column": ORDER % 4},
        X[np.arange(N), ORDER % 4, None],
    ),
}


@pytest.mark.parametrize("batch_size", [N, 5])
@pytest.mark.parametrize("case", ALIGNED)
def test_every_axis_of_the_batch_is_cut_and_shuffled_alike(case, batch_size):
    predict, feed, predicted = ALIGNED[case]
    program, feed = built(predict), feed | {"y": predicted.sum(axis=1)}
    history = gd.fit(EXE, program, feed, batch_size=batch_size, validation=feed)
    assert program.state.iteration == -(-N // batch_size)
    found = gd.evaluate(EXE, program, feed, batch_size=batch_size)["loss"]
    assert max(*history["loss"], *history["val_loss"], found) < 1e-25


def edges():
    return data("edges", None, dtype="int64")


TIED = {
    "constant": (lambda: gd.constant(np.diag(SCALES)) @ data("x", None, 4), {}, GRAPH[1]),
    "weight": (lambda: data("x", None, 4) + gd.parameter("own", X), {}, 2 * X),
    "fixed input": (lambda: data("x", None, 4) + data("z", N, 4), {"z": X}, 2 * X),
    "sliced": (lambda: (x := data("x", None, 4)) + gd.constant(X)[: x.shape[0]], {}, 2 * X),
    "looked up": (
        lambda: (
            (x := data("x", None, 4))
            + layers.gather(gd.parameter("own", X), layers.arange(x.shape[0]))
        ),
        {},
        2 * X,
    ),
    "double": (
        lambda: (layers.concat([x := data("x", None, 4), x]) * data("z", None, 1))[: x.shape[0]],
        {"z": np.tile(SCALES, 2)[:, None]},
        GRAPH[1],
    ),
    "edges": (lambda: layers.gather(data("x", None, 4), edges()), {"edges": ORDER}, X[ORDER]),
    "one-hot edges": (
        lambda: gd.ops.one_hot(edges(), depth=(x := data("x", None, 4)).shape[0]) @ x,
        {"edges": ORDER},
        X[ORDER],
    ),
}


@pytest.mark.parametrize("case", TIED)
def test_rows_that_are_tied_to_their_place_are_only_fed_whole(case):
    predict, feed, predicted = TIED[case]
    program, feed = built(predict), feed | {"x": X, "y": predicted.sum(axis=1)}
    for options in ({"batch_size": N}, {"batch_size": 5, "shuffle": False}):
        with pytest.raises(gd.ShapeError, match="cannot be shuffled or cut.*list of ready batches"):
            gd.fit(EXE, program, feed, **options)
    with pytest.raises(gd.ShapeError, match="cannot be shuffled or cut"):
        gd.evaluate(EXE, program, feed, batch_size=5)
    assert program.state.iteration == 0
    gd.fit(EXE, program, [feed])
    assert max(gd.fit(EXE, program, feed, epochs=2, batch_size=N, shuffle=False)["loss"]) < 1e-25


def sliced(errors):
    with gd.program_guard(gd.Program(seed=1)) as program:
        error = errors(data("x", "n") * gd.parameter("w", np.float64(1)), data("y", "n"))
        SGD(0.0).minimize(layers.mean(error * error))
    return program


@pytest.mark.parametrize(
    ("errors", "labels"),
    [
        (lambda x, y: x[:-1] - y[1:], np.roll(SCALES, 1)),
        (lambda x, y: x[::-1] - y, SCALES[::-1]),
        (lambda x, y: (x - y)[:4], SCALES * (np.arange(N) < 4)),
        (lambda x, y: x[::2] - y[1::2], np.roll(SCALES, 1)),
        (lambda x, y: x[-1] - y, np.full(N, SCALES[-1])),
    ],
    ids=["next step", "reversed", "first rows", "pairs", "last row"],
)
def test_rows_that_a_slice_picks_are_only_fed_whole(errors, labels):
    program, feed = sliced(errors), {"x": SCALES, "y": labels}
    with pytest.raises(gd.ShapeError, match="the slice at .* picks rows of"):
        gd.fit(EXE, program, feed)
    with pytest.raises(gd.ShapeError, match="the slice at .* picks rows of"):
        gd.evaluate(EXE, program, feed, batch_size=5)
    assert gd.fit(EXE, program, [feed])["loss"] == [0]
    assert gd.evaluate(EXE, program, feed)["loss"] == 0


@pytest.mark.parametrize(
    "errors",
    [
        lambda x, y: (x + x[::-1]) - (y + y[::-1]),
        lambda x, y: layers.concat([x, y])[: x.shape[0]] - layers.concat([x, y])[x.shape[0] :],
        lambda x, y: x[:] - y[: x.shape[0]],
    ],
    ids=["mixup", "siamese", "whole"],
)
def test_slices_that_keep_examples_together_are_shuffled(errors):
    assert gd.fit(EXE, sliced(errors), (SCALES, SCALES), batch_size=5)["loss"] == [0]


def test_a_batch_of_fixed_size_is_still_cut_from_longer_arrays():
    program = built(lambda: data("x", None, 4) + gd.constant(np.ones((3, 4))))
    history = gd.fit(EXE, program, {"x": X, "y": X.sum(axis=1) + 4}, batch_size=3)
    assert (history["loss"], program.state.iteration) == (pytest.approx([0]), 4)


def test_a_whole_graph_of_fixed_size_keeps_its_order(program):
    error = data("adj", N, N) @ data("x", N, 4) * gd.parameter("w", 1.0) - data("y", N, 4)
    SGD(0.0).minimize(layers.mean(error * error))
    assert gd.fit(EXE, program, GRAPH[0] | {"y": GRAPH[1]})["loss"] == [0]


def test_two_sizes_that_could_each_be_the_batch_are_refused(program):
    x = data("x", "t", "n") * data("weights", "n")
    SGD(0.0).minimize(layers.mean(x * gd.parameter("w", 1.0)))
    with pytest.raises(gd.ShapeError, match="could be either t or n"):
        gd.fit(EXE, program, {"x": SERIES[..., 0], "weights": SCALES})


def test_weights_of_the_time_steps_do_not_make_time_the_batch(program):
    weights = data("weights", 1, None)
    error = (data("x", None, None) * gd.parameter("w", 1.0) - data("y", None, None)) * weights
    SGD(0.0).minimize(layers.reduce_sum(error) / layers.reduce_sum(weights))
    feed = {"weights": np.ones((1, 4)), "x": X, "y": X - 1}
    assert gd.fit(EXE, program, feed, batch_size=3)["loss"] == pytest.approx([3])
    assert program.state.iteration == N // 3


@pytest.mark.parametrize("features", [1, 4])
def test_the_batch_may_be_the_last_axis_of_every_input(program, features):
    h = gd.parameter("w", np.ones((1, features))) @ data("x", features, None)
    SGD(0.0).minimize(layers.mean((h - data("y", 1, None)) ** 2))
    x = X.T[:features]
    assert gd.fit(EXE, program, (x, x.sum(axis=0)[None]), batch_size=5)["loss"] == pytest.approx(
        [0]
    )
    assert program.state.iteration == 3


def test_streamed_batches_are_weighed_by_their_examples():
    program = built(lambda: data("x", None, None, 4)[0])
    stream = [(np.zeros((7, 1, 4)), [2.0]), (np.zeros((2, 3, 4)), [0.0] * 3)]
    assert gd.evaluate(EXE, program, stream) == {"loss": 1}


@pytest.mark.parametrize(("case", "name"), [("time-major", "x"), ("mask", "mask")])
def test_data_parallel_splits_the_same_axis(case, name):
    assert split_batch(built(ALIGNED[case][0])).var(name).shape[1].name == "shard"

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from executors import on_every_device
from scipy import special
from support import assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers
from graphdrop.distributed.parallelize import split_batch
from graphdrop.training import prediction

DATA = batch(23)
X, Y = DATA.values()


def by_hand(program, x=X):
    state = program.state
    hidden = np.maximum(0.8 * x @ state["hidden.w"] + state["hidden.b"], 0)
    return 0.7 * hidden @ state["logits.w"] + state["logits.b"]


@on_every_device
@pytest.mark.parametrize("size", [None, 1, 5, 100])
def test_all_rows_run_in_test_mode_and_nothing_changes(exe, size):
    program = classifier(gd.optimizer.Adam())
    before = program.state.snapshot()
    logits, hidden = gd.predict(exe, program, {"x": X}, ["logits", "hidden"], batch_size=size)
    np.testing.assert_allclose(logits, by_hand(program), atol=1e-5)
    assert hidden.shape == (23, 33)
    assert_same_state(program.state.snapshot(), before)
    exe.run(program, DATA)
    (logits,) = gd.predict(exe, program, X, "logits", batch_size=size)
    np.testing.assert_allclose(logits, by_hand(program), atol=1e-5)
    assert gd.predict(exe, program, X[:0], "logits", batch_size=size)[0].shape == (0, 5)


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        (X, Y),
        (X,),
        pd.DataFrame(X),
        [X[:9], X[9:]],
        [(X[:9], Y[:9]), (X[9:], Y[9:])],
        lambda: ((row,) for row in X),
        lambda: zip(X, Y, strict=True),
    ],
)
def test_data_comes_as_for_fit_with_or_without_labels(data):
    program = classifier(gd.optimizer.SGD(0.1))
    (logits,) = gd.predict(gd.Executor(), program, data, "logits", batch_size=4)
    np.testing.assert_allclose(logits, by_hand(program), atol=1e-5)


def test_a_data_parallel_program_predicts_alone():
    program = classifier(gd.optimizer.SGD(0.1))
    (logits,) = gd.predict(gd.Executor(), split_batch(program), X, "logits", batch_size=4)
    np.testing.assert_allclose(logits, by_hand(program), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "formula"),
    [
        (lambda x: layers.softmax(x, axis=0), lambda x: special.softmax(x, axis=0)),
        (lambda x: x @ x.T, lambda x: x @ x.T),
        (lambda x: x[::-1], lambda x: x[::-1]),
        (lambda x: x.T, lambda x: x.T),
        (lambda x: layers.reshape(x.T, [-1]), lambda x: x.T.ravel()),
        (lambda x: gd.ops.iota(shape=x.shape), lambda x: np.indices(x.shape)[0]),
    ],
)
def test_the_batch_size_never_changes_a_result(program, build, formula):
    build(gd.data("x", [None, 20]))
    (y,) = gd.predict(gd.Executor(jit=False), program, X, batch_size=4)
    np.testing.assert_allclose(y, formula(X), atol=1e-5)


def test_inputs_without_the_batch_are_fed_whole(program):
    gd.data("x", [None, 20]) @ gd.data("table", [None, 20]).T * gd.data("factor", [])
    feed = {"x": X, "table": X[:7], "factor": 2}
    (y,) = gd.predict(gd.Executor(), program, feed, batch_size=4)
    np.testing.assert_allclose(y, 2 * X @ X[:7].T, atol=1e-4)


@pytest.mark.parametrize("fixed", [1, 8, 23, 32])
def test_a_fixed_batch_size_takes_any_number_of_rows(program, fixed):
    gd.data("x", [fixed, None]) * 2
    np.testing.assert_array_equal(gd.predict(gd.Executor(), program, X)[0], 2 * X)


def test_memory_does_not_grow_with_the_rows(exe, program, monkeypatch):
    monkeypatch.setattr(prediction, "BATCH_BYTES", 1 << 17)
    layers.fc(layers.fc(gd.data("x", [None, 1]), 1024, act="tanh"), 2)
    x = np.ones((2000, 1))  # 8 MB in the hidden layer.
    gd.predict(exe, program, x[:100])
    tracemalloc.start()
    gd.predict(exe, program, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


def test_wrong_arguments_name_the_cause(program):
    exe, model = gd.Executor(), classifier(gd.optimizer.SGD(0.1))
    for arguments, message in [
        ((DATA,), "'loss'.* has no axis for the rows"),
        (({"y": Y}, "logits"), "the input 'x'"),
        ((X[:, :3], "logits"), r"was fed f32\[\d+,3\]"),
        (([], "logits"), "no batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            gd.predict(exe, model, *arguments, batch_size=4)
    gd.data("x", [None, None]) + gd.data("z", [None, 1])
    with pytest.raises(gd.ShapeError, match="23 and 9|9 and 23"):
        gd.predict(exe, program, (X, X[:9, :1]), batch_size=4)
    with pytest.raises(gd.ShapeError, match="differ in more than their rows"):
        gd.predict(exe, program, [(X, X[:, :1]), (X[:, :3], X[:, :1])])

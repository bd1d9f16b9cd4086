"""`fit` stores nothing that is not finite, skews no statistics, and overwrites no other run."""

import gc
import signal
import weakref

import numpy as np
import pytest
from ranks.models import MODELS, built
from support import assert_same_state, batch

import graphdrop as gd
from graphdrop import layers
from graphdrop.base.memory import HOST
from graphdrop.distributed.parallelize import split_batch
from graphdrop.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from graphdrop.training.fingerprints import fingerprints

NODES, DATA = gd.Executor(jit=False), batch(24)


def sloped(optimizer, dtype="float32", start=0.0):
    """The gradient of its weight is the fed number, and its loss is always 0."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        w = gd.parameter("w", np.full(1, start, dtype))
        change = w - gd.ops.stop_gradient(w)
        optimizer.minimize(layers.reduce_sum(change * gd.data("x", [None], dtype)))
    return program


def norm():
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = gd.data("x", [None])[:, None] * gd.parameter("w", np.ones(3, "float32"))
        Adam().minimize(layers.mean(layers.sqrt(layers.reduce_sum(h * h, 1))))
    return program


def root():
    with gd.program_guard(gd.Program(seed=1)) as program:
        SGD(0.0).minimize(layers.mean(layers.sqrt(gd.parameter("w", 0.0) + gd.data("x", [None]))))
    return program


def normalized(momentum=0.9, rate=0.0):
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = layers.batch_norm(gd.data("x", [None, 2]), momentum=momentum, name="bn")
        SGD(rate).minimize(layers.mean(layers.exp(h)))
    return program


# Each is a program, its batches, of which the last is fatal, and what is wrong with that one.
DIVERGING = {
    "nan gradient": (norm, [[1], [0]], "the gradient of 'w' is nan"),
    "infinite gradient": (root, [[1], [0]], "the gradient of 'w' is inf"),
    "update": (lambda: sloped(SGD(10)), [[1], [1e38]], "the new value of 'w' is -inf"),
    "rate": (lambda: sloped(SGD(1e30)), [[1], [1e9]], "the new value of 'w' is -inf"),
    "moment": (lambda: sloped(Adam()), [[1], [1e22]], "moment2' is inf"),
    "velocity": (lambda: sloped(Momentum(1, 0.9)), [[3e38], [0]], "'w' is -inf"),
    "adagrad": (lambda: sloped(Adagrad(0.1)), [[1], [1e22]], "moment2' is inf"),
    "adagrad without epsilon": (lambda: sloped(Adagrad(0.1, 0)), [[0]], "'w' is nan"),
    "rmsprop": (lambda: sloped(RMSProp(0.1)), [[1], [1e22]], "moment2' is inf"),
    "no epsilon": (lambda: sloped(Adam(epsilon=0)), [[0]], "'w' is nan"),
    "decay": (lambda: sloped(AdamW(1, weight_decay=3), start=1e38), [[0], [0]], "'w' is inf"),
    "float16": (lambda: sloped(SGD(1), "float16"), [[4e4], [4e4]], "'w' is -inf"),
    "statistics": (normalized, [np.eye(2), 1e20 * np.eye(2)], "'bn.variance' is inf"),
}


@pytest.mark.parametrize("in_one_call", [True, False])
@pytest.mark.parametrize("case", DIVERGING)
def test_a_step_that_would_store_nan_or_infinity_is_not_taken(exe, case, in_one_call):
    build, batches, finding = DIVERGING[case]
    *good, fatal = feeds = [{"x": x} for x in batches]
    program, expected = build(), build()
    for feed in good:
        exe.run(expected, feed)
        if not in_one_call:
            exe.run(program, feed)
    with pytest.raises(gd.DivergedError, match=f"{finding} in step {len(good)} "):
        gd.fit(exe, program, feeds if in_one_call else [fatal])
    assert_same_state(program.state.snapshot(), expected.state.snapshot())


def test_a_huge_step_that_stays_finite_is_taken(exe):
    program = sloped(SGD(0.5))
    gd.fit(exe, program, [{"x": [x]} for x in (2.0**100, -(2.0**100), 4)])
    assert program.state["w"] == -2


def test_a_moment_that_is_assigned_between_steps_is_noticed(exe):
    program = sloped(Momentum(10, 0.9))

    def batches(epoch):
        yield {"x": [1]}
        program.state[next(name for name in program.state if "velocity" in name)] = [1e38]
        yield {"x": [1]}

    with pytest.raises(gd.DivergedError, match="in step 1 "):
        gd.fit(exe, program, batches)
    assert program.state["w"] == -10


def test_a_fitted_program_is_freed_as_soon_as_it_is_dropped(exe, tmp_path):
    gc.disable()
    try:
        program = model()
        for epochs in (1, 2):
            gd.fit(exe, program, DATA, epochs=epochs, validation=DATA, checkpoint=tmp_path / "run")
        weight = weakref.ref(*program.state.resident(["out.w"], HOST))
        del program
        assert weight() is None
    finally:
        gc.enable()


def test_a_later_fit_plans_nothing_and_follows_the_seed(monkeypatch):
    program, expected = model(), model()
    for each in (program, expected):
        gd.fit(NODES, each, DATA)
        each.seed = 7
    NODES.run(expected, DATA)
    monkeypatch.setattr(gd.Executor, "lower", None)
    gd.fit(NODES, program, DATA, epochs=2, shuffle=False)
    np.testing.assert_array_equal(program.state["out.w"], expected.state["out.w"])


ROWS = np.random.default_rng(0).normal(3, 2, (96, 2))


def statistics(data, **options):
    program = normalized()
    gd.fit(NODES, program, data, epochs=30, **options)
    return np.array([program.state["bn.mean"], program.state["bn.variance"]])


@pytest.mark.parametrize("remainder", [1, 2, 5, 31])
def test_batch_norms_statistics_are_the_same_for_any_remainder(remainder):
    rows, expected = ROWS[: 64 + remainder], statistics(ROWS[:64], shuffle=False)
    for data in (rows, np.split(rows, [32, 64])):
        np.testing.assert_array_equal(statistics(data, shuffle=False), expected)
    np.testing.assert_allclose(statistics(rows), [rows.mean(0), rows.var(0)], rtol=0.1)


@pytest.mark.parametrize("cuts", [[1, 48], [30, 31, 33, 70, 71, 72], [20, 45, 47, 80]])
def test_batch_norms_statistics_hold_for_uneven_streams(cuts):
    def batches(epoch):
        return np.split(np.random.default_rng(epoch).permutation(ROWS), cuts)

    np.testing.assert_allclose(statistics(batches), [ROWS.mean(0), ROWS.var(0)], rtol=0.12)


def test_a_resumed_stream_still_knows_its_short_batches(tmp_path):
    straight, batches = normalized(rate=0.1), np.split(ROWS, [2, 49])
    gd.fit(NODES, straight, batches, epochs=2)
    for epochs in (1, 2):
        program = normalized(rate=0.1)
        gd.fit(NODES, program, batches, epochs=epochs, checkpoint=tmp_path / "run", resume=True)
    assert_same_state(program.state.snapshot(), straight.state.snapshot())


def model(act="tanh", drop=0.2, scale=2.0, momentum=0.9, rate=0.1, metric=False, **options):
    with gd.program_guard(gd.Program(seed=1)) as program:
        x, y = gd.data("x", [None, 20]), gd.data("y", [None], "int64")
        if metric:
            layers.mean(x * x, name="energy")
        h = layers.batch_norm(layers.fc(x * scale, 6), act=act, momentum=momentum)
        logits = layers.fc(layers.dropout(h, drop), 5, name="out")
        Adam(rate, **options).minimize(layers.mean(layers.softmax_with_cross_entropy(logits, y)))
    return program


@pytest.fixture
def path(tmp_path):
    gd.fit(NODES, model(), DATA, checkpoint=tmp_path / "run")
    return tmp_path / "run"


def assert_refused(program, path, message, **options):
    contents, before = path.read_bytes(), program.state.snapshot()
    with pytest.raises(FileExistsError, match=message):
        gd.fit(NODES, program, DATA, epochs=5, checkpoint=path, **options)
    assert path.read_bytes() == contents
    assert_same_state(program.state.snapshot(), before)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"act": "sigmoid"},
        {"drop": 0.3},
        {"scale": 3.0},
        {"momentum": 0.8},
        {"beta1": 0.8},
        {"weight_decay": 0.1},
        {"grad_clip": 5.0},
    ],
    ids=str,
)
def test_another_models_checkpoint_is_refused(path, change, resume):
    other = model(**change)
    other.state.restore(gd.load(path).state.snapshot())
    assert_refused(other, path, "holds another model", resume=resume)


def grouped(h, size):
    return layers.reshape(layers.softmax(layers.reshape(h, [-1, 8 // size, size])), [-1, 8])


@pytest.mark.parametrize(
    "hidden",
    [
        (lambda h: grouped(h, 2), lambda h: grouped(h, 4)),
        (lambda h: h * h, lambda h: h * layers.stop_gradient(h)),
        (
            lambda h: layers.stop_gradient(layers.tanh(h)) + h,
            lambda h: layers.tanh(h) + layers.stop_gradient(h),
        ),
    ],
    ids=["heads", "stopped", "stopped elsewhere"],
)
def test_a_reshape_or_a_stopped_gradient_makes_another_model(tmp_path, hidden):
    def build(layer):
        with gd.program_guard(gd.Program(seed=1)) as program:
            x, y = gd.data("x", [None, 20]), gd.data("y", [None], "int64")
            logits = layers.fc(layer(layers.fc(x, 8)), 5)
            Adam().minimize(layers.mean(layers.softmax_with_cross_entropy(logits, y)))
        return program

    path = tmp_path / "run"
    for epochs in (1, 2):
        gd.fit(NODES, build(hidden[0]), DATA, epochs=epochs, checkpoint=path, resume=True)
    assert_refused(build(hidden[1]), path, "holds another model", resume=True)


def test_the_same_model_trained_otherwise_is_refused(path):
    faster, elsewhere, fork = model(rate=0.2), model(), gd.load(path)
    gd.fit(NODES, faster, DATA)
    assert_refused(faster, path, "differs in its learning rate")
    gd.fit(NODES, elsewhere, batch(24, seed=1))
    assert_refused(elsewhere, path, "another run")
    gd.fit(NODES, model(), DATA, epochs=2, checkpoint=path, resume=True)
    gd.fit(NODES, fork, batch(24, seed=1), epochs=3)
    assert_refused(fork, path, "another run")


def test_a_run_may_replace_its_own_checkpoint(path):
    repeated = model()
    gd.fit(NODES, repeated, DATA)
    gd.fit(NODES, repeated, DATA, epochs=2, checkpoint=path)
    program = gd.load(path)
    for epochs, target in [(3, None), (4, path), (5, path.with_name("other")), (6, path)]:
        gd.fit(NODES, program, DATA, epochs=epochs, checkpoint=target)
    assert_same_state(gd.load(path).state.snapshot(), program.state.snapshot())


@pytest.mark.parametrize("change", [{"metric": True}, {"rate": gd.schedules.Fixed(0.5)}], ids=str)
def test_a_run_resumes_with_another_rate_or_metric(path, change):
    program = model(**change)
    for epochs, resume in [(2, True), (3, False)]:
        history = gd.fit(NODES, program, DATA, epochs=epochs, checkpoint=path, resume=resume)
    assert history.epochs == [0, 1, 2]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_data_parallel_program_is_the_same_model(name, dtype):
    program, _ = built(name, dtype)
    assert fingerprints(split_batch(program)) == fingerprints(program)


def test_another_spelling_of_the_same_model_is_the_same_model():
    def spelt(positions, scaled):
        with gd.program_guard(gd.Program(seed=1)) as program:
            x = gd.data("x", [None], "float16")
            rows = layers.gather(gd.parameter("w", np.ones(9, "float16")), positions(x.shape))
            SGD(0.1).minimize(layers.mean(rows * scaled(x)))
        return fingerprints(program)

    rounded = spelt(
        lambda shape: gd.ops.cast(gd.ops.iota(shape=shape), dtype="int64"),
        lambda x: x * gd.constant(0.1, "float16"),
    )
    assert spelt(lambda shape: layers.arange(*shape), lambda x: 0.1 * x) == rounded
    assert spelt(lambda shape: layers.arange(*shape), lambda x: 0.2 * x) != rounded


def test_ctrl_c_loses_no_step_from_the_history(monkeypatch):
    expected = gd.fit(NODES, model(), DATA, epochs=2, batch_size=8)
    program, call = model(), gd.runtime.executor.CompiledProgram.__call__

    def interrupted(compiled, **feed):
        results = call(compiled, **feed)
        if program.state.iteration == 2:
            signal.raise_signal(signal.SIGINT)
        return results

    monkeypatch.setattr(gd.runtime.executor.CompiledProgram, "__call__", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gd.fit(NODES, program, DATA, epochs=2, batch_size=8)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert program.state.iteration == 2
    assert gd.fit(NODES, program, DATA, epochs=2, batch_size=8) == expected

import copy
import math
import pickle
import re
import warnings

import numpy as np
import pytest
from support import UPSCALE, assert_same_state, onnx_runner, op_types, run_example

import graphdrop as gd
from graphdrop import layers, passes
from graphdrop.devices.cpu import jit
from graphdrop.schedules import (
    Cosine,
    Curve,
    Cycle,
    Exponential,
    Fixed,
    Inverse,
    Linear,
    Map,
    Poly,
    Ramp,
    Sigmoid,
    Step,
)

# Each schedule, with its values at some iterations, worked out from the formulas.
VALUES = [
    (Fixed(0.3), {0: 0.3, 10**9: 0.3}),
    (Exponential("iteration", 0.8, 0.5), {0: 0.8, 3: 0.1, 10**9: 0}),
    (Inverse("iteration", 0.9, 0.5, 2), {0: 0.9, 4: 0.1}),
    (Map("iteration", {5: 0.1, 0: 0.5}), {0: 0.5, 4: 0.5, 5: 0.1, 99: 0.1}),
    (Poly("iteration", 0.9, 2, 10), {0: 0.9, 5: 0.4, 10: 0, 11: 0}),
    (Sigmoid("iteration", 0.8, math.log(3), 2000), {0: 0, 1999: 0.2, 2000: 0.4, 2001: 0.6}),
    (Sigmoid("iteration", 0.8, -1, 0), {0: 0.4, 10**6: 0}),
    (Step("iteration", 0.8, 0.5, 2.5), {2: 0.8, 3: 0.4, 5: 0.2}),
    (Ramp(Fixed(0.8), 4), {0: 0.2, 2: 0.6, 3: 0.8, 4: 0.8}),
    (
        Cycle("iteration", 0.2, 0.8, 8, 2, 0.5),
        dict(enumerate([0.2, 0.4, 0.6, 0.8, 0.6, 0.4, 0.2, 0.1, 0.2, 0.4])),
    ),
    (
        Cycle("iteration", 1, 10),  # DL4J jumps back to 1 at 8.
        dict(enumerate([0.1, 0.325, 0.55, 0.775, 1, 0.775, 0.55, 0.325, 0.1, 0.1])),
    ),
    (Linear("iteration", 0.1, 0.5, 4), {0: 0.1, 1: 0.2, 4: 0.5, 9: 0.5}),
    (Cosine("iteration", 0.5, 0.1, 3), {0: 0.5, 1: 0.4, 2: 0.2, 3: 0.1, 9: 0.1}),
]
each_schedule = pytest.mark.parametrize(("schedule", "values"), VALUES, ids=str)
ONES = {"x": np.ones((2, 20_000), "float32")}


def scheduled_net(schedule, **options):
    with gd.program_guard(gd.Program(seed=1)) as program:
        layers.dropout(gd.data("x", [None, None]), schedule, name="y", **options)
    return program


@each_schedule
def test_values(schedule, values):
    assert {i: schedule.value_at(i, 77) for i in values} == pytest.approx(values, abs=1e-15)


@each_schedule
def test_a_schedule_is_a_value_that_the_text_form_holds(schedule, values):
    parsed = gd.parse(str(scheduled_net(schedule))).ops[0].attrs["dropout_prob"]
    assert {parsed, copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))} == {schedule}
    assert [other for other, _ in VALUES if other == schedule] == [schedule]
    with pytest.raises(AttributeError):
        schedule.initial_value = 1


def test_the_first_argument_picks_the_counter():
    by_epoch = Exponential("EPOCH", 0.8, 0.5)
    assert by_epoch.value_at(100, 1) == by_epoch.value_at(epoch=1) == 0.4
    assert Ramp(by_epoch, 4).value_at(iteration=1, epoch=1) == 0.2
    with pytest.raises(ValueError, match="follows the epoch, so it needs epoch="):
        by_epoch.value_at(100)
    with pytest.raises(ValueError, match="epoch must be from 0"):
        by_epoch.value_at(0, -1)


def test_the_short_cycle_rounds_half_up():
    assert Cycle("epoch", 2.0, 25) == Cycle("epoch", 0.2, 2.0, 25, 3, 0.1)
    assert Cycle("epoch", max_learning_rate=2.0, cycle_length=25) == Cycle("epoch", 2.0, 25)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Exponential(0.5, 0.9, "epoch"), ValueError, "'iteration' or 'epoch', got 0.5"),
        (lambda: Exponential("epoch", "0.5", 0.9), TypeError, "initial_value must be a number"),
        (lambda: Exponential("epoch", 0.5, -1), ValueError, "gamma must be 0 or more"),
        (lambda: Fixed(math.nan), ValueError, "value must be finite"),
        (lambda: Map("epoch", {1: 0.5}), ValueError, "an entry for epoch 0"),
        (lambda: Map("epoch", {0: 0.5, 1.5: 0.1}), TypeError, "a key must be an integer"),
        (lambda: Map("epoch", 0.5), TypeError, "values must be a mapping"),
        (lambda: Step("epoch", 0.5, 0.5, 0), ValueError, "step must be positive"),
        (lambda: Linear("epoch", 0, 1, 0), ValueError, "length must be positive"),
        (lambda: Cycle("epoch", 0.1, 1, 5, 4, 0.1), ValueError, "at least annealing_length"),
        (lambda: Ramp(0.5, 10), TypeError, "base_schedule must be a schedule"),
    ],
)
def test_wrong_arguments_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_schedule_of_ones_own_is_saved_by_name(tmp_path):
    class Alternating(Curve):
        height: float

        def at(self, i):
            return self.height * (i % 2)

    gd.save(scheduled_net(Alternating("iteration", 1)), tmp_path / "model")
    loaded = gd.load(tmp_path / "model")
    assert [gd.Executor().run(loaded, ONES)[0].mean() for _ in range(3)] == [1, 0, 1]


def test_each_step_drops_as_a_typed_rate_would(exe):
    schedule = Map("iteration", {0: 0.0, 1: 0.2, 2: 0.7, 3: 1.0})
    program = scheduled_net(schedule, dropout_implementation=UPSCALE)
    for step in range(4):
        typed = scheduled_net(schedule.value_at(step), dropout_implementation=UPSCALE)
        typed.state.iteration = step
        np.testing.assert_array_equal(exe.run(program, ONES), exe.run(typed, ONES))


def test_a_changing_rate_compiles_nothing(monkeypatch, program):
    x, rate = gd.data("x", [None, None]), Linear("iteration", 0.1, 0.9, 4)
    layers.dropout(x, rate, dropout_implementation=UPSCALE)
    layers.dropout(x, gd.data("p", []), dropout_implementation=UPSCALE)
    gd.Executor().run(program, ONES | {"p": 0.1})
    monkeypatch.setattr(jit, "load", None)
    for p in (0.3, 0.5, 0.7):
        for y in gd.Executor().run(program, ONES | {"p": p}):
            assert (y == 0).mean() == pytest.approx(p, abs=0.015)


def test_a_value_out_of_range_fails_the_run_and_changes_nothing(exe, program):
    w = gd.parameter("w", [1.0, 2.0])
    y = layers.dropout(w, Exponential("iteration", 0.6, 2))
    gd.optimizer.SGD(0.1).minimize(layers.mean(y))
    exe.run(program)
    before = program.state.snapshot()
    message = r"from 0 to 1, got 1.2, from Exponential.* at iteration 1.*\n.*test_schedules.py:\d+"
    with pytest.raises(ValueError, match=message):
        exe.run(program)
    assert_same_state(program.state.snapshot(), before)


def test_a_schedule_is_a_learning_rate(exe, program):
    w = gd.parameter("w", [0.0])
    gd.optimizer.SGD(Exponential("iteration", 1, 0.5)).minimize(layers.mean(w))
    for _ in range(3):
        exe.run(program)
    assert program.state["w"] == -1.75


@pytest.mark.parametrize("counter", ["iteration", "epoch"])
def test_inference_scales_by_the_rate_of_the_last_completed_step(counter, tmp_path):
    program, exe = scheduled_net(Map(counter, {0: 0.1, 1: 0.3, 2: 0.8})), gd.Executor()
    test = program.clone(for_test=True)
    simplified = passes.simplify_dropout(test)
    np.testing.assert_allclose(exe.run(test, ONES), 0.9)
    for epoch in range(2):
        program.state.epoch = epoch
        exe.run(program, ONES)
    program.state.epoch = 2  # No step has run in it.
    snapshot, frozen = program.state.snapshot(), gd.optimize_for_inference(program)
    gd.save(program, tmp_path / "checkpoint")
    for model in (test, simplified, frozen, gd.load(tmp_path / "checkpoint").clone(for_test=True)):
        np.testing.assert_allclose(exe.run(model, ONES), 0.7)
    for model in (test, frozen):
        np.testing.assert_allclose(onnx_runner(model, tmp_path / "model.onnx")(ONES), 0.7)
    exe.run(program, ONES)
    for model, kept in ((test, 0.2), (simplified, 0.2), (frozen, 0.7)):
        np.testing.assert_allclose(exe.run(model, ONES), kept)
    program.state.restore(snapshot)
    np.testing.assert_allclose(exe.run(test, ONES), 0.7)


def test_a_frozen_schedule_folds_into_the_weights(program):
    y = layers.fc(layers.dropout(gd.data("x", [None, 4]), Linear("iteration", 0, 0.5, 10)), 3)
    program.state.iteration = 7
    model, feed = gd.optimize_for_inference(program, [y]), {"x": np.eye(4)}
    assert op_types(model) == ["fc"]
    expected = 0.7 * program.state["fc_0.w"]
    np.testing.assert_allclose(gd.Executor().run(model, feed)[0], expected, rtol=1e-6)
    assert str(passes.freeze_schedules(program)) == str(program)


def test_a_fed_rate_stays_an_input_of_the_export(program, tmp_path):
    layers.dropout(gd.data("x", [None, None]), gd.data("p", []))
    run = onnx_runner(gd.optimize_for_inference(program), tmp_path / "model.onnx")
    np.testing.assert_allclose(run(ONES | {"p": np.array(0.3, "float32")}), 0.7)


def test_a_loop_that_never_sets_the_epoch_is_told_once(exe):
    program = scheduled_net(Ramp(Step("epoch", 0.5, 0.5, 1), 3))
    program.state.restore(program.state.snapshot())
    with pytest.warns(UserWarning, match="state.epoch was never set") as caught:
        exe.run(program, ONES), exe.run(program, ONES)
    assert [warning.filename for warning in caught] == [__file__]


def test_nobody_else_is_told_of_the_epoch(exe, tmp_path):
    by_epoch, by_step = (scheduled_net(Step(kind, 0.5, 0.5, 1)) for kind in ("epoch", "iteration"))
    with warnings.catch_warnings(action="error"):
        exe.run(by_step, ONES)
        exe.run(by_epoch.clone(for_test=True), ONES)
        by_epoch.state.epoch = 0
        gd.save(by_epoch, tmp_path / "checkpoint")
        exe.run(by_epoch, ONES)
        exe.run(gd.load(tmp_path / "checkpoint"), ONES)


def test_the_example_drops_at_its_scheduled_rates(tmp_path):
    output = run_example("rate_schedule.py", "--epochs=2", folder=tmp_path)
    rates = np.array([line.split()[1:3] for line in output.splitlines()[1:3]], float)
    np.testing.assert_allclose(rates, [[0.1, 0.1], [0.6, 0.6]], atol=0.015)
    assert re.findall(r"= (\w+)\(", output) == ["fc", "relu", "fc"]
    assert float(re.search(r"test error ([\d.]+)%", output)[1]) < 15

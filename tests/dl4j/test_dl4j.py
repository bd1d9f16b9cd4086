import copy
import json
import pickle

import numpy as np
import pytest
from support import UPSCALE
from test_schedules import VALUES

import graphdrop as gd
from graphdrop.devices.cpu import jit
from graphdrop.dl4j import (
    AlphaDropout,
    Dropout,
    GaussianDropout,
    GaussianNoise,
    IDropout,
    NoMaskError,
    SpatialDropout,
    eager,
)
from graphdrop.schedules import Cycle, Exponential, Fixed, Map, Ramp

MASKED = [Dropout, SpatialDropout, AlphaDropout, GaussianDropout]
each_masked = pytest.mark.parametrize("kind", MASKED)
each_class = pytest.mark.parametrize("kind", [*MASKED, GaussianNoise])
DROPOUT, SCHEDULE = "org.deeplearning4j.nn.conf.dropout.", "org.nd4j.linalg.schedule."
HALF_THEN_TENTH = Map("iteration", {0: 0.5, 5: 0.1})


def activations(dtype="float32"):
    x = np.random.default_rng(0).standard_normal((6, 7, 2, 3)).astype(dtype)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("kind", "shape"), [(Dropout, (10, 10)), (SpatialDropout, (10, 10, 3, 3))], ids=str
)
def test_dl4js_cases_on_ones(kind, shape):
    ones = np.ones(shape, "float32")
    for dropout in (kind(0.5, seed=1), kind(HALF_THEN_TENTH, seed=1)):
        for iteration in range(10):
            units = dropout.apply_dropout(ones, None, iteration, 0).reshape(100, -1)
            assert (units == units[:, :1]).all()
            zeros = (units[:, 0] == 0).sum()
            if iteration >= 5 and dropout.retain_probability != 0.5:
                assert set(units.flat) == {0, 10}
                assert zeros >= 80
            else:
                assert set(units.flat) == {0, 2}
                assert 25 <= zeros <= 75
    assert (ones == 1).all()


@pytest.mark.parametrize(
    ("kind", "std", "slack"), [(GaussianDropout, 0.333, 0.02), (GaussianNoise, 0.1, 0.01)]
)
def test_dl4js_gaussian_cases(kind, std, slack):
    y = kind(0.1, seed=1).apply_dropout(np.ones((50, 50)))
    assert (y.mean(), y.std()) == (pytest.approx(1, abs=0.05), pytest.approx(std, abs=slack))


@pytest.mark.parametrize("constants", [{}, {"alpha": 1.5, "lambda_": 2.0}])
def test_dl4js_alpha_case(constants):
    q, floor = 0.4, -3.0 if constants else -1.6732632423543772 * 1.0507009873554804
    a = (q + floor**2 * q * (1 - q)) ** -0.5
    b = -a * (1 - q) * floor
    dropout = AlphaDropout(q, seed=1, **constants)
    y = dropout.apply_dropout(np.ones(10_000))
    np.testing.assert_allclose(np.unique(y), [a * floor + b, a + b], rtol=1e-12)
    assert (y == y.max()).mean() == pytest.approx(q, abs=0.025)
    np.testing.assert_allclose(dropout.backprop(np.ones(10_000)), a * (y == y.max()), rtol=1e-12)


def test_a_schedule_sees_each_steps_iteration_and_epoch(program):
    seen = []

    class Recording(gd.schedules.Schedule):
        def value_at(self, iteration=None, epoch=None):
            seen.append((iteration, epoch))
            return 0.5

    h = gd.layers.fc(Dropout(Recording())(gd.data("x", [None, 3])), 1)
    gd.optimizer.SGD(0.1).minimize(gd.layers.mean(h))
    for epoch in range(2):
        program.state.epoch = epoch
        for _ in range(3):
            gd.Executor().run(program, {"x": np.ones((2, 3))})
    assert seen == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]


@pytest.mark.parametrize("kind", [Dropout, SpatialDropout, AlphaDropout])
@pytest.mark.parametrize("q", [0.0, -0.1, 1.1])
def test_a_retain_probability_is_above_0_and_at_most_1(kind, q, program):
    x, message = activations(), f"above 0 and at most 1, got {q}"
    np.testing.assert_array_equal(kind(1.0).apply_dropout(x), x)
    for typed in (q, np.nan):
        with pytest.raises(ValueError, match="above 0 and at most 1"):
            kind(typed)
    with pytest.raises(ValueError, match=message):
        kind(Fixed(q)).apply_dropout(x)
    kind(Fixed(q))(gd.data("x", x.shape))
    with pytest.raises(ValueError, match=message):
        gd.Executor().run(program, {"x": x})


def test_on_a_variable_it_adds_an_ordinary_op(program, recwarn):
    y = Dropout(0.75, seed=3)(gd.data("x", [4]), name="y")
    with gd.program_guard(gd.Program(seed=1)) as plain:
        gd.layers.dropout(gd.data("x", [4]), 0.25, name="y", dropout_implementation=UPSCALE)
    assert (y.name, str(program)) == ("y", str(plain))


@each_class
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_arrays_get_what_a_saved_program_computes(kind, dtype, tmp_path):
    dropout, x = kind(Exponential("iteration", 0.7, 0.9), seed=5), activations(dtype)
    with gd.program_guard(gd.Program(seed=5)) as program:
        source = gd.data("x", x.shape, dtype)
        y = dropout(source)
        program.outputs = [y, *gd.gradients(y, source, source * 2)]
    gd.save(program, tmp_path / "model")
    loaded, tolerance = gd.load(tmp_path / "model"), 20 * np.finfo(dtype).eps
    for step in range(2):
        expected = gd.Executor(jit=False).run(loaded, {"x": x})
        actual = dropout(np.asfortranarray(x), iteration=step), dropout.backprop(x * 2)
        assert {result.dtype.name for result in actual} == {dtype}
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_backprop_uses_the_forward_calls_mask_and_rate():
    dropout, ones = Dropout(HALF_THEN_TENTH), np.ones(500)
    stale, y = (dropout.apply_dropout(ones, iteration=4) for _ in range(2))
    assert (stale != y).any()
    np.testing.assert_array_equal(dropout.backprop(ones, iteration=5), y)


@each_masked
def test_backprop_without_a_mask_is_an_error(kind):
    dropout, x = kind(0.5), activations()
    for spend in (lambda: dropout.backprop(x), dropout.clear):
        with pytest.raises(NoMaskError, match="needs an apply_dropout before it"):
            dropout.backprop(x)
        dropout.apply_dropout(x)
        with pytest.raises(NoMaskError):
            dropout.clone().backprop(x)
        spend()
    with pytest.raises(NoMaskError):
        dropout.backprop(x)


def test_a_gradient_may_have_another_dtype():
    dropout = Dropout(0.5)
    y = dropout.apply_dropout(np.ones(99, "float16"))
    np.testing.assert_array_equal(dropout.backprop(np.ones(99)), y.astype("float64"), strict=True)


@each_class
def test_cupy_arrays_get_what_numpys_do(kind, cupy):
    eager._plan.cache_clear()  # "gpu:0" may have been the emulator's.
    x, on_host, on_gpu = activations(), kind(0.6, seed=2), kind(0.6, seed=2)
    for method in ("apply_dropout", "backprop"):
        buffer = cupy.asarray(x)
        assert getattr(on_gpu, method)(buffer, buffer) is buffer
        np.testing.assert_allclose(buffer.get(), getattr(on_host, method)(x), atol=1e-5)


@pytest.mark.parametrize("kind", [Dropout, GaussianNoise])
def test_an_array_on_another_gpu_than_the_current_stays_there(kind, emulated):
    eager._plan.cache_clear()
    with emulated.cuda.Device(1):
        x, output = emulated.asarray(activations()), emulated.asarray(activations())
    layer = kind(0.6)
    for given in (None, output):
        results = layer.apply_dropout(x, given), layer.backprop(x, given)
        assert [result.device.id for result in results] == [1, 1]
    with pytest.raises(TypeError, match="output is on gpu:0, but x is on gpu:1"):
        layer.apply_dropout(x, emulated.asarray(activations()))


def test_a_mask_stays_on_its_device(cupy):
    dropout = Dropout(0.5)
    dropout.apply_dropout(activations())
    with pytest.raises(TypeError, match="grad is on gpu:0, but the mask is on cpu"):
        dropout.backprop(cupy.asarray(activations()))


def test_noise_passes_any_gradient_on():
    x = activations()
    passed = GaussianNoise(0.5).backprop(x)
    np.testing.assert_array_equal(passed, x)
    assert not np.shares_memory(passed, x)


@each_class
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, ::2]], ids=["whole", "strided"])
def test_output_is_returned_and_may_be_the_input(kind, view):
    x, reference, dropout = activations()[view], kind(0.6, seed=2), kind(0.6, seed=2)
    for method in ("apply_dropout", "backprop"):
        expected, buffer = getattr(reference, method)(x), activations().copy()[view]
        assert getattr(dropout, method)(buffer, buffer) is buffer
        np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_arrays(shape):
    assert Dropout(0.5).apply_dropout(np.ones(shape)).shape == shape


def test_a_refused_call_changes_nothing():
    dropout, x = SpatialDropout(Ramp(Map("epoch", {0: 0.5}), 1)), activations()
    y = dropout.apply_dropout(np.ones_like(x), iteration=0, epoch=0)
    for call, message in [
        (lambda: dropout.apply_dropout(x, epoch=0), "needs iteration="),
        (lambda: dropout.apply_dropout(x, iteration=0), "needs epoch="),
        (lambda: dropout.apply_dropout(x[0, 0], None, 0, 0), "1 to 3 spatial axes"),
        (lambda: dropout.apply_dropout(x.astype(int), None, 0, 0), "x must hold floats"),
        (lambda: dropout.apply_dropout(x, x, 0, 0), "read-only"),
        (lambda: dropout.backprop(x[1:]), r"the mask is for \[6, 7, 2, 3\]"),
        (lambda: dropout.backprop(x, np.empty(3)), r"output is f64\[3\]"),
        (lambda: dropout.backprop(x, np.empty(x.shape, int)), "output is i64"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    np.testing.assert_array_equal(dropout.backprop(np.ones_like(x)), y)


def test_new_objects_rates_and_shapes_compile_nothing(monkeypatch):
    Dropout(0.5).apply_dropout(activations())
    monkeypatch.setattr(jit, "load", None)
    assert set(Dropout(0.25).apply_dropout(np.ones((6, 42), "float32")).flat) == {0, 4}


def test_clones_are_independent_and_a_seed_fixes_them_too():
    def masks(seed):
        original = Dropout(0.5, seed=seed)
        family = [original, original.clone(), original.clone(), original.clone().clone()]
        return np.array([dropout.apply_dropout(np.ones(10_000)) for dropout in family])

    np.testing.assert_array_equal(masks(0), masks(0))
    correlations = np.corrcoef(np.concatenate([masks(0), masks(1)]))
    assert np.abs(correlations - np.eye(8)).max() < 0.05
    assert (masks(None) != masks(None)).any(axis=1).all()


def test_equality_goes_by_class_and_settings():
    different = [kind(s) for kind in [*MASKED, GaussianNoise] for s in (0.5, 0.6, Fixed(0.5))]
    different.append(AlphaDropout(0.5, alpha=2))
    for dropout in different:
        twin = dropout.clone()
        twin.apply_dropout(activations())
        assert [other for other in different if other == twin] == [dropout]
        assert hash(twin) == hash(dropout)
        assert IDropout.from_json(dropout.to_json()) == dropout


@each_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_a_copy_carries_on_as_the_original_does(kind, duplicate):
    dropout, x = kind(HALF_THEN_TENTH), activations()
    dropout.apply_dropout(x, iteration=0)
    twin = duplicate(dropout)
    assert twin == dropout
    np.testing.assert_array_equal(twin.backprop(x), dropout.backprop(x))
    np.testing.assert_array_equal(twin(x, iteration=7), dropout(x, iteration=7))


MAP_JSON = {
    "@class": SCHEDULE + "MapSchedule",
    "scheduleType": "ITERATION",
    "values": {"0": 0.5, "5": 0.1},
}


@pytest.mark.parametrize(
    ("dropout", "fields"),
    [
        (Dropout(0.5), {"p": 0.5, "pschedule": None}),
        (SpatialDropout(HALF_THEN_TENTH), {"p": "NaN", "pschedule": MAP_JSON}),
        (
            AlphaDropout(0.5),
            {
                "p": 0.5,
                "pschedule": None,
                "alpha": 1.6732632423543772,
                "lambda": 1.0507009873554805,
            },
        ),
        (GaussianDropout(0.1), {"rate": 0.1, "rateSchedule": None}),
        (GaussianNoise(HALF_THEN_TENTH), {"stddev": "NaN", "stddevSchedule": MAP_JSON}),
    ],
    ids=str,
)
def test_json_has_dl4js_layout(dropout, fields):
    expected = {"@class": DROPOUT + type(dropout).__name__, **fields}
    assert json.loads(dropout.to_json()) == expected
    assert type(dropout).from_json(json.dumps(expected)) == dropout


@pytest.mark.parametrize("schedule", [schedule for schedule, _ in VALUES], ids=str)
def test_every_schedule_survives_json(schedule):
    assert Dropout.from_json(Dropout(schedule).to_json()).retain_probability == schedule


def test_json_as_dl4j_and_editors_write_it():
    text = f"""\ufeff{{"@class": "{DROPOUT}Dropout", "p": NaN, "pschedule": null,\r
        "helperAllowFallback": true, "initializedHelper": false,
        "pSchedule": {{"@class": "{SCHEDULE}CycleSchedule", "scheduleType": "EPOCH",
            "initialLearningRate": 0.1, "maxLearningRate": 1, "cycleLength": 10,
            "annealingLength": 1, "stepSize": 4, "increment": 0.225, "annealingDecay": 0.1}}}}"""
    for form in (text, text.encode(), json.loads(text[1:])):
        assert IDropout.from_json(form) == Dropout(Cycle("epoch", 1, 10))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Expecting property name"),
        ("[1]", "expected an object"),
        ('{"p": 0.5}', "'@class' is missing"),
        ('{"@class": "os.system"}', "no dropout class named 'os.system'"),
        (GaussianNoise(0.5).to_json(), "it holds a GaussianNoise"),
        (Dropout(0.5).to_json().replace("0.5", "0"), "no dropout is 1.0"),
        (Dropout(Fixed(0.5)).to_json().replace("Fixed", "Odd"), "no schedule class named"),
    ],
)
def test_wrong_json_names_the_cause(text, message):
    with pytest.raises(gd.FormatError, match=message):
        Dropout.from_json(text)

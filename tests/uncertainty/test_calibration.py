import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from support import batch, classifier

import graphdrop as gd
from graphdrop import layers
from graphdrop.uncertainty import (
    Classification,
    Prediction,
    Regression,
    calibration_error,
    entropy,
    mutual_information,
)

NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "heavy-tailed": lambda rng, size: rng.standard_cauchy(size),
}


def spread_out(mean, std):
    return Prediction(np.stack([mean - std, mean + std]))


def regression_rows(rng, size, noise="normal"):
    """The targets' variance is 9 times the samples', and 1 more."""
    mean, std = rng.normal(size=size), rng.uniform(0.1, 1.5, size)
    return spread_out(mean, std), mean + np.hypot(3 * std, 1) * NOISES[noise](rng, size)


def covered(calibration, prediction, targets, *coverage, **noise):
    low, high = calibration.interval(prediction, *coverage, **noise)
    return (low <= targets) & (targets <= high)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    ("rows", "coverage", "exact"),
    [
        (9, 0.9, 0.9),
        (25, 0.8, 21 / 26),
        (52, 0.9, 36 / 40),
        (99, 0.99, 0.99),
        (105, 0.99, 105 / 106),
    ],
)
def test_coverage_is_exactly_the_conformal_ranks(noise, rows, coverage, exact):
    """Each of 3,000 outputs is calibrated by itself, and so is a trial of its own."""
    rng = np.random.default_rng(0)
    calibration = Regression(*regression_rows(rng, (rows, 3000), noise))
    trials = covered(calibration, *regression_rows(rng, (40, 3000), noise), coverage).mean(axis=0)
    assert abs(trials.mean() - exact) < 4 * stats.sem(trials)


def test_the_std_has_the_noise_and_intervals_follow_the_row():
    rng = np.random.default_rng(0)
    prediction, targets = regression_rows(rng, 8000)
    order = np.argsort(targets)  # As a file may be.
    calibration = Regression(Prediction(prediction.samples[:, order]), targets[order, None])
    prediction, targets = regression_rows(rng, 20_000)
    np.testing.assert_allclose(calibration.std(prediction), np.hypot(3 * prediction.std, 1), 0.06)
    inside = covered(calibration, prediction, targets)
    for rows in (prediction.std < 0.4, prediction.std > 1.2):
        assert inside[rows].mean() == pytest.approx(0.9, abs=0.025)


def test_a_learned_noise_counts_and_outputs_keep_their_units():
    rng, units = np.random.default_rng(0), np.array([1e-12, 1e12])
    std = rng.lognormal(size=(6000, 2)) * units
    prediction, noise = spread_out(0 * std, 0.01 * units), (std / 2) ** 2
    calibration = Regression(prediction, rng.normal(0, std), noise=noise)
    found = calibration.std(prediction, noise=Prediction(noise[None]))
    np.testing.assert_allclose(np.median(found / std, axis=0), 1, atol=0.05)
    inside = covered(calibration, prediction, rng.normal(0, std), noise=noise)
    np.testing.assert_allclose(inside.mean(axis=0), 0.9, atol=0.025)


@pytest.mark.parametrize("rows", [10, 100])
def test_no_spread_or_no_error_gives_finite_intervals(rows):
    still, targets = Prediction(np.zeros((3, rows))), np.linspace(-1, 1, rows)
    low, high = Regression(still, targets).interval(still)
    assert (low == -high).all()
    assert 0.8 < high.min() == high.max() < 1.001
    np.testing.assert_array_equal(Regression(still, 0 * targets).interval(still), 0)


def classification_rows(rng, rows, classes=4):
    """Logits that are three times too large."""
    logits = rng.normal(0, 1.5, (rows, classes))
    return Prediction(3 * logits[None]), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_the_temperature_is_the_likeliest():
    rng = np.random.default_rng(0)
    prediction, labels = classification_rows(rng, 3000)
    assert Classification(prediction, labels).temperature == pytest.approx(3, rel=0.06)
    samples = prediction.samples + rng.normal(0, 2, (5, 3000, 4))

    def chances(temperature):
        return special.softmax(samples / temperature, axis=2).mean(axis=0)

    def cost(temperature):
        return -np.log(chances(temperature)[np.arange(3000), labels]).sum()

    calibration = Classification(Prediction(samples), labels)
    best = optimize.minimize_scalar(cost, bounds=(0.1, 10)).x
    assert calibration.temperature == pytest.approx(best, rel=0.002)
    np.testing.assert_allclose(
        calibration.probabilities(Prediction(samples)), chances(calibration.temperature)
    )


def test_a_few_rows_that_are_all_right_do_not_make_it_certain():
    prediction = Prediction(np.tile([2.0, 0.0], (1, 20, 1)))
    assert 0.95 < Classification(prediction, [0] * 20).probabilities(prediction)[0, 0] < 0.999


def test_sets_have_their_coverage_and_are_never_empty():
    rng, trials = np.random.default_rng(0), []
    for _ in range(200):
        prediction, labels = classification_rows(rng, 100, classes=10)
        sets = Classification(*classification_rows(rng, 19, classes=10)).sets(prediction)
        trials.append(sets[np.arange(100), labels].mean())
        assert sets.any(axis=1).all()
    assert abs(np.mean(trials) - 0.9) < 4 * stats.sem(trials)


def test_entropy_and_mutual_information():
    samples = (
        np.random.default_rng(0).normal(0, 300, (7, 5, 3)) * np.geomspace(0.001, 9, 5)[:, None]
    )
    samples[:, 0, 0] = -np.inf
    chances = special.softmax(samples, axis=2)
    whole = stats.entropy(chances.mean(axis=0), axis=1)
    np.testing.assert_allclose(entropy(Prediction(samples)), whole, atol=1e-12)
    doubt = whole - stats.entropy(chances, axis=2).mean(axis=0)
    np.testing.assert_allclose(mutual_information(Prediction(samples)), doubt, atol=1e-12)
    one_logit = Prediction(np.array([[[2.0]]]))
    assert entropy(one_logit) == pytest.approx(stats.bernoulli(special.expit(2)).entropy())


def test_the_calibration_error_weighs_each_bin_by_its_rows():
    chances, labels = np.array([1, 1, 1, 0.3, 0.7]), [1, 1, 0, 0, 1]
    for given in (chances, np.stack([1 - chances, chances], axis=1)):
        assert calibration_error(given, labels) == pytest.approx(3 / 5 * 1 / 3 + 2 / 5 * 0.3)
    assert calibration_error(chances, labels, bins=1) == pytest.approx(0.88 - 0.8)


def test_an_overconfident_network_is_calibrated_on_the_digits(program):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    training, held_out, new = np.split(order, [150, 800])
    h = layers.dropout(layers.fc(gd.data("x", [None, 64]) / 16, 128, act="relu"), 0.05)
    logits = layers.fc(h, 10)
    losses = layers.softmax_with_cross_entropy(logits, gd.data("y", [None], "int64"))
    gd.optimizer.Adam(0.05).minimize(layers.mean(losses))
    exe = gd.Executor()
    gd.fit(exe, program, (images[training], labels[training]), epochs=60)
    seen, unseen = (
        gd.mc_predict(exe, program, {"x": images[i]}, logits, 10) for i in (held_out, new)
    )
    calibration = Classification(seen, labels[held_out])
    before = calibration_error(special.softmax(unseen.samples, axis=2).mean(axis=0), labels[new])
    assert calibration_error(calibration.probabilities(unseen), labels[new]) < min(before / 2, 0.03)
    sets = calibration.sets(unseen, coverage=0.97)
    assert sets[np.arange(len(new)), labels[new]].mean() == pytest.approx(0.97, abs=0.02)
    assert sets.sum(axis=1).mean() < 2


def test_a_calibration_goes_with_its_model_until_that_changes(tmp_path):
    program, exe, data = classifier(gd.optimizer.SGD(0.1)), gd.Executor(jit=False), batch(60)
    exe.run(program, data)
    prediction = gd.mc_predict(exe, program, data, "logits", 5)
    for calibration, use in [
        (Regression(prediction, data["x"][:, :5]), Regression.interval),
        (Classification(prediction, data["y"]), Classification.sets),
    ]:
        calibration.attach(program)
        gd.save(program, tmp_path / "model")
        gd.onnx.save(gd.optimize_for_inference(program, "logits", True), tmp_path / "model.onnx")
        models = gd.load(tmp_path / "model"), gd.onnx.load(tmp_path / "model.onnx")
        for found in (*map(calibration.of, models), pickle.loads(pickle.dumps(calibration))):
            np.testing.assert_array_equal(use(found, prediction), use(calibration, prediction))
    with pytest.raises(ValueError, match="is a Classification, not a Regression"):
        Regression.of(program)
    with pytest.raises(ValueError, match="has no calibration"):
        Classification.of(gd.passes.set_dropout_rate(program, 0.5))
    exe.run(program, data)
    with pytest.raises(ValueError, match="has trained for 1 steps since"):
        Classification.of(program)
    program.metadata = {key: text[:50] for key, text in program.metadata.items()}
    with pytest.raises(gd.FormatError, match="damaged"):
        Classification.of(program)


def test_a_calibration_is_known_to_be_stale_across_onnx_and_snapshots(tmp_path):
    program, exe, data = classifier(gd.optimizer.SGD(0.1)), gd.Executor(jit=False), batch(60)
    untrained = program.state.snapshot()
    exe.run(program, data)
    Classification(gd.mc_predict(exe, program, data, "logits", 5), data["y"]).attach(program)

    def through_onnx():
        gd.onnx.save(gd.optimize_for_inference(program, "logits", True), tmp_path / "model.onnx")
        return gd.onnx.load(tmp_path / "model.onnx")

    with gd.program_guard(tuned := through_onnx()):
        gd.optimizer.SGD(0.1).minimize(layers.mean(tuned.var("logits")))
    exe.run(tuned, {"x": data["x"]})
    exe.run(program, data)
    for stale in (tuned, through_onnx()):
        with pytest.raises(ValueError, match="has trained for 1 steps since"):
            Classification.of(stale)
    program.state.restore(untrained)
    with pytest.raises(ValueError, match="1 steps older"):
        Classification.of(program)


def test_whole_numbers_that_tie_with_a_bound_are_covered():
    rng = np.random.default_rng(0)
    for mean in rng.uniform(-1, 1, 40):
        prediction, targets = Prediction(np.full((4, 60), mean)), rng.integers(0, 3, 60)
        low, high = Regression(prediction, targets).interval(prediction)
        assert ((low <= targets) & (targets <= high)).all()


def test_few_rows_of_which_some_have_no_spread_give_plain_residuals():
    errors, new = np.arange(1.0, 20), spread_out(np.zeros(2), np.array([0, 0.5]))
    _, high = Regression(spread_out(np.zeros(19), errors % 2), errors).interval(new)
    np.testing.assert_allclose(high, [18, 18])
    _, high = Regression(spread_out(np.zeros(19), np.ones(19)), errors).interval(new)
    np.testing.assert_allclose(high, [18, 9])


def test_the_plot_shows_the_gap_that_was_closed(tmp_path):
    rng = np.random.default_rng(0)
    for calibration in (
        Regression(*regression_rows(rng, 4000)),
        Classification(*classification_rows(rng, 4000)),
    ):
        (axes,) = calibration.plot(tmp_path / "plot.svg").axes
        _, before, after = (abs(np.subtract(*line.get_data())).mean() for line in axes.lines)
        assert after < 0.04 < 0.15 < before
    assert "Reliability" in (tmp_path / "plot.svg").read_text()


def test_wrong_arguments_name_the_cause():
    rng = np.random.default_rng(0)
    (numbers, targets), (logits, labels) = regression_rows(rng, 8), classification_rows(rng, 8)
    regression, classification = Regression(numbers, targets), Classification(logits, labels)
    holed = np.where(np.arange(8) == 5, np.nan, targets)
    for call, message in [
        (lambda: regression.interval(numbers), "0.9 needs at least 9 held-out rows, .* has 8"),
        (lambda: classification.sets(logits, 0.95), "at least 19"),
        (lambda: regression.interval(numbers, 90), "above 0 and below 1"),
        (lambda: regression.std(numbers.mean), "what mc_predict returns"),
        (lambda: regression.std(logits), r"rows of the shape \(\), got \(4,\)"),
        (lambda: regression.std(numbers, noise=targets**2), "in neither place"),
        (lambda: Regression(numbers, targets, noise=targets), "not its logarithm"),
        (lambda: Regression(numbers, targets[:7]), r"targets of the shape \(8,\)"),
        (lambda: Regression(numbers, holed), "row 5 of the targets holds nan"),
        (lambda: Regression(Prediction(holed[None]), targets), "row 5 of the prediction"),
        (lambda: Classification(logits, labels + 4), "from 0 to 3"),
        (lambda: Classification(logits, labels.astype(str)), "must be numbers"),
        (
            lambda: classification.probabilities(Prediction(logits.samples[..., :3])),
            "for 4 classes",
        ),
        (lambda: entropy(numbers), "last axis of size 1"),
        (lambda: entropy(Prediction(special.softmax(logits.samples, axis=2))), "got probabilities"),
        (lambda: calibration_error(logits.mean, labels), "expected probabilities"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()

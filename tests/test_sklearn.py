import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from support import ROOT, onnx_runner, run_python

import graphdrop as gd
from graphdrop.sklearn import DropoutClassifier, DropoutRegressor
from graphdrop.uncertainty import calibration_error

SMALL = {"hidden_layer_sizes": (16,), "steps": 200, "random_state": 0}
COLUMNS = ["time", "dose", "same"]


def table(rows, seed=0):
    """Columns on awkward scales, and two targets: one with skewed noise that grows, one exact."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-1, 1, (2, rows))
    x = pd.DataFrame(
        np.stack([2**20 + 1e4 * a, 1e-6 * b, np.full(rows, 0.1)], axis=1), columns=COLUMNS
    )
    noise = (rng.exponential(size=rows) - 1) * (1.1 + b)
    return x, np.stack([1e5 + 5 * np.sin(3 * a) + noise, 1e-4 * a * b], axis=1)


@pytest.fixture(scope="module")
def regressor():
    return DropoutRegressor((24, 24), steps=1000, random_state=0).fit(*table(1000))


@pytest.fixture(scope="module")
def classifier():
    x, y = table(300)
    return DropoutClassifier(**SMALL).fit(x, np.where(y[:, 0] > 1e5, "high", "low"))


def test_the_regressor_is_accurate_and_calibrated(regressor):
    x, y = table(4000, seed=1)
    (mean, std), (low, high) = regressor.predict(x, return_std=True), regressor.predict_interval(x)
    assert (np.std(y - mean, axis=0) < [1.35, 5e-6]).all()  # The noise alone is 1.24.
    np.testing.assert_allclose(np.std((y - mean) / std, axis=0), 1, atol=0.12)
    np.testing.assert_allclose(((low <= y) & (y <= high)).mean(axis=0), 0.9, atol=0.03)
    assert stats.spearmanr(std[:, 0], x["dose"]).statistic > 0.8
    with pytest.raises(ValueError, match="needs at least 9999 held-out rows"):
        regressor.predict_interval(x, 0.9999)


def test_a_row_does_not_depend_on_the_others_or_on_a_pickle(regressor, classifier):
    x, _ = table(40, seed=1)
    for model, method in (regressor, "predict_interval"), (classifier, "predict_proba"):
        together = np.array(getattr(model, method)(x))
        alone = getattr(pickle.loads(pickle.dumps(model)), method)(x[7:8])
        np.testing.assert_allclose(alone, together[..., 7:8, :], rtol=1e-12)


def test_the_program_exports_with_its_scaling(regressor, classifier, tmp_path):
    x = table(40, seed=1)[0].astype("float32")
    for model, expected in (
        (regressor, regressor.predict(x)),
        (classifier, classifier.predict_proba(x)),
    ):
        (found,) = onnx_runner(model.program_, tmp_path / "model.onnx")({"x": x.to_numpy()})
        assert (abs(found - expected) < 1e-4 * expected.std(axis=0) + 1e-7 * abs(expected)).all()
    assert set(classifier.predict(x)) == {"high", "low"}


def test_no_scale_of_a_column_is_lost_in_training_or_in_the_program(tmp_path):
    a, b, c, coin = np.random.default_rng(0).normal(size=(4, 200))
    x = np.stack([1.7e9 + 100 * a, 1e200 * b, 1e-200 * c, np.where(coin > 0, 0.3, 0.1 + 0.2)], 1)
    model = DropoutRegressor(**SMALL).fit(x, a + b + c)
    assert model.score(x, a + b + c) > 0.95
    (found,) = onnx_runner(model.program_, tmp_path / "model.onnx")({"x": x})
    x[:, 3] = 0.3001
    np.testing.assert_allclose(found, model.predict(x), atol=1e-4)
    x[5, 0] = 1e300
    with pytest.raises(ValueError, match="row 5 of X is so far outside"):
        model.predict(x)


def test_a_frames_columns_are_checked_and_named(regressor):
    x, y = table(20)
    with pytest.raises(ValueError, match="feature names should match"):
        regressor.predict(x[COLUMNS[::-1]])
    x.loc[4, "dose"] = np.nan
    with pytest.raises(ValueError, match="column 'dose' of X holds NaN, first in row 4"):
        regressor.predict(x)
    again = pickle.loads(pickle.dumps(regressor))
    with pytest.raises(ValueError, match="column 1 of X holds infinity"):
        again.fit(x.fillna(np.inf).to_numpy(), y)
    with pytest.raises(NotFittedError):
        again.predict(x)
    for wrong in ({"dropout_prob": 1}, {"steps": 0}, {"hidden_layer_sizes": [8, 0]}):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
            DropoutRegressor(**wrong).fit(*table(20))


def test_a_large_table_and_a_category_that_it_lacked():
    rng = np.random.default_rng(0)
    x = np.eye(3)[rng.integers(3, size=6000)]
    y = x @ [1, 2, 3] + 0.1 * rng.standard_t(3, 6000)
    model = DropoutRegressor(**SMALL).fit(x[:4000], y[:4000])
    low, high = model.predict_interval(x[4000:])
    assert ((low <= y[4000:]) & (y[4000:] <= high)).mean() == pytest.approx(0.9, abs=0.035)
    assert 0 < model.predict([[0, 0, 0]]).item() < 4


def test_copies_of_rows_do_not_narrow_the_intervals():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2150, 8))
    y = x[:, 0] + rng.normal(size=2150)
    copies = rng.permutation(np.repeat(np.arange(150), 4))
    model = DropoutRegressor(**SMALL).fit(x[copies], y[copies])
    low, high = model.predict_interval(x[150:])
    assert ((low <= y[150:]) & (y[150:] <= high)).mean() == pytest.approx(0.9, abs=0.05)


def test_rows_that_recur_in_a_table_are_learned_where_nothing_else_can_be():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 8)), rng.normal(size=100)
    rows = np.r_[:100, :30]
    model = DropoutRegressor(**SMALL).fit(x[rows], y[rows])
    assert model.score(x[:30], y[:30]) > 0.5


def test_rows_that_agree_by_chance_are_not_held_out_together():
    rng = np.random.default_rng(0)
    kinds, chances = rng.integers(3, size=900), np.array([0.1, 0.5, 0.9])
    model = DropoutClassifier(**SMALL).fit(np.eye(3)[kinds], rng.random(900) < chances[kinds])
    np.testing.assert_allclose(model.predict_proba(np.eye(3))[:, 1], chances, atol=0.06)


@pytest.mark.slow
def test_scikit_learn_is_loaded_on_first_use():
    code = "import sys, graphdrop as gd; print('sklearn' in sys.modules, gd.sklearn.__all__[0])"
    assert run_python(code).split() == ["False", "DropoutClassifier"]


def test_a_missing_scikit_learn_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "graphdrop.sklearn")
    monkeypatch.delattr(gd, "sklearn")
    with pytest.raises(ImportError, match=r"\[sklearn\]"):
        gd.sklearn.DropoutRegressor()


@pytest.mark.slow
@parametrize_with_checks([DropoutRegressor(**SMALL), DropoutClassifier(**SMALL)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DropoutRegressor, DropoutClassifier])
def test_scikit_learns_check_of_column_names(kind):
    check_dataframe_column_names_consistency(kind.__name__, kind(**SMALL))


@pytest.mark.slow
def test_a_parallel_search_over_a_pipeline():
    (x, y), pipeline = table(200), make_pipeline(SimpleImputer(), DropoutRegressor(**SMALL))
    grid = {"dropoutregressor__dropout_prob": [0.9, 0.05]}
    one, two = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(x, y[:, 0]) for n in (1, 2))
    assert (two.best_index_, two.best_score_) == (1, one.best_score_)


@pytest.mark.slow
def test_the_classifier_is_calibrated_on_the_digits():
    x, new, y, labels = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = DropoutClassifier(random_state=0).fit(x, y)
    assert model.score(new, labels) > 0.97
    assert calibration_error(model.predict_proba(new), labels) < 0.03
    assert model.predict_sets(new, 0.99)[np.arange(len(new)), labels].mean() > 0.98


@pytest.mark.slow
def test_the_benchmark_prints_a_row_for_each_model(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import uci

    x, y = table(100)
    np.savetxt(tmp_path / "made-up.txt", np.column_stack([x, y[:, 0]]))
    monkeypatch.setattr(sys, "argv", ["uci", str(tmp_path), "--splits=2"])
    uci.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == list(uci.MODELS)
    assert all(float(row[2].split()[0]) < y[:, 0].std() for row in rows)

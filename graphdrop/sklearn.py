"""scikit-learn estimators that scale a table, train on it and calibrate their uncertainty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from graphdrop import layers, ops
from graphdrop.base.errors import import_extra
from graphdrop.ir.types import FLOAT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import constant
from graphdrop.runtime.executor import Executor
from graphdrop.training import predict
from graphdrop.uncertainty import Classification, Prediction, Regression
from graphdrop.uncertainty.calibration import rows_needed
from graphdrop.uncertainty.ensemble import (
    MEMBERS,
    Ensemble,
    HeldOut,
    Settings,
    Task,
    original_rows,
    surplus_share,
)

import_extra("sklearn", extra="sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data

__all__ = ["DropoutClassifier", "DropoutRegressor"]

_LEAST_VARIANCE = 1e-6  # Of a target whose own is 1.
_TABLE = {"dtype": FLOAT64, "order": "C", "ensure_all_finite": False}


class _DropoutEstimator(BaseEstimator):
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (64, 64),
        *,
        dropout_prob: float | None = None,
        weight_decay: float | None = None,
        learning_rate: float = 0.01,
        steps: int | None = None,
        batch_size: int = 64,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.dropout_prob = dropout_prob
        self.weight_decay = weight_decay
        self.learning_rate = learning_rate
        self.steps = steps
        self.batch_size = batch_size
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "program_")

    def _training_set(self, X: Any, y: Any, **checks: Any) -> tuple[Array, Array]:
        # A fit that fails must not leave the last one's model under this one's column names.
        self.__dict__.pop("program_", None)
        X, y = validate_data(self, X, y, ensure_min_samples=2, **_TABLE, **checks)
        return self._finite(X), y

    def _train(self, X: Array, targets: Array, task: Task) -> tuple[Ensemble, HeldOut]:
        originals = original_rows(np.column_stack([X, targets]))
        given = {name: getattr(self, name) for name in Settings.__annotations__}
        settings = Settings.for_rows(len(np.unique(originals)), given)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        ensemble = Ensemble(X, task.width, settings, seed)
        held_out = ensemble.train(X, targets, originals, task)
        self._members = ensemble.program("float64", lambda outputs: None)
        return ensemble, held_out

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        table = self._finite(validate_data(self, X, reset=False, **_TABLE))
        (outputs,) = predict(Executor(), self._members, table)
        if not (is_finite := np.isfinite(outputs).all(axis=(0, 2))).all():
            raise ValueError(
                f"row {is_finite.argmin()} of X is so far outside the training table that the "
                "networks overflow"
            )
        return outputs.astype(FLOAT64)

    def _finite(self, X: Array) -> Array:
        """scikit-learn's own check does not say where."""
        if not (is_finite := np.isfinite(X)).all():
            column = int(is_finite.all(axis=0).argmin())
            row = int(is_finite[:, column].argmin())
            name = getattr(self, "feature_names_in_", range(X.shape[1]))[column]
            raise ValueError(
                f"column {name!r} of X holds {'NaN' if np.isnan(X[row, column]) else 'infinity'}, "
                f"first in row {row}; drop those rows, or fill them in, as SimpleImputer does"
            )
        return X


class DropoutRegressor(MultiOutputMixin, RegressorMixin, _DropoutEstimator):
    """Predicts one or several numbers, each with a calibrated standard deviation and interval.

    It is an ensemble of dropout networks that learn each row's noise. `dropout_prob`,
    `weight_decay` and `steps` follow the number of rows unless they are given. After `fit`,
    `program_` computes `predict` from the unscaled table.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._training_set(X, y, multi_output=True, y_numeric=True)
        y = check_array(y, ensure_2d=False, dtype=FLOAT64, input_name="y")
        width, self._centre, self._spread = y[0].size, y.mean(axis=0), y.std(axis=0)
        scaled = (y - self._centre) / np.where(self._spread > 0, self._spread, 1)
        task = Task(2 * width, _gaussian_loss, lambda outputs: outputs[:, :, :width])
        ensemble, (rows, outputs) = self._train(X, scaled.reshape(-1, width), task)

        prediction, noise = self._prediction(outputs)
        self._calibration = Regression(prediction, y[rows], noise=noise)
        self._shrinkage = _shrinkage(prediction, y[rows], noise)
        self._scores = abs(y[rows] - prediction.mean) / self._calibration.std(
            prediction, noise=noise
        )

        def finish(outputs: Variable) -> None:
            mean = layers.reduce_mean(task.estimate(outputs), dim=0).astype(FLOAT64)
            mean = mean * constant(self._spread, FLOAT64) + constant(self._centre, FLOAT64)
            ops.cast(mean if y.ndim > 1 else mean[:, 0], dtype="float32", name="prediction")

        self.program_ = ensemble.program(ensemble.dtype, finish)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The expected targets or, with `return_std`, those and their standard deviations."""
        prediction, noise = self._prediction(self._outputs(X))
        if return_std:
            return prediction.mean, self._calibration.std(prediction, noise=noise) * self._shrinkage
        return prediction.mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """`(low, high)`, which hold about the share `coverage` of new rows' targets."""
        mean, std = self.predict(X, return_std=True)
        rows_needed(coverage, len(self._scores))
        radius = std * np.quantile(self._scores, coverage, axis=0, method="median_unbiased")
        return mean - radius, mean + radius

    def _prediction(self, outputs: Array) -> tuple[Prediction, Array]:
        """The members as samples, and the variance of the noise, in the targets' units."""
        shape = (*outputs.shape[:2], *np.shape(self._centre))
        means, raw = (half.reshape(shape) for half in np.split(outputs, 2, axis=-1))
        noise = (np.logaddexp(raw, 0).mean(axis=0) + _LEAST_VARIANCE) * self._spread**2
        # Bessel's correction, since the calibration may have had fewer members to go by.
        mean = means.mean(axis=0)
        samples = mean + (means - mean) * (len(means) / (len(means) - 1)) ** 0.5
        return Prediction(samples * self._spread + self._centre), noise


class DropoutClassifier(ClassifierMixin, _DropoutEstimator):
    """Predicts classes, with calibrated probabilities and sets of likely classes.

    Its settings are the regressor's. After `fit`, `program_` computes `predict_proba` from the
    unscaled table.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._training_set(X, y)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}")
        task = Task(len(self.classes_), _cross_entropy, ops.softmax)
        ensemble, (rows, outputs) = self._train(X, labels[:, None] == np.arange(task.width), task)
        self._calibration = Classification(Prediction(outputs), labels[rows])

        def finish(logits: Variable) -> None:
            chances = ops.softmax(logits / self._calibration.temperature)
            layers.reduce_mean(chances, dim=0, name="probabilities")

        self.program_ = ensemble.program(ensemble.dtype, finish)
        return self

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> Array:
        """The chance of each of `classes_`."""
        prediction = Prediction(self._outputs(X))
        return self._calibration.probabilities(prediction)

    def predict_sets(self, X: Any, coverage: float = 0.9) -> Array:
        """Booleans by class, which include the true one for at least about `coverage` of rows."""
        prediction = Prediction(self._outputs(X))
        return self._calibration.sets(prediction, coverage)


def _shrinkage(prediction: Prediction, targets: Array, noise: Array) -> Array:
    """The errors of all members' mean, as a share of those of the few that held out each row."""
    # Weights that knew the members' spread would hide the rows where that is large.
    alone, members = Prediction(prediction.mean[None]), len(prediction.samples)
    weights = Regression(alone, targets, noise=noise).std(alone, noise=noise) ** -2
    surplus = (weights * prediction.std**2).sum(axis=0) * surplus_share(members)
    total = (weights * (targets - prediction.mean) ** 2).sum(axis=0)
    return np.maximum(1 - surplus / np.where(total > 0, total, 1), members / MEMBERS) ** 0.5


def _gaussian_loss(outputs: Variable, targets: Variable) -> Variable:
    mean, raw = layers.split(outputs, 2, dim=2)
    variance = layers.softplus(raw) + _LEAST_VARIANCE
    losses = layers.gaussian_nll_loss(mean, targets, variance, beta=0.5)
    return layers.mean(losses) / ops.stop_gradient(layers.mean(variance**0.5))


def _cross_entropy(logits: Variable, targets: Variable) -> Variable:
    return layers.mean(layers.softmax_with_cross_entropy(logits, targets, soft_label=True))

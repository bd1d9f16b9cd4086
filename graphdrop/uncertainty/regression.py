"""Standard deviations and split-conformal intervals for a Monte Carlo prediction of numbers.

A row's variance is a weighted sum of components: the samples' variance, the noise that the model
predicts if it does, and a constant. An interval is its root times a conformal quantile. The rows
that give that quantile take no part in fitting the weights, so the guarantee is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np

from graphdrop.base.errors import ShapeError
from graphdrop.ir.types import FLOAT64, Array
from graphdrop.uncertainty.calibration import (
    Calibration,
    conformal_quantile,
    finite,
    for_each,
    rows_needed,
    samples_of,
)
from graphdrop.uncertainty.monte_carlo import Prediction, moments

# A quarter of the rows, within these limits, fit the weights for an interval.
_FEWEST_TO_FIT, _MOST_TO_FIT = 10, 1000
_ITERATIONS = 60
_TINY = 1e-100  # The least variance. Its square is still a float64.


class Regression(Calibration):
    """Calibrated on `mc_predict`'s `prediction` for held-out rows, whose true values are `targets`.

    Each output is calibrated by itself. If the model predicts its own `noise`, as a variance, give
    that here and to every method: as an array, or as a prediction of it.

    >>> rng = np.random.default_rng(0)
    >>> prediction = Prediction(rng.normal(0, 0.1, (50, 4000)))
    >>> calibration = Regression(prediction, targets=rng.normal(0, 2, 4000))
    >>> low, high = calibration.interval(prediction, coverage=0.95)
    >>> f"{calibration.std(prediction).mean():.0f} {(high - low).mean():.0f}"
    '2 8'
    """

    def __init__(self, prediction: Prediction, targets: Any, *, noise: Any = None) -> None:
        mean, components = _summary(prediction, noise)
        if not len(mean):
            raise ValueError("there are no held-out rows to calibrate on")
        errors = for_each("targets", targets, mean.shape) - finite("prediction", mean)
        # Sorted data must not decide which rows fit the weights.
        order = np.random.default_rng(0).permutation(len(errors))
        self._arrays = {"squares": np.square(errors[order]), "components": components[:, order]}

    def std(self, prediction: Prediction, *, noise: Any = None) -> Array:
        """The standard deviation of each target about `prediction.mean`, with the data's noise."""
        _, components = self._checked(prediction, noise)
        return np.sqrt(_variance(self._weights(len(self._arrays["squares"])), components))

    def interval(
        self, prediction: Prediction, coverage: float = 0.9, *, noise: Any = None
    ) -> tuple[Array, Array]:
        """`(low, high)`, which hold a new row's target with a chance of at least `coverage`."""
        mean, components = self._checked(prediction, noise)
        squares, own = self._arrays["squares"], self._arrays["components"]
        rows = len(squares)
        count = min(rows // 4, _MOST_TO_FIT, rows - rows_needed(coverage, rows))
        count *= count >= _FEWEST_TO_FIT
        squares, weights = squares[count:], self._weights(count)
        known, new = _variance(weights, own[:, count:]), _variance(weights, components)
        square = conformal_quantile(squares / known, coverage) * new
        # Errors cannot be measured in a spread of 0. The rule treats a new row like the others.
        is_flat = (known <= _TINY).any(axis=0) | (new <= _TINY)
        radius = np.sqrt(np.where(is_flat, conformal_quantile(squares, coverage), square))
        # Whole-number targets tie with the bounds, and rounding must not leave them outside.
        radius += 4 * np.finfo(FLOAT64).eps * (abs(mean) + radius)
        return mean - radius, mean + radius

    def _checked(self, prediction: Prediction, noise: Any) -> tuple[Array, Array]:
        (mean, components), own = _summary(prediction, noise), self._arrays["components"]
        if len(components) != len(own):
            raise ValueError("give noise both when calibrating and here, or in neither place")
        if mean.shape[1:] != own.shape[2:]:
            raise ShapeError(
                f"the calibration is for rows of the shape {own.shape[2:]}, got {mean.shape[1:]}"
            )
        return mean, components

    @functools.cached_property
    def _fitted(self) -> dict[int, Array]:
        return {}

    def _weights(self, rows: int) -> Array:
        if rows not in self._fitted:
            squares, components = self._arrays["squares"], self._arrays["components"]
            self._fitted[rows] = _fit(squares[:rows], components[:, :rows])
        return self._fitted[rows]

    def _reliability(self) -> Mapping[str, tuple[Array, Array]]:
        squares, components = self._arrays["squares"], self._arrays["components"]
        variances = {
            "spread of the samples": components[0],
            "calibrated std": _variance(self._weights(len(squares)), components),
        }
        levels = np.linspace(0.05, 0.95, 19)
        widths = [NormalDist().inv_cdf((1 + level) / 2) for level in levels]
        return {
            label: (levels, np.array([np.mean(squares <= z * z * variance) for z in widths]))
            for label, variance in variances.items()
        }


def _summary(prediction: Prediction, noise: Any) -> tuple[Array, Array]:
    """The mean, and the components of the variance along a new first axis."""
    mean, spread = moments(samples_of(prediction))
    noises = []
    if noise is not None:
        values = moments(samples_of(noise))[0] if hasattr(noise, "samples") else noise
        noises = [for_each("noise", values, mean.shape)]
        if (noises[0] < 0).any():
            raise ValueError(
                f"noise must be a variance, and not its logarithm; got {noises[0].min()}"
            )
    return mean, np.stack([spread, *noises, np.ones_like(mean)], dtype=FLOAT64)


def _fit(squares: Array, components: Array) -> Array:
    """The weights under which normal errors are likeliest. With no rows, the constant has none.

    It is the minorize-maximize update for variance components. A prior that is worth one row pulls
    towards equal shares, so that no weight ends at 0, and the width always follows the row.
    """
    if not len(squares):
        weights = np.ones((len(components), 1, *squares.shape[1:]))
        weights[-1] = 0
        return weights
    sizes = np.maximum(components.mean(axis=1, keepdims=True), _TINY)
    components = components / sizes
    prior = np.maximum(squares.mean(axis=0), _TINY) / len(components)
    weights = np.ones_like(sizes) * prior
    for _ in range(_ITERATIONS):
        precision = 1 / _variance(weights, components)
        observed = (components * (squares * precision**2)).sum(axis=1, keepdims=True)
        expected = (components * precision).sum(axis=1, keepdims=True)
        weights *= np.sqrt((observed + prior / weights**2) / (expected + 1 / weights))
    return np.where(sizes > _TINY, weights / sizes, 1)


def _variance(weights: Array, components: Array) -> Array:
    return np.maximum((weights * components).sum(axis=0), _TINY)

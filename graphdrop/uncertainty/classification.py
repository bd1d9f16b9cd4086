"""Probabilities, conformal sets and measures of doubt for a Monte Carlo prediction of logits.

The classes lie along the last axis. If that has size 1, it holds the logit of class 1 against 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.types import FLOAT64, Array
from graphdrop.uncertainty.calibration import (
    Calibration,
    conformal_quantile,
    finite,
    for_each,
    numbers,
    samples_of,
)
from graphdrop.uncertainty.monte_carlo import Prediction

_BINS = 15
_LOG_TEMPERATURES, _SEARCH_STEPS = (-6.0, 6.0), 24


class Classification(Calibration):
    """Calibrated on `mc_predict`'s `prediction` of logits for held-out rows, and their `labels`.

    >>> prediction = Prediction(np.tile([9.0, 0.0, -9.0], (1, 1000, 1)))
    >>> calibration = Classification(prediction, labels=[0] * 700 + [1] * 230 + [2] * 70)
    >>> calibration.probabilities(prediction)[0].round(1), calibration.sets(prediction)[0]
    (array([0.7, 0.2, 0.1]), array([ True,  True, False]))
    """

    def __init__(self, prediction: Prediction, labels: Any) -> None:
        logits = _logits(prediction)
        raw = _log_probabilities(logits, 1)
        labels = _labels(labels, raw)
        scores = -finite("true labels' logits", _picked(raw, labels))

        def cost(log_temperature: float) -> float:
            """With a standard normal prior, or rows that are all right would take it to 0."""
            each = _log_softmaxes(logits, math.exp(log_temperature))
            found = functools.reduce(np.logaddexp, (_picked(sample, labels) for sample in each))
            return log_temperature**2 / 2 - float(found.sum())

        temperature = math.exp(_golden_section(cost, *_LOG_TEMPERATURES))
        both = np.exp([raw, _log_probabilities(logits, temperature)])
        self._arrays = {
            "temperature": np.array(temperature),
            "classes": np.array(raw.shape[-1]),
            # They are untempered, so no label has shaped another's score, as the guarantee needs.
            "scores": scores.ravel(),
            "bins": np.array([_bins(each, labels, _BINS) for each in both]),
        }

    @property
    def temperature(self) -> float:
        """What each sample's logits are divided by. It is above 1 for an overconfident model."""
        return float(self._arrays["temperature"])

    def probabilities(self, prediction: Prediction) -> Array:
        """The chance of each class: the mean over the samples of the tempered softmax."""
        chances = np.exp(_log_probabilities(_logits(prediction), self.temperature))
        if chances.shape[-1] != (classes := self._arrays["classes"]):
            raise ShapeError(f"the calibration is for {classes} classes, got {chances.shape[-1]}")
        return chances

    def sets(self, prediction: Prediction, coverage: float = 0.9) -> Array:
        """Booleans by class, which include a new row's label with a chance of at least `coverage`.

        The likeliest class is always among them.
        """
        limit = conformal_quantile(self._arrays["scores"], coverage)
        chances = self.probabilities(prediction)
        is_likeliest = chances == chances.max(axis=-1, keepdims=True)
        return is_likeliest | (-_log_probabilities(_logits(prediction), 1) <= limit)

    def _reliability(self) -> Mapping[str, tuple[Array, Array]]:
        pairs = zip(("uncalibrated", "calibrated"), self._arrays["bins"], strict=True)
        return {
            label: (claimed[rows > 0] / rows[rows > 0], right[rows > 0] / rows[rows > 0])
            for label, (rows, claimed, right) in pairs
        }


def entropy(prediction: Prediction) -> Array:
    """Each row's whole uncertainty, in nats: the entropy of its samples' mean softmax."""
    return _entropy(_log_probabilities(_logits(prediction), 1))


def mutual_information(prediction: Prediction) -> Array:
    """The part of `entropy` that comes of the samples' disagreement, and that more data removes."""
    logits = _logits(prediction)
    expected = sum(map(_entropy, _log_softmaxes(logits, 1))) / len(logits)
    return np.maximum(entropy(prediction) - expected, 0)


def calibration_error(probabilities: Any, labels: Any, bins: int = _BINS) -> float:
    """The mean gap between the likeliest class's chance and how often it is right.

    Rows are grouped by that chance, in `bins` of equal width. One number for each row is the
    chance of class 1.

    >>> round(calibration_error([[0.9, 0.1]] * 4, [0, 0, 0, 1]), 6)
    0.15
    """
    chances = finite("probabilities", np.atleast_1d(numbers("probabilities", probabilities)))
    if chances.ndim == 1 or chances.shape[1:] == (1,):
        chances = np.column_stack([1.0 - chances, chances])
    if not _are_probabilities(chances):
        raise ValueError("expected probabilities, from 0 to 1 and with a sum of 1 in each row")
    rows, claimed, right = _bins(chances, _labels(labels, chances), integer("bins", bins, least=1))
    return float(abs(claimed - right).sum() / rows.sum())


def _logits(prediction: Prediction) -> Array:
    samples = samples_of(prediction)
    if samples.ndim < 3 or not samples.shape[-1]:
        raise ShapeError(
            f"expected logits for samples, rows and classes, got the shape {samples.shape}; "
            "a yes-or-no logit needs a last axis of size 1"
        )
    # A few logits may have such values by chance.
    if samples[0].size > 16 and _are_probabilities(samples[0]) and _are_probabilities(samples[-1]):
        raise ValueError("expected logits, got probabilities; sample what the softmax reads")
    return samples


def _are_probabilities(values: Array) -> bool:
    return bool((values >= 0).all() and (abs(values.sum(axis=-1, dtype=FLOAT64) - 1) < 0.02).all())


def _labels(labels: Any, scores: Array) -> Array:
    classes, labels = scores.shape[-1], for_each("labels", labels, scores.shape[:-1])
    if not labels.size:
        raise ValueError("there are no labelled rows")
    if (wrong := labels[~np.isin(labels, np.arange(classes))]).size:
        raise ValueError(f"labels must be whole numbers from 0 to {classes - 1}, got {wrong[0]}")
    return labels.astype(np.int64)


def _log_softmaxes(logits: Array, temperature: float) -> Iterator[Array]:
    """One sample at a time, which bounds the memory."""
    for sample in logits:
        scaled = np.divide(sample, temperature, dtype=FLOAT64)
        if scaled.shape[-1] == 1:
            scaled = np.concatenate([np.zeros_like(scaled), scaled], axis=-1)
        scaled -= finite("prediction", scaled.max(axis=-1, keepdims=True))
        yield scaled - np.log(np.exp(scaled).sum(axis=-1, keepdims=True))


def _log_probabilities(logits: Array, temperature: float) -> Array:
    total = functools.reduce(np.logaddexp, _log_softmaxes(logits, temperature))
    return total - math.log(len(logits))


def _picked(values: Array, labels: Array) -> Array:
    return np.take_along_axis(values, labels[..., None], axis=-1)[..., 0]


def _entropy(log_probabilities: Array) -> Array:
    chances = np.exp(log_probabilities)
    return -(chances * np.where(chances > 0, log_probabilities, 0)).sum(axis=-1)


def _bins(probabilities: Array, labels: Array, count: int) -> Array:
    """For each bin: its rows, the sum of their greatest chances, and how many are right."""
    claimed, is_right = probabilities.max(axis=-1), probabilities.argmax(axis=-1) == labels
    places = np.clip(np.ceil(claimed.ravel() * count).astype(np.int64) - 1, 0, count - 1)
    return np.array(
        [np.bincount(places, w, count) for w in (None, claimed.ravel(), is_right.ravel())]
    )


def _golden_section(cost: Callable[[float], float], low: float, high: float) -> float:
    """Where `cost` is least. Each step keeps one of the two inner points, and so costs one call."""
    ratio = (math.sqrt(5) - 1) / 2
    best = low + ratio * (high - low)
    least = cost(best)
    for _ in range(_SEARCH_STEPS):
        other = low + high - best
        if (found := cost(other)) < least:
            best, other, least = other, best, found
        low, high = (low, other) if other > best else (other, high)
    return best

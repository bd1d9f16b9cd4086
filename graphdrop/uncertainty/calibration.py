"""What the two calibrations share: the conformal quantile, a place in a model's file, a plot."""

from __future__ import annotations

import base64
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Self

import numpy as np
import safetensors.numpy

from graphdrop.base.arguments import number
from graphdrop.base.errors import DTypeError, FormatError, ShapeError, import_extra
from graphdrop.base.files import PathLike
from graphdrop.base.memory import HOST
from graphdrop.ir.program import Program
from graphdrop.ir.types import Array
from graphdrop.passes.set_dropout_rate import CALIBRATED_AT, CALIBRATION
from graphdrop.uncertainty.monte_carlo import Prediction


class Calibration(ABC):
    """What held-out rows say about a model's errors. It is all in `_arrays`."""

    _arrays: dict[str, Array]

    def attach(self, program: Program) -> None:
        """Put this in `program.metadata`, which clones, passes and both kinds of file carry."""
        arrays = {name: np.array(array, order="C") for name, array in self._arrays.items()}
        encoded = base64.b64encode(safetensors.numpy.save(arrays)).decode()
        program.metadata[CALIBRATION] = json.dumps({"kind": type(self).__name__, "arrays": encoded})
        program.metadata[CALIBRATED_AT] = str(program.state.iteration)

    @classmethod
    def of(cls, program: Program) -> Self:
        """The calibration that was attached to `program`, unless that has trained since."""
        if CALIBRATION not in program.metadata:
            raise ValueError("the program has no calibration; make one, and attach it")
        try:
            note = json.loads(program.metadata[CALIBRATION])
            kind, step = note["kind"], int(program.metadata[CALIBRATED_AT])
            arrays = safetensors.numpy.load(base64.b64decode(note["arrays"]))
        except (ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
            raise FormatError(f"the program's calibration is damaged: {error!r}") from error
        if kind != cls.__name__:
            raise ValueError(f"the program's calibration is a {kind}, not a {cls.__name__}")
        if (since := program.state.iteration - step) > 0:
            raise ValueError(f"the program has trained for {since} steps since it was calibrated")
        if since < 0:
            raise ValueError(f"the program's weights are {-since} steps older than its calibration")
        calibration = object.__new__(cls)
        calibration._arrays = arrays
        return calibration

    def plot(self, path: PathLike | None = None) -> Any:
        """A reliability diagram of the held-out rows, as a matplotlib Figure that `path` saves."""
        figure = import_extra("matplotlib.figure", "examples").Figure(
            (4.5, 4.5), layout="constrained"
        )
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], ":", color="gray", label="ideal")
        for label, (claimed, observed) in self._reliability().items():
            axes.plot(claimed, observed, marker=".", label=label)
        axes.set(title="Reliability", xlabel="claimed chance", ylabel="observed frequency")
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    @abstractmethod
    def _reliability(self) -> Mapping[str, tuple[Array, Array]]:
        """By label, the chances that were claimed and how often those came true."""


def rows_needed(coverage: float, rows: int) -> int:
    """The fewest scores that have a finite conformal quantile. Raises if `rows` is fewer."""
    share = _exact(coverage)
    if rows < (needed := math.ceil(share / (1 - share))):
        raise ValueError(
            f"a coverage of {coverage} needs at least {needed} held-out rows, and the calibration "
            f"has {rows}"
        )
    return needed


def conformal_quantile(scores: Array, coverage: float) -> Array:
    """What one more score along the first axis exceeds with a chance of at most 1 - `coverage`."""
    rows_needed(coverage, len(scores))
    rank = math.ceil(_exact(coverage) * (len(scores) + 1)) - 1
    return np.partition(scores, rank, axis=0)[rank]


def _exact(coverage: float) -> Fraction:
    """As it was typed, since in floats 0.9 / (1 - 0.9) is more than 9."""
    if not 0 < number("coverage", coverage) < 1:
        raise ValueError(f"coverage must be above 0 and below 1, such as 0.9; got {coverage}")
    return Fraction(str(coverage))


def samples_of(prediction: Prediction) -> Array:
    if not hasattr(prediction, "samples"):
        raise TypeError(
            f"expected what mc_predict returns, got {type(prediction).__name__}; wrap samples of "
            "your own in uncertainty.Prediction"
        )
    samples = numbers("prediction", prediction.samples)
    if samples.ndim < 2 or not len(samples):
        raise ShapeError(f"a prediction needs samples and then rows, got the shape {samples.shape}")
    return samples


def numbers(what: str, values: Any) -> Array:
    array = HOST.as_array(values)
    if array.dtype.kind not in "biuf":
        raise DTypeError(f"the {what} must be numbers, got {array.dtype}")
    return array


def finite(what: str, array: Array) -> Array:
    """`array`, whose first axis has the rows."""
    if not (is_finite := np.isfinite(array)).all():
        place = tuple(np.argwhere(~is_finite)[0])
        raise ValueError(f"row {place[0]} of the {what} holds {array[place]}")
    return array


def for_each(what: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Finite `values` in `shape`, which they must have but for a last axis of size 1."""
    array = numbers(what, values)
    if array.shape not in (shape, (*shape, 1)) and (*array.shape, 1) != shape:
        raise ShapeError(f"the prediction needs {what} of the shape {shape}, got {array.shape}")
    return finite(what, array.reshape(shape))

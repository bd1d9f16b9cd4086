"""DL4J's dropout classes. Here alone, a dropout's number is the probability of KEEPING.

Called on a Variable, one adds an ordinary op to the program. On NumPy or CuPy arrays it works at
once, through that op's kernels.

>>> import numpy as np
>>> dropout = Dropout(0.8)
>>> y = dropout.apply_dropout(np.ones(1000, "float32"))
>>> np.unique(y).tolist(), np.array_equal(dropout.backprop(np.ones_like(y)), y)
([0.0, 1.25], True)
"""

from __future__ import annotations

import copy
import json
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from graphdrop.base.arguments import BELOW_ONE, FINITE, checked_integer, in_range, number
from graphdrop.base.errors import DTypeError, FormatError, ShapeError, unknown_name
from graphdrop.dl4j import json_form
from graphdrop.dl4j.eager import Call, Layer, beside, device_of
from graphdrop.ir.types import Array, type_of
from graphdrop.ir.variable import Variable
from graphdrop.layers import dropouts
from graphdrop.ops.random import UPSCALE
from graphdrop.ops.rectifiers import SELU_ALPHA, SELU_SCALE
from graphdrop.schedules import Schedule

__all__ = [
    "AlphaDropout",
    "Dropout",
    "GaussianDropout",
    "GaussianNoise",
    "IDropout",
    "NoMaskError",
    "SpatialDropout",
]

_PACKAGE = "org.deeplearning4j.nn.conf.dropout"


class NoMaskError(RuntimeError, ValueError):
    """A `backprop` with no forward call to match it."""


class _Forward(NamedTuple):
    """What `backprop` needs of a forward call."""

    call: Call
    masks: list[Array]
    shape: tuple[int, ...]
    device: str


class IDropout(ABC):
    """What the five classes share. Two are equal if their class and settings are.

    `seed` fixes the sequence of masks on arrays. In a program, the program's seed does.
    """

    # The JSON keys of the number, and of the schedule that may replace it.
    _KEYS: ClassVar[tuple[str, str]]

    def __init__(self, setting: float | Schedule, seed: int | None) -> None:
        if not isinstance(setting, Schedule):
            self._rate_for(setting)
            setting = float(setting)
        self._setting = setting
        self._seed = secrets.randbits(64) if seed is None else checked_integer("seed", seed, 64)
        self._calls = self._clones = 0
        self._forward: _Forward | None = None

    def __call__(
        self, x: Any, iteration: int | None = None, epoch: int | None = None, *, name: Any = None
    ) -> Any:
        """On a Variable, add the op. It follows the program's mode and counters."""
        if not isinstance(x, Variable):
            return self.apply_dropout(x, None, iteration, epoch)
        if (iteration, epoch) != (None, None):
            raise TypeError("in a program, the iteration and epoch are those of program.state")
        function, options = self._layer
        return function(x, self._op_rate(), name=name, **dict(options))

    def apply_dropout(
        self, x: Array, output: Array = None, iteration: int | None = None, epoch: int | None = None
    ) -> Array:
        """`x` under a fresh mask, in `output` if one is given. That may be `x` itself."""
        x, setting = _checked("x", x, output), self._setting
        value = setting.value_at(iteration, epoch) if isinstance(setting, Schedule) else setting
        call = Call(self._layer, self._rate_for(value), self._seed, self._calls)
        with beside(x):
            result, *masks = call.forward(x.reshape(self._kernel_shape(x.shape)))
            output = _delivered(result.reshape(x.shape), output)
        self._calls, self._forward = self._calls + 1, _Forward(call, masks, x.shape, device_of(x))
        return output

    def backprop(
        self,
        grad: Array,
        output: Array = None,
        iteration: int | None = None,
        epoch: int | None = None,
    ) -> Array:
        """The gradient for the last forward call's input. That call's mask and rate then go.

        The counters are taken as in DL4J, and have no effect.
        """
        grad, forward = _checked("grad", grad, output), self._forward
        if forward is None:
            raise NoMaskError(
                f"{self!r} has no mask: each backprop needs an apply_dropout before it, "
                "with no clear() between"
            )
        if grad.shape != forward.shape:
            raise ShapeError(f"grad is {type_of(grad)}, but the mask is for {list(forward.shape)}")
        if device_of(grad) != forward.device:
            raise TypeError(f"grad is on {device_of(grad)}, but the mask is on {forward.device}")
        with beside(grad):
            flat = grad.reshape(self._kernel_shape(grad.shape))
            result = forward.call.backward(flat, forward.masks)
            output = _delivered(result.reshape(grad.shape), output)
        self.clear()
        return output

    def clear(self) -> None:
        """Forget the last forward call."""
        self._forward = None

    def clone(self) -> Self:
        """An equal object with no mask, whose masks are independent of this one's."""
        clone, self._clones = copy.copy(self), self._clones + 1
        seeds = np.random.SeedSequence(self._seed, spawn_key=[self._clones])
        IDropout.__init__(clone, self._setting, int(seeds.generate_state(1, np.uint64)[0]))
        return clone

    def to_json(self) -> str:
        """The settings, as DL4J writes them under a layer's "idropout"."""
        (key, schedule_key), setting = self._KEYS, self._setting
        fields: dict[str, Any] = {key: setting, schedule_key: None}
        if isinstance(setting, Schedule):
            fields = {key: "NaN", schedule_key: json_form.from_schedule(setting)}
        name = next(name for name, kind in _CLASSES.items() if isinstance(self, kind))
        return json.dumps({"@class": name, **fields, **self._constants})

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any], seed: int | None = None) -> Self:
        """The object that `to_json` or DL4J described. On IDropout, it may be of any class."""
        try:
            fields = json_form.Fields(json_form.loaded(text))
            if fields["@class"] not in _CLASSES:
                raise unknown_name("dropout class", fields["@class"], _CLASSES)
            kind = _CLASSES[fields["@class"]]
            if not issubclass(kind, cls):
                raise ValueError(f"it holds a {kind.__name__}; IDropout.from_json reads any class")
            key, schedule_key = kind._KEYS
            schedule = fields.get(schedule_key)
            setting = fields[key] if schedule is None else json_form.to_schedule(schedule)
            return kind._from_fields(setting, fields, seed)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            reason = "it passes the recursion limit" if isinstance(error, RecursionError) else error
            raise FormatError(f"cannot read this JSON as a {cls.__name__}: {reason}") from error

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, IDropout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._setting!r})"

    @property
    @abstractmethod
    def _layer(self) -> Layer: ...

    @abstractmethod
    def _rate_for(self, value: Any) -> float:
        """The layer's rate, if `value` is one that this class's setting may have."""

    def _op_rate(self) -> float | Schedule:
        return self._setting

    @property
    def _constants(self) -> dict[str, float]:
        return {}

    @property
    def _identity(self) -> tuple[Any, ...]:
        return (type(self), self._setting, *self._constants.values())

    @classmethod
    def _from_fields(cls, setting: Any, fields: json_form.Fields, seed: int | None) -> Self:
        return cls(setting, seed=seed)

    def _kernel_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The fewest axes that give the same mask, so that one plan serves every rank."""
        return (math.prod(shape),)


def _drop_rate(retain_probability: Any) -> float:
    if not 0 < (q := number("retain_probability", retain_probability)) <= 1:
        raise ValueError(
            f"retain_probability, the chance of keeping a unit, must be above 0 and at most 1, "
            f"got {retain_probability}" + " (no dropout is 1.0)" * (q == 0)
        )
    return 1 - q


class Complement(Schedule):
    """The drop rate that goes with a scheduled retain probability."""

    retain_probability: Schedule

    def value_at(self, iteration: int | None = None, epoch: int | None = None) -> float:
        return _drop_rate(self.retain_probability.value_at(iteration, epoch))


class _Retaining(IDropout):
    _KEYS = ("p", "pschedule")

    def __init__(self, retain_probability: float | Schedule, seed: int | None = None) -> None:
        super().__init__(retain_probability, seed)

    @property
    def retain_probability(self) -> float | Schedule:
        return self._setting

    def _rate_for(self, value: Any) -> float:
        return _drop_rate(value)

    def _op_rate(self) -> float | Schedule:
        setting = self._setting
        return Complement(setting) if isinstance(setting, Schedule) else _drop_rate(setting)


class Dropout(_Retaining):
    """Keep each element with probability q, in (0, 1], and divide it by q. 1.0 is no dropout."""

    _layer = Layer(dropouts.dropout, (("dropout_implementation", UPSCALE),))


class SpatialDropout(_Retaining):
    """`Dropout` of whole channels, which are on axis 1 of 3 to 5."""

    _layer = Layer(dropouts.spatial_dropout)

    def _kernel_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not 3 <= len(shape) <= 5:
            raise ShapeError(
                f"SpatialDropout expects samples, channels and 1 to 3 spatial axes, "
                f"got the shape {list(shape)}"
            )
        return (*shape[:2], math.prod(shape[2:]))


class AlphaDropout(_Retaining):
    """Dropout that keeps the mean and variance of a SELU with constants `alpha` and `lambda_`."""

    def __init__(
        self,
        retain_probability: float | Schedule,
        seed: int | None = None,
        *,
        alpha: float = SELU_ALPHA,
        lambda_: float = SELU_SCALE,
    ) -> None:
        super().__init__(retain_probability, seed)
        self._alpha = in_range("alpha", alpha, FINITE)
        self._lambda = in_range("lambda", lambda_, FINITE)

    @property
    def _layer(self) -> Layer:
        return Layer(dropouts.alpha_dropout, (("saturation", -self._alpha * self._lambda),))

    @property
    def _constants(self) -> dict[str, float]:
        return {"alpha": self._alpha, "lambda": self._lambda}

    @classmethod
    def _from_fields(cls, setting: Any, fields: json_form.Fields, seed: int | None) -> Self:
        alpha, lambda_ = fields.get("alpha", SELU_ALPHA), fields.get("lambda", SELU_SCALE)
        return cls(setting, seed, alpha=alpha, lambda_=lambda_)


class GaussianDropout(IDropout):
    """Multiply by normal noise of mean 1 and variance rate / (1 - rate), for a rate in [0, 1)."""

    _KEYS = ("rate", "rateSchedule")
    _layer = Layer(dropouts.gaussian_dropout)

    def __init__(self, rate: float | Schedule, seed: int | None = None) -> None:
        super().__init__(rate, seed)

    @property
    def rate(self) -> float | Schedule:
        return self._setting

    def _rate_for(self, value: Any) -> float:
        return in_range("rate", value, BELOW_ONE)


class GaussianNoise(IDropout):
    """Add normal noise of mean 0. It has no mask, so `backprop` needs no forward call."""

    _KEYS = ("stddev", "stddevSchedule")
    _layer = Layer(dropouts.gaussian_noise)

    def __init__(self, stddev: float | Schedule, seed: int | None = None) -> None:
        super().__init__(stddev, seed)

    @property
    def stddev(self) -> float | Schedule:
        return self._setting

    def backprop(
        self,
        grad: Array,
        output: Array = None,
        iteration: int | None = None,
        epoch: int | None = None,
    ) -> Array:
        """`grad` as it is."""
        grad = _checked("grad", grad, output)
        with beside(grad):
            return grad.copy() if output is None else _delivered(grad, output)

    def _rate_for(self, value: Any) -> float:
        return in_range("stddev", value, FINITE)


_CLASSES: dict[str, type[IDropout]] = {
    f"{_PACKAGE}.{kind.__name__}": kind
    for kind in (Dropout, SpatialDropout, AlphaDropout, GaussianDropout, GaussianNoise)
}


def _checked(name: str, x: Any, output: Any) -> Array:
    """`x` as an array of floats, once `output` is known to be able to take the result."""
    if isinstance(x, Variable):
        raise TypeError(f"{name} must be an array; to add the op to a program, call the object")
    x = np.asarray(x) if device_of(x) == "cpu" else x
    if x.dtype.kind != "f":
        raise DTypeError(f"{name} must hold floats, got {type_of(x)}")
    if output is None:
        return x
    if not isinstance(output, type(x)):
        raise TypeError(
            f"output must be an array of the same library as {name}, got {type(output)}"
        )
    if device_of(output) != device_of(x):
        raise TypeError(f"output is on {device_of(output)}, but {name} is on {device_of(x)}")
    if output.shape != x.shape or output.dtype.kind != "f":
        error = DTypeError if output.shape == x.shape else ShapeError
        raise error(f"output is {type_of(output)}, but {name} is {type_of(x)}")
    return x


def _delivered(result: Array, output: Array) -> Array:
    if output is None:
        return result
    output[...] = result
    return output

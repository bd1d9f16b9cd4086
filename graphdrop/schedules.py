"""Numbers that change as training goes on: drop rates, retain probabilities and learning rates.

A schedule is an immutable value, and stands wherever the number would. The arguments are DL4J's,
in its order. `schedule_type` is "iteration" or "epoch", and picks the counter i, from 0.

>>> Step("epoch", 0.4, 0.5, 10).value_at(iteration=5000, epoch=25)
0.1
"""

from __future__ import annotations

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, dataclass_transform

from graphdrop.base.arguments import checked_integer, number
from graphdrop.ir.attributes import Record, frozen
from graphdrop.ir.parsing import CONSTRUCTORS
from graphdrop.ir.printing import format_value

__all__ = [
    "Cosine",
    "Curve",
    "Cycle",
    "Exponential",
    "Fixed",
    "Inverse",
    "Linear",
    "Map",
    "Poly",
    "Ramp",
    "Schedule",
    "Sigmoid",
    "Step",
]


@dataclass_transform(frozen_default=True)
class Schedule(Record, ABC):
    """Each subclass becomes a frozen dataclass, whose repr a program's text can hold."""

    def __init_subclass__(cls) -> None:
        taken = CONSTRUCTORS.get(cls.__name__)
        if taken and taken.__module__.partition(".")[0] == "graphdrop":
            raise ValueError(f"graphdrop already has a schedule named {cls.__name__!r}")
        CONSTRUCTORS[cls.__name__] = dataclass(frozen=True, repr=False)(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            if convert := _CONVERSIONS.get(getattr(field.type, "__name__", str(field.type))):
                vars(self)[field.name] = convert(field.name, getattr(self, field.name))
            else:
                vars(self)[field.name] = frozen(getattr(self, field.name))
        self._check()

    def __repr__(self) -> str:
        arguments = (format_value(getattr(self, field.name)) for field in fields(self))
        return f"{type(self).__name__}({', '.join(arguments)})"

    @abstractmethod
    def value_at(self, iteration: int | None = None, epoch: int | None = None) -> float:
        """The value in float64. A counter that the schedule does not follow may be left out."""

    @property
    def follows_epoch(self) -> bool:
        return any(part.follows_epoch for part in vars(self).values() if isinstance(part, Schedule))

    def _check(self) -> None:
        """Refuse arguments that are of the right types and yet make no sense."""

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, got {getattr(self, name)} in {self}")

    def _count(self, name: str, value: int | None) -> int:
        if value is None:
            raise ValueError(f"{self} follows the {name}, so it needs {name}=")
        return _whole(name, value)


def _finite(name: str, value: Any) -> float:
    if not math.isfinite(number(name, value)):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _whole(name: str, value: Any) -> int:
    return checked_integer(name, value, 63)


def _schedule(name: str, value: Any) -> Schedule:
    if not isinstance(value, Schedule):
        raise TypeError(f"{name} must be a schedule, such as Fixed(0.1), got {value!r}")
    return value


# What checks a field, by its annotation.
_CONVERSIONS = {"float": _finite, "int": _whole, "Schedule": _schedule}


class Fixed(Schedule):
    """Always `value`."""

    value: float

    def value_at(self, iteration: int | None = None, epoch: int | None = None) -> float:
        return self.value


class Ramp(Schedule):
    """`base_schedule` times min(1, (iteration + 1) / num_iter): a warm-up."""

    base_schedule: Schedule
    num_iter: int

    def value_at(self, iteration: int | None = None, epoch: int | None = None) -> float:
        share = min(1, (self._count("iteration", iteration) + 1) / self.num_iter)
        return share * self.base_schedule.value_at(iteration, epoch)

    def _check(self) -> None:
        self._require("num_iter", self.num_iter > 0, "positive")


class Curve(Schedule):
    """A function of one counter. To define your own, give a subclass fields and `at`."""

    schedule_type: str

    def __post_init__(self) -> None:
        kind = str(self.schedule_type).lower()
        if kind not in ("iteration", "epoch"):
            raise ValueError(
                f"a schedule's first argument must be 'iteration' or 'epoch', "
                f"got {self.schedule_type!r}"
            )
        vars(self)["schedule_type"] = kind
        super().__post_init__()

    @abstractmethod
    def at(self, i: int) -> float:
        """The value when the counter is `i`."""

    def value_at(self, iteration: int | None = None, epoch: int | None = None) -> float:
        i = self._count(self.schedule_type, epoch if self.schedule_type == "epoch" else iteration)
        try:
            return self.at(i)
        except OverflowError:
            return math.inf

    @property
    def follows_epoch(self) -> bool:
        return self.schedule_type == "epoch"


class Exponential(Curve):
    """initial_value * gamma**i."""

    initial_value: float
    gamma: float

    def at(self, i: int) -> float:
        return self.initial_value * self.gamma**i

    def _check(self) -> None:
        self._require("gamma", self.gamma >= 0, "0 or more")


class Inverse(Curve):
    """initial_value / (1 + gamma * i)**power."""

    initial_value: float
    gamma: float
    power: float

    def at(self, i: int) -> float:
        return self.initial_value * math.pow(1 + self.gamma * i, -self.power)

    def _check(self) -> None:
        self._require("gamma", self.gamma >= 0, "0 or more")


class Map(Curve):
    """The entry of `values`, a mapping that has the key 0, at the largest key up to i."""

    values: tuple[tuple[int, float], ...]

    def __init__(
        self, schedule_type: str, values: Mapping[int, float] | Iterable[tuple[int, float]]
    ) -> None:
        if not isinstance(values, Iterable):
            raise TypeError(f"values must be a mapping such as {{0: 0.5}}, got {values!r}")
        entries = [(_whole("a key", i), _finite("a value", v)) for i, v in dict(values).items()]
        vars(self).update(schedule_type=schedule_type, values=tuple(sorted(entries)))
        self.__post_init__()

    def at(self, i: int) -> float:
        return self.values[bisect.bisect(self.values, (i, math.inf)) - 1][1]

    def _check(self) -> None:
        if 0 not in dict(self.values):
            raise ValueError(f"values must have an entry for {self.schedule_type} 0, got {self}")


class Poly(Curve):
    """initial_value / (1 + i / max_iter)**power, and 0 from `max_iter` on.

    This is what DL4J documents. Its code multiplies, and so grows.
    """

    initial_value: float
    power: float
    max_iter: int

    def at(self, i: int) -> float:
        if i >= self.max_iter:
            return 0.0
        return self.initial_value * math.pow(1 + i / self.max_iter, -self.power)

    def _check(self) -> None:
        self._require("max_iter", self.max_iter > 0, "positive")


class Sigmoid(Curve):
    """initial_value / (1 + exp(-gamma * (i - step_size))). It rises if gamma is positive."""

    initial_value: float
    gamma: float
    step_size: int

    def at(self, i: int) -> float:
        z = self.gamma * (i - self.step_size)
        return self.initial_value * math.exp(min(z, 0)) / (1 + math.exp(-abs(z)))


class Step(Curve):
    """initial_value * decay_rate**floor(i / step)."""

    initial_value: float
    decay_rate: float
    step: float

    def at(self, i: int) -> float:
        return self.initial_value * self.decay_rate ** math.floor(i / self.step)

    def _check(self) -> None:
        self._require("decay_rate", self.decay_rate >= 0, "0 or more")
        self._require("step", self.step > 0, "positive")


class Cycle(Curve):
    """In each cycle: a line up to the maximum, a line back down, and then a geometric decay.

    `Cycle(schedule_type, maximum, cycle_length)` starts from a tenth of the maximum, and
    spends the last tenth of each cycle decaying by 0.1.
    """

    initial_learning_rate: float
    max_learning_rate: float
    cycle_length: int
    annealing_length: int
    annealing_decay: float

    def __init__(
        self,
        schedule_type: str,
        initial_learning_rate: float | None = None,
        max_learning_rate: float | None = None,
        cycle_length: int | None = None,
        annealing_length: int | None = None,
        annealing_decay: float = 0.1,
    ) -> None:
        low, high, length = initial_learning_rate, max_learning_rate, cycle_length
        if length is None:  # The short form, whose two numbers came in the first two places.
            low, high, length = None, low, _whole("cycle_length", high)
        vars(self).update(
            schedule_type=schedule_type,
            initial_learning_rate=_finite("max_learning_rate", high) / 10 if low is None else low,
            max_learning_rate=high,
            cycle_length=length,
            annealing_length=(length + 5) // 10 if annealing_length is None else annealing_length,
            annealing_decay=annealing_decay,
        )
        self.__post_init__()

    def at(self, i: int) -> float:
        low, high = self.initial_learning_rate, self.max_learning_rate
        sloped, j = self.cycle_length - self.annealing_length, i % self.cycle_length
        peak = sloped // 2
        if j < 2 * peak:
            return _between(low, high, 1 - abs(j - peak) / peak)
        # An odd `sloped` leaves a step over, where DL4J's exponent is -1 and its value jumps.
        return low * self.annealing_decay ** max(j - sloped, 0)

    def _check(self) -> None:
        has_slopes = self.cycle_length >= self.annealing_length + 2
        self._require("cycle_length", has_slopes, "at least annealing_length + 2")


class Linear(Curve):
    """A straight line from `initial_value` at 0 to `final_value` at `length`, where it stays."""

    initial_value: float
    final_value: float
    length: int

    def at(self, i: int) -> float:
        return _between(self.initial_value, self.final_value, self._eased(min(i / self.length, 1)))

    def _eased(self, progress: float) -> float:
        return progress

    def _check(self) -> None:
        self._require("length", self.length > 0, "positive")


class Cosine(Linear):
    """Half a cosine wave from `initial_value` at 0 to `final_value` at `length`, where it stays."""

    def _eased(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2


def _between(start: float, end: float, share: float) -> float:
    """Exact at both ends and never past either, so that rounding cannot take a rate over 1."""
    return min(max(start * (1 - share) + end * share, min(start, end)), max(start, end))

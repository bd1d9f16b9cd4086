"""The exceptions graphdrop raises. Each is a ValueError or a TypeError."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple, TypeVar

E = TypeVar("E", bound=Exception)


class ShapeError(ValueError):
    """Sizes that do not fit together, when an op is built or when it is fed."""


class DTypeError(TypeError, ValueError):
    """An array or Variable with the wrong kind of element."""


class FormatError(ValueError):
    """Program text or a saved file that cannot be read."""


class OutOfRangeError(ValueError):
    """A run's check found `value` in `what`. Both are None if only the compiled code could tell."""

    def __init__(self, message: str, what: str | None = None, value: float | None = None) -> None:
        super().__init__(message)
        self.what, self.value = what, value


class UnknownNameError(KeyError, ValueError):
    """A name that is not among the known ones."""

    __str__ = ValueError.__str__  # KeyError would wrap the message in quotes.


class Blame(NamedTuple):
    """What went wrong, and where the op at fault was built, if that is known."""

    reason: str
    location: str | None


def located(error: E, location: str, subject: str | None = None) -> E:
    """`error`, now with `subject` before its message and the user's line after it."""
    reason = f"{subject}: {error}" if subject else str(error)
    error.args = (f"{reason}\n  built at {location}",)
    vars(error)["blame"] = Blame(reason, location)
    return error


def blame_of(error: Exception) -> Blame:
    return vars(error).get("blame") or Blame(str(error), None)


def reason_at(error: Exception, location: str) -> str:
    """The message of `error`, for a caller that names `location` itself."""
    blame = blame_of(error)
    return blame.reason if blame.location == location else str(error)


def unknown_name(what: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """The error for a missing name, with the choices if they are few and else the nearest."""
    names = list(known)
    if len(names) <= 8:
        hint = f"expected one of {names}" if names else "there are none"
    else:
        hint = f"the closest are {difflib.get_close_matches(str(name), names, cutoff=0)}"
    return UnknownNameError(f"no {what} named {name!r}; {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {module}; run `pip install ".[{extra}]"` in a clone of graphdrop',
            name=error.name,
        ) from error

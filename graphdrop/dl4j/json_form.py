"""DL4J's JSON: objects that name their class under "@class", and schedules written that way."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from graphdrop import schedules
from graphdrop.base.errors import unknown_name
from graphdrop.ir.parsing import CONSTRUCTORS
from graphdrop.schedules import Schedule

MAX_LENGTH = 1 << 24
MAX_NESTING = 32

# DL4J has no linear or cosine schedule. Those, and a user's own, go by their names here.
_SHARED = ("Fixed", "Exponential", "Inverse", "Map", "Poly", "Sigmoid", "Step", "Cycle", "Ramp")


class Fields:
    """A JSON object's entries, whatever their case: DL4J writes "pschedule" for "pSchedule"."""

    def __init__(self, entries: Any) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"expected an object, got {entries!r}")
        self._entries = {str(k).lower(): v for k, v in entries.items() if v is not None}

    def __getitem__(self, key: str) -> Any:
        if key.lower() not in self._entries:
            raise ValueError(f"{key!r} is missing from an object with {list(self._entries)}")
        return self._entries[key.lower()]

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key.lower(), default)


def loaded(text: str | bytes | Mapping[str, Any]) -> Any:
    if isinstance(text, Mapping):
        return text
    if isinstance(text, str | bytes) and len(text) > MAX_LENGTH:
        raise ValueError(f"it is over {MAX_LENGTH} characters long")
    return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)


def from_schedule(schedule: Schedule) -> dict[str, Any]:
    entries: dict[str, Any] = {"@class": _class_name(type(schedule))}
    for field in dataclasses.fields(schedule):
        value = getattr(schedule, field.name)
        if isinstance(value, Schedule):
            value = from_schedule(value)
        elif field.name == "schedule_type":
            value = value.upper()
        elif isinstance(schedule, schedules.Map):
            value = dict(value)
        entries[_camel_case(field.name)] = value
    return entries


def to_schedule(entries: Any, depth: int = 1) -> Schedule:
    if depth > MAX_NESTING:
        raise ValueError(f"its schedules nest over {MAX_NESTING} deep")
    fields = Fields(entries)
    known = {
        _class_name(kind): kind
        for kind in CONSTRUCTORS.values()
        if isinstance(kind, type) and issubclass(kind, Schedule)
    }
    if fields["@class"] not in known:
        raise unknown_name("schedule class", fields["@class"], known)
    kind, arguments = known[fields["@class"]], list[Any]()
    for field in dataclasses.fields(kind):
        value = fields[_camel_case(field.name)]
        if isinstance(value, Mapping) and kind is schedules.Map:
            value = {int(i): entry for i, entry in value.items()}
        elif isinstance(value, Mapping):
            value = to_schedule(value, depth + 1)
        arguments.append(value)
    return kind(*arguments)


def _class_name(kind: type[Schedule]) -> str:
    name = kind.__name__
    return f"org.nd4j.linalg.schedule.{name}Schedule" if name in _SHARED else f"graphdrop.{name}"


def _camel_case(name: str) -> str:
    return re.sub("_(.)", lambda match: match[1].upper(), name)

"""The values that an op's attributes hold: private copies, each with an exact key."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import fields
from types import MappingProxyType, ModuleType, NoneType
from typing import Any, ClassVar

import numpy as np

from graphdrop.ir.nested import Nested
from graphdrop.ir.sizes import Size
from graphdrop.ir.types import SHORT_NAMES

# The immutable types whose repr is exact.
PLAIN = frozenset({NoneType, bool, int, float, str, Size})


class Record:
    """A frozen dataclass whose fields are frozen too, and whose repr the text form can read."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


def frozen(value: Any) -> Any:
    """`value` in a form that later changes to the caller's object do not reach."""
    if type(value) in PLAIN or isinstance(value, Record | np.dtype | Nested):
        return value
    if type(value) in (object, ModuleType):  # A sentinel's identity is all that it has.
        return value
    if isinstance(value, list | tuple | range):
        return tuple(map(frozen, value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or np.ma.is_masked(value):
            raise TypeError("an array of objects, or with masked elements, cannot be frozen")
        array = np.array(value, value.dtype.newbyteorder("="), order="C")
        array.flags.writeable = False
        return array
    if isinstance(value, Mapping):
        return MappingProxyType({frozen(key): frozen(item) for key, item in value.items()})
    if isinstance(value, Set):
        return frozenset(map(frozen, value))
    return copy.deepcopy(value)


def attrs_key(attrs: Mapping[str, Any]) -> Hashable:
    """A key under which attributes are equal only if interchangeable: 0.0 is not -0.0 or 0."""
    return tuple([repr(v) if type(v) in PLAIN else key_of(v) for v in attrs.values()])


def key_of(value: Any) -> Hashable:
    kind = type(value)
    if kind in PLAIN or (kind is tuple and PLAIN.issuperset(map(type, value))):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, np.dtype):
        return repr(value), value
    if isinstance(value, Nested):
        return value.key
    if (parts := _parts(value)) is None:
        return _Identity(value)
    return _Identity(kind), (frozenset if kind is frozenset else tuple)(map(key_of, parts))


def has_text_form(value: Any) -> bool:
    """Whether `parse` gives back `value` from its text. Functions and other objects have none."""
    if isinstance(value, np.ndarray):
        return value.dtype in SHORT_NAMES
    if isinstance(value, np.dtype):
        return value in SHORT_NAMES
    if (parts := _parts(value)) is None:
        return type(value) in PLAIN or isinstance(value, str | Nested)
    return all(map(has_text_form, parts))


def _parts(value: Any) -> Iterable[Any] | None:
    """What a container holds. None for any other value."""
    if isinstance(value, tuple | list | frozenset):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, Record):
        return [getattr(value, field.name) for field in fields(value)]
    return None


class _Identity:
    """The key of an object whose `==` and repr cannot be trusted to tell all of it."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

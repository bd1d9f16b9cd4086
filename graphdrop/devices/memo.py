"""Results that take long to work out, such as plans, kept in the disk cache for other processes.

They are pickled. That is as safe as the machine code beside them, since the cache gives back only
what this user wrote. An entry belongs to the very source files that made it, and one that holds a
user's op is never written, since that op's formula may change.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import os
import pickle
import secrets
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from graphdrop.base.garbage import collection_paused
from graphdrop.base.memory import HOST
from graphdrop.devices import cache
from graphdrop.ir.definition import OpDef
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.registry import BUILT_IN, is_built_in
from graphdrop.ir.state import Counters, State
from graphdrop.ir.types import Array
from graphdrop.transforms.lowering import Expansion

T = TypeVar("T")

_MOST_BYTES = 32 << 20
_IMPORTED_AT = time.time_ns()


@collection_paused()
def remembered(
    key: Sequence[str],
    build: Callable[[], T],
    outside: Sequence[object] = (),
    is_kept: Callable[[T], bool] = lambda value: True,
) -> T:
    """What an earlier `build` gave under `key`, which must tell all that it depends on.

    The objects `outside`, and other views of the arrays among them, are stored as their positions.
    """
    if not (release := _release()):
        return build()
    name = cache.key_of(release, *key)
    if (stored := cache.read(name)) is not None:
        found: T = _Unpickler(zlib.decompress(stored), outside).load()
        return found
    if is_kept(value := build()):
        try:
            _Pickler(file := _BoundedFile(), outside).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
            return value  # It holds a function or an op of the user's, or is too large.
        cache.write(name, zlib.compress(file.getbuffer(), 1))
    return value


def token() -> str:
    """Stored in an entry, it is the key of others that refer to that one's parts by position."""
    return secrets.token_hex(16)


def constants_of(ops: Sequence[Op]) -> list[Array]:
    values = (value for op in nested_ops(ops) for value in op.attrs.values())
    return [value for value in values if isinstance(value, np.ndarray)]


def version_of(path: str | Path) -> str:
    """Changes whenever the file does."""
    return _version(os.stat(path))


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@functools.cache
def _release() -> str:
    """Names the code that is running. It is "" if the files have changed since it was imported."""
    sources = sorted(_sources(str(Path(__file__).parents[1])))
    if not sources or any(status.st_ctime_ns >= _IMPORTED_AT for _, status in sources):
        return ""
    versions = (f"{path} {_version(status)}" for path, status in sources)
    return cache.key_of(sys.version, np.__version__, *versions)


def _sources(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # It may be in an archive.
        for entry in entries:
            if entry.name.endswith(".py"):
                yield entry.path, entry.stat()
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _sources(entry.path)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


def _identity(value: object) -> object:
    if isinstance(value, np.ndarray) and value.flags.c_contiguous:
        return HOST.address(value), value.nbytes
    return id(value)


class _Pickler(pickle.Pickler):
    """Takes graphs as they are, so that reading one back traces no formula."""

    dispatch_table = {}  # noqa: RUF012 (without those of `storage`, which go through the text form)

    def __init__(self, file: io.BytesIO, outside: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = {_identity(each): i for i, each in enumerate(outside)}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return self._positions.get(id(value))
        position = self._positions.get(_identity(value))
        return (
            None
            if position is None
            else (position, value.dtype.str, value.shape, value.flags.writeable)
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, OpDef):
            if not is_built_in(value):
                raise pickle.PicklingError(f"{value} is the user's")
            return _definition, (value.function.__module__, value.name)
        if isinstance(value, MappingProxyType):
            return _read_only, (dict(value),)
        if isinstance(value, weakref.ref):
            return weakref.ref, (value(),)
        if isinstance(value, State):
            return _state, (value.contents(), value.counters)
        if isinstance(value, Program | Expansion):
            kind = Program if isinstance(value, Program) else Graph
            slots = {*Graph.__slots__, *kind.__slots__} - {"__weakref__", "plans", "_analyses"}
            # The ops go first, each after those that it reads, so that nothing nests deeply.
            order = sorted(slots, key=lambda name: name != "_ops")
            return kind, (), (None, {name: getattr(value, name) for name in order})
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, outside: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._outside = outside

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._outside[reference]
        position, dtype, shape, is_writeable = reference
        view = np.ndarray(shape, dtype, self._outside[position])
        view.flags.writeable &= is_writeable
        return view


def _definition(module: str, name: str) -> OpDef:
    importlib.import_module(module)
    return BUILT_IN[name]


def _read_only(items: dict[Any, Any]) -> MappingProxyType[Any, Any]:
    return MappingProxyType(items)


def _state(contents: list[tuple[str, Array, str]], counters: Counters) -> State:
    state = State()
    for name, array, location in contents:
        state.create(name, array, location, is_fixed=True)
    state.counters = counters
    return state

"""Code and plans on disk. A cache that is damaged, full, read-only or shared costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

from graphdrop.base import files

MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
_TRIMS_PER_FILLING = 16
# An entry, or the draft of one that a killed process left. The folder may hold other files.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel|\.[0-9a-f]{32,}\.[0-9a-f]+\.tmp")

# For each folder, the bytes that this process may add before it trims again.
_allowance: dict[Path, int] = {}


def directory() -> Path:
    """GRAPHDROP_CACHE_DIR, or else the user's cache folder."""
    return Path(os.environ.get("GRAPHDROP_CACHE_DIR") or _users_folder())


@functools.cache
def _users_folder() -> str:
    import platformdirs  # A bare checkout on a GPU machine does without it.

    return platformdirs.user_cache_dir("graphdrop")


def key_of(*parts: str) -> str:
    """A name for the code built from `parts`, which must be all that it depends on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What an earlier `build` gave under `key`, or else what this one does."""
    if (code := read(key)) is None:
        write(key, code := build())
    return code


def has(key: str) -> bool:
    return os.path.exists(_path(key))


def write(key: str, code: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(path.parent, len(code))
        files.replace(path, [_checksum(key, code), code], mode=0o600, durable=False)


def read(key: str) -> bytes | None:
    """Loading code runs it, so nobody else may have written it; and damaged code crashes."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK  # In case a link or a pipe has taken its place.
    with (
        contextlib.suppress(OSError),
        open(_path(key), "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file,
    ):
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
        if is_private and stat.S_ISREG(status.st_mode):
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                return code
    return None


def _path(key: str) -> Path:
    return directory() / f"{key}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _make_room(folder: Path, size: int) -> None:
    """Every so often, delete the oldest entries past the limit."""
    _allowance[folder] = _allowance.get(folder, 0) - size
    if _allowance[folder] >= 0:
        return
    total = _allowance[folder] = MAX_BYTES // _TRIMS_PER_FILLING
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if _ENTRY.fullmatch(path.name):
                entries.append((path.lstat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total + size > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()

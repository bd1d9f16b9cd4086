"""Machine code on disk. A cache that is damaged, full or read-only costs only time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from graphdrop.files import write_atomically

MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = 32


def directory() -> Path:
    """GRAPHDROP_CACHE_DIR, or else the user's cache folder."""
    return Path(os.environ.get("GRAPHDROP_CACHE_DIR") or platformdirs.user_cache_dir("graphdrop"))


def key_of(*parts: str) -> str:
    """A name for the code built from `parts`, which must be all that it depends on."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What an earlier `build` gave under `key`, or else what this one does."""
    path = directory() / f"{key}.kernel"
    with contextlib.suppress(OSError), path.open("rb") as file:
        # Loading code runs it, so it must be this user's own; and damaged code crashes.
        if os.fstat(file.fileno()).st_uid == os.getuid():
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                return code
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(path.parent)
        write_atomically(path, [_checksum(key, code), code], durable=False, mode=0o600)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def _trim_once(folder: Path) -> None:
    """Delete the oldest entries past the limit, the first time that a process adds any."""
    entries = [(path.stat(), path) for path in folder.glob("*.kernel")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)

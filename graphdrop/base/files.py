"""Writing a file so that it is always the old one or the new one, whole."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(path: PathLike, parts: Iterable[bytes], durable: bool = True) -> None:
    """Write beside `path`, then rename. If `durable`, the result also survives a power cut.

    As with `open`, a link stays one, a file keeps its mode, and a read-only file is refused.
    """
    target = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or device must stay one.
        with open(path, "wb") as file:
            file.writelines(parts)
        return
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    try:
        replace(target, parts, mode, durable)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error  # Not the draft.


def replace(target: Path, parts: Iterable[bytes], mode: int | None, durable: bool) -> None:
    """Put a new file in the place of whatever is at `target`. With no `mode`, the umask decides."""
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(draft, flags, 0o666 if mode is None else 0o600), "wb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        _sync_names(target.parent)


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can, and the file is whole either way.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

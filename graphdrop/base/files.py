"""Reading arrays, and writing a file so that it is always the old one or the new one, whole."""

from __future__ import annotations

import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Part: TypeAlias = bytes | memoryview


def read_into(array: Any, file: BinaryIO, offset: int) -> Any:
    """`array`, which is contiguous, filled with the file's bytes from `offset` on."""
    file.seek(offset)
    if file.readinto(array.reshape(-1).view("uint8")) != array.nbytes:  # type: ignore[attr-defined]
        raise ValueError("it ends too soon")
    return array


def write_atomically(path: PathLike, parts: Iterable[Part], durable: bool = True) -> None:
    """Write beside `path`, then rename. If `durable`, the result also survives a power cut.

    As with `open`, a link stays one, a file keeps its mode, and a read-only file is refused.
    """
    if _is_special(path):
        with open(path, "wb") as file:
            file.writelines(parts)
    else:
        with drafted(path, parts, durable):
            pass


@contextmanager
def drafted(path: PathLike, parts: Iterable[Part], durable: bool = True) -> Iterator[Path]:
    """`write_atomically`, with a block that may read the draft, and fail to stop the rename."""
    target = Path(os.path.realpath(path))
    if _is_special(path):
        with tempfile.TemporaryDirectory() as folder:
            write_atomically(draft := Path(folder, "draft"), parts, durable=False)
            yield draft
            write_atomically(path, [draft.read_bytes()])
        return
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    with _draft_for(target) as draft:
        with _blaming(path):
            _fill(draft, parts, mode, durable)
        del parts  # The block may need their memory.
        yield draft
        with _blaming(path):
            _put(draft, target, durable)


def replace(target: Path, parts: Iterable[Part], mode: int | None, durable: bool) -> None:
    """Put a new file in the place of whatever is at `target`. With no `mode`, the umask decides."""
    with _draft_for(target) as draft, _blaming(target):
        _fill(draft, parts, mode, durable)
        _put(draft, target, durable)


def _is_special(path: PathLike) -> bool:
    """A pipe or device must stay one."""
    return os.path.exists(path) and not os.path.isfile(path)


@contextmanager
def _draft_for(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error  # Not the draft.


def _fill(draft: Path, parts: Iterable[Part], mode: int | None, durable: bool) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(draft, flags, 0o666 if mode is None else 0o600), "wb") as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        file.writelines(parts)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _put(draft: Path, target: Path, durable: bool) -> None:
    draft.replace(target)
    if durable:
        _sync_names(target.parent)


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can, and the file is whole either way.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

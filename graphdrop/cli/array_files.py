"""Feeds from .npy and .npz files, and results to them. Pickles are never read."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from graphdrop.base.errors import unknown_name
from graphdrop.base.file_kinds import NUMPY, unreadable
from graphdrop.base.files import write_atomically
from graphdrop.ir.program import Program
from graphdrop.ir.types import Array


def read_feed(sources: Iterable[str], program: Program) -> dict[str, Array]:
    """The arrays for `program`'s inputs. A source is FILE.npz, NAME=FILE.npy or FILE.npy."""
    inputs = [x.name for x in program.inputs]
    feed: dict[str, Array] = {}
    for source in sources:
        name, path = _name_and_path(source, program)
        for key, array in _named(_read(path), name, path, inputs).items():
            if key in feed:
                raise ValueError(f"the input {key!r} is given twice, the second time by {path}")
            feed[key] = array
    return feed


def paths_in(sources: Iterable[str], program: Program) -> list[Path]:
    return [_name_and_path(source, program)[1] for source in sources]


def check_destination(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"cannot write arrays to {path}: the name must end in .npy or .npz")
    if path.suffix.lower() == ".npy" and len(set(names)) != 1:
        raise ValueError(f"{path} can hold one array, but the outputs are {names}; use .npz")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    contents = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(contents, *arrays.values())
    else:  # np.savez would take an output named "file" for its own argument.
        with zipfile.ZipFile(contents, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_atomically(path, [contents.getvalue()])


def _name_and_path(source: str, program: Program) -> tuple[str | None, Path]:
    """Names and paths may both hold "=", so the inputs' names decide where one ends."""
    known = sorted(program.lineage.input_names, key=len, reverse=True)
    if name := next((name for name in known if source.startswith(f"{name}=")), None):
        return name, Path(source[len(name) + 1 :]).expanduser()
    if "=" in source and not Path(source).exists():
        raise unknown_name("input", source.partition("=")[0], [x.name for x in program.inputs])
    return None, Path(source)


def _read(path: Path) -> Array | dict[str, Array]:
    with open(path, "rb") as file:
        try:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise unreadable(path, NUMPY, "expected a .npy or .npz file of plain arrays") from error


def _named(
    contents: Array | dict[str, Array], name: str | None, path: Path, inputs: Sequence[str]
) -> dict[str, Array]:
    if isinstance(contents, dict):
        # An archive often holds more than the model reads, such as the labels.
        if name is None and (used := {key: contents[key] for key in inputs if key in contents}):
            return used
        if len(contents) != 1 or (name is None and len(inputs) != 1):
            raise ValueError(f"{path} holds {list(contents)}, but the inputs are {inputs}")
        (contents,) = contents.values()
    if name is None and len(inputs) != 1:
        raise ValueError(f"say which of {inputs} {path} is for, as in NAME={path}")
    return {name or inputs[0]: contents}

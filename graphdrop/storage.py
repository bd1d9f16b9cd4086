"""Saving and loading. One safetensors file holds a program's text, its state and its counters."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from graphdrop.errors import FormatError
from graphdrop.files import PathLike, write_atomically
from graphdrop.ir.parsing import read_program
from graphdrop.ir.printing import format_program
from graphdrop.ir.program import Program
from graphdrop.ir.state import Counters, checked_integer
from graphdrop.ir.types import Array, type_of
from graphdrop.memory import HOST

FORMAT_VERSION = 1
# safetensors writes a longer header, which holds the program's text, but cannot read it back.
MAX_HEADER_BYTES = 100_000_000
# Put before a state's name if safetensors reserves it, or if it could pass for a constant's key.
_ESCAPE = "#state:"
_NOTE = "#note:"


def save(program: Program, path: PathLike) -> None:
    """Write the program and all it needs to resume. The old file survives any failure."""
    if not isinstance(program, Program):
        raise TypeError(f"save takes a Program and then a path, got {type(program).__name__}")
    tensors: dict[str, Array] = {}
    state, text = program.state, format_program(program, tensors)
    names = [variable.name for variable in program.declarations if variable.is_stored]
    with state.lock:
        tensors.update(zip(map(_key, names), state.resident(names, HOST), strict=True))
        if not program.is_test:
            tensors.update({_NOTE + name: array for name, array in state.notes.items()})
        counters = {**state.counters._asdict(), "draws": program.draws}
        metadata = {
            "graphdrop_format": str(FORMAT_VERSION),
            "program": text,
            "metadata": json.dumps(program.metadata),
            "counters": json.dumps({**counters, "numbering": program.lineage.counters}),
        }
        metadata["sha256"] = _checksum(metadata, tensors)
        contents = safetensors.numpy.save(tensors, metadata)
    if int.from_bytes(contents[:8], "little") > MAX_HEADER_BYTES:
        raise ValueError(f"the program's text is over {MAX_HEADER_BYTES} bytes, too long to save")
    write_atomically(path, [contents])


def load(path: PathLike) -> Program:
    """The program that `save` wrote. Nothing in the file is ever executed as Python."""
    path = os.fspath(path)
    with open(path, "rb"):  # For the usual errors about a missing file or a folder.
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = dict(file.metadata() or {})
            _check_version(path, metadata)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise FormatError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    if metadata.pop("sha256", None) != _checksum(metadata, tensors):
        raise FormatError(f"{path} is damaged or was altered: its checksum does not match")
    state = {key.removeprefix(_ESCAPE): tensors[key] for key in sorted(tensors, key=len)}
    program = read_program(metadata.get("program", ""), path, state, tensors)
    notes = (key for key in tensors if key.startswith(_NOTE))
    program.state.notes = {key.removeprefix(_NOTE): tensors[key] for key in notes}
    try:
        counters = json.loads(metadata["counters"])
        program.state.counters = Counters(*(counters[name] for name in Counters._fields))
        program.draws = counters["draws"]
        for name, count in counters["numbering"].items():
            program.lineage.reserve(name, checked_integer(name, count, 63) - 1)
        program.metadata = dict(json.loads(metadata.get("metadata", "{}")))
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} has unreadable counters or metadata: {error!r}") from error
    return program


def _key(name: str) -> str:
    return _ESCAPE + name if name == "__metadata__" or name.startswith("#") else name


def _check_version(path: str, metadata: Mapping[str, str]) -> None:
    version = metadata.get("graphdrop_format")
    if version is None:
        raise FormatError(f"{path} holds tensors but no graphdrop program, or is damaged")
    if version != str(FORMAT_VERSION):
        raise FormatError(
            f"{path} has format version {version}, but this graphdrop reads version "
            f"{FORMAT_VERSION}; a newer release may open it"
        )


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> str:
    types = {key: str(type_of(array)) for key, array in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, types], sort_keys=True).encode())
    for key in sorted(tensors):
        digest.update(tensors[key].reshape(-1).view(np.uint8))
    return digest.hexdigest()

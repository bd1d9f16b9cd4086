"""Saving and loading. One safetensors file holds a program's text, its state and its counters."""

from __future__ import annotations

import copyreg
import hashlib
import json
import os
import queue
import stat
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import numpy as np
import safetensors

from graphdrop.base.arguments import checked_integer
from graphdrop.base.background import meanwhile
from graphdrop.base.errors import FormatError
from graphdrop.base.file_kinds import SAFETENSORS, unreadable
from graphdrop.base.files import PathLike, drafted, write_atomically
from graphdrop.base.memory import HOST
from graphdrop.base.reading import read_arrays
from graphdrop.devices import cache
from graphdrop.devices.memo import remembered
from graphdrop.devices.placement import default_threads
from graphdrop.ir.lifetime import Orphan
from graphdrop.ir.op import nested_ops
from graphdrop.ir.parsing import read_program
from graphdrop.ir.printing import check_writable, format_program
from graphdrop.ir.program import Program
from graphdrop.ir.registry import unreserved_built_ins
from graphdrop.ir.state import Counters, State
from graphdrop.ir.types import SHORT_NAMES, Array, type_of
from graphdrop.ir.variable import Variable

# Version 2 has loops and the entry `built_in`. A file that needs neither is written as version 1.
FORMAT_VERSIONS = ("1", "2")
# The longest header, which holds the program's text, that safetensors reads.
MAX_HEADER_BYTES = 100_000_000
# Put before a state's name if safetensors reserves it, or if it could pass for a constant's key.
_ESCAPE = "#state:"
_NOTE = "#note:"
_DTYPES = {dtype: name.upper() for dtype, name in SHORT_NAMES.items()} | {np.dtype(np.uint8): "U8"}
_BY_CODE = {code: dtype for dtype, code in _DTYPES.items()}
_BYTES_WORTH_A_THREAD, _OPS_WORTH_REMEMBERING = 1 << 22, 16
_NO_CHECKSUM = "0" * 64


@dataclass
class Extras:
    """What goes with a state to and from files, though no op reads it."""

    # Arrays that a training program's file also holds, such as what `fit` resumes from.
    notes: dict[str, Array] = field(default_factory=dict)
    # The checksums of the files, by path, that the state was loaded from or saved to.
    files: dict[str, list[str]] = field(default_factory=dict)


_extras: WeakKeyDictionary[State, Extras] = WeakKeyDictionary()


def extras(state: State) -> Extras:
    return _extras.setdefault(state, Extras())


def save(program: Program, path: PathLike) -> None:
    """Write the program and all it needs to resume. The old file survives any failure."""
    if not isinstance(program, Program):
        raise TypeError(f"save takes a Program and then a path, got {type(program).__name__}")
    if _is_named_onnx(path):
        raise ValueError(f"save writes safetensors; for {path}, use graphdrop.onnx.save")
    with program.state.lock:
        metadata, tensors = _contents(program)
        known = extras(program.state).files.setdefault(os.path.abspath(path), [])

        def header(checksum: str) -> bytes:
            return _header(metadata | {"sha256": checksum}, tensors)

        data = map(_bytes_of, _in_file_order(tensors).values())
        if _is_large(tensors):  # Another thread hashes it while it goes to the disk.
            with (
                meanwhile(lambda: _checksum(metadata, tensors)) as checksum,
                drafted(path, [header(_NO_CHECKSUM), *data]) as draft,
            ):
                known.append(checksum())
                _overwrite_start(draft, header(known[-1]))
        else:
            known.append(_checksum(metadata, tensors))
            write_atomically(path, [header(known[-1]), *data])
        del known[:-1]  # Until here, an interruption may leave the old file or the new.


def _overwrite_start(path: Path, start: bytes) -> None:
    with ExitStack() as stack:
        if not (mode := path.stat().st_mode) & stat.S_IWUSR:  # The umask has made it read-only.
            path.chmod(mode | stat.S_IWUSR)
            stack.callback(path.chmod, mode)
        file = stack.enter_context(open(path, "r+b"))
        file.write(start)
        file.flush()
        os.fsync(file.fileno())


def _contents(program: Program) -> tuple[dict[str, str], dict[str, Array]]:
    """A file's metadata, less the checksum, and its live tensors. Hold the state's lock."""
    check_writable(program)
    tensors: dict[str, Array] = {}
    state, text = program.state, format_program(program, tensors)
    names = [variable.name for variable in program.declarations if variable.is_stored]
    tensors.update({_key(name): state.borrowed(name, HOST) for name in names})
    if not program.is_test:
        tensors.update({_NOTE + name: array for name, array in extras(state).notes.items()})
    counters = {**state.counters._asdict(), "draws": program.draws}
    metadata = {
        "graphdrop_format": "1",
        "program": text,
        "metadata": json.dumps(program.metadata),
        "counters": json.dumps({**counters, "numbering": program.lineage.counters}),
    }
    if built_ins := unreserved_built_ins(op.definition for op in nested_ops(program.ops)):
        metadata |= {"graphdrop_format": "2", "built_in": " ".join(built_ins)}
    return metadata, tensors


def _in_file_order(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The widest elements go first, which aligns them all."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))


def _header(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> bytes:
    """What precedes the data. The library's own writers copy every array twice, or skip fsync."""
    entries, end = dict[str, Any](__metadata__=metadata), 0
    for key, array in _in_file_order(tensors).items():
        span = end, (end := end + array.nbytes)
        entries[key] = {"dtype": _DTYPES[array.dtype], "shape": array.shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(f"the program's text is over {MAX_HEADER_BYTES} bytes, too long to save")
    return len(header).to_bytes(8, "little") + header


def _is_large(tensors: Mapping[str, Array]) -> bool:
    return bool(sum(array.nbytes for array in tensors.values()) >= _BYTES_WORTH_A_THREAD)


def _bytes_of(array: Array) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def load(path: PathLike) -> Program:
    """The program that `save` wrote. Nothing in the file is ever executed as Python."""
    path = os.fspath(path)
    try:
        metadata, tensors = _read(path)
    except FormatError:
        raise
    except (safetensors.SafetensorError, ValueError) as error:
        raise unreadable(path, SAFETENSORS, error) from error
    checksum = metadata.get("sha256", "")
    program = _program(metadata, tensors, path)
    extras(program.state).files[os.path.abspath(path)] = [checksum]
    return program


def _read(path: str) -> tuple[dict[str, str], dict[str, Array]]:
    """The metadata, and the tensors, checked. The library's reader would not align them."""
    with open(path, "rb") as raw, safetensors.safe_open(path, "numpy") as file:
        if not os.path.samestat(os.fstat(raw.fileno()), os.stat(path)):  # A save has replaced it.
            return _read(path)
        metadata, tensors = dict(file.metadata() or {}), {}
        _check_version(path, metadata)
        offsets, offset = {}, 8 + int.from_bytes(raw.read(8), "little")
        for key in file.offset_keys():  # The library has checked that they leave no gaps.
            part = file.get_slice(key)
            if (dtype := _BY_CODE.get(part.get_dtype())) is None:
                raise ValueError(f"graphdrop stores no tensor as {part.get_dtype()}")
            tensors[key], offsets[key] = HOST.empty(part.get_shape(), dtype), offset
            offset += tensors[key].nbytes
        places = [(_bytes_of(tensors[key]), offsets[key]) for key in sorted(tensors)]
        if _is_large(tensors):
            _read_large(raw, places, metadata, tensors, path)
        else:
            read_arrays(raw, places)
            _verify(metadata, _checksum(metadata, tensors), path)
    return metadata, tensors


def _read_large(
    file: BinaryIO,
    places: Sequence[tuple[Array, int]],
    metadata: Mapping[str, str],
    tensors: Mapping[str, Array],
    path: str,
) -> None:
    """SHA-256 is slow and serial. So the cache keeps the CRC-32s of data that has passed it."""
    digest = _digest_of_types(metadata, tensors)
    key = cache.key_of("verified", digest.hexdigest(), metadata.get("sha256", ""))
    known = cache.read(key)
    if known and known == repr(read_arrays(file, places, default_threads())).encode():
        return
    crcs, arrived = list[int](), queue.SimpleQueue[Array]()

    def hash_as_they_arrive() -> None:
        while (data := arrived.get()) is not None:
            digest.update(data)

    with meanwhile(hash_as_they_arrive) as finish:
        try:
            for data, offset in places:
                crcs += read_arrays(file, [(data, offset)])
                arrived.put(data)
        finally:
            arrived.put(None)
        finish()
    _verify(metadata, digest.hexdigest(), path)
    cache.write(key, repr(crcs).encode())


def _verify(metadata: Mapping[str, str], checksum: str, source: str) -> None:
    if metadata.get("sha256") != checksum:
        raise FormatError(f"{source} is damaged or was altered: its checksum does not match")


def _program(metadata: dict[str, str], tensors: dict[str, Array], source: str) -> Program:
    state = {key.removeprefix(_ESCAPE): tensors[key] for key in sorted(tensors, key=len)}
    built_ins = metadata.get("built_in", "").split()
    program = remembered(
        ["program", metadata["sha256"], source],
        lambda: read_program(metadata.get("program", ""), source, state, tensors, built_ins),
        outside=[tensors[key] for key in sorted(tensors)],
        is_kept=lambda program: len(program.ops) >= _OPS_WORTH_REMEMBERING,
    )
    program.state.take_over()
    notes = (key for key in tensors if key.startswith(_NOTE))
    extras(program.state).notes = {key.removeprefix(_NOTE): tensors[key].copy() for key in notes}
    try:
        counters = json.loads(metadata["counters"])
        program.state.counters = Counters(*(counters[name] for name in Counters._fields))
        if not isinstance(counters["epoch_was_set"], bool):
            raise TypeError("epoch_was_set must be true or false")
        program.draws = counters["draws"]
        for name, count in counters["numbering"].items():
            program.lineage.reserve(name, checked_integer(name, count, 63) - 1)
        program.metadata = dict(json.loads(metadata.get("metadata", "{}")))
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"{source} has unreadable counters or metadata: {error!r}") from error
    return program


def _unpickled(metadata: dict[str, str], tensors: dict[str, Array]) -> Program:
    _check_version("a copied program", metadata)
    _verify(metadata, _checksum(metadata, tensors), "a copied program")
    return _program(metadata, tensors, "a copied program")


def _reduce_program(program: Program) -> tuple[Any, ...]:
    with program.state.lock:
        metadata, tensors = _contents(program)
        metadata["sha256"] = _checksum(metadata, tensors)
        return _unpickled, (metadata, {key: array.copy() for key, array in tensors.items()})


def _reduce_variable(variable: Variable) -> tuple[Any, ...]:
    return Program.var, (variable.program, variable.name)


# `multiprocessing` and `copy.deepcopy` then do what saving and loading would.
copyreg.pickle(Program, _reduce_program)
copyreg.pickle(Variable, _reduce_variable)
copyreg.pickle(Orphan, _reduce_variable)


def _is_named_onnx(path: PathLike) -> bool:
    return os.fsdecode(path).lower().endswith(".onnx")


def _key(name: str) -> str:
    return _ESCAPE + name if name == "__metadata__" or name.startswith("#") else name


def _check_version(path: str, metadata: Mapping[str, str]) -> None:
    version = metadata.get("graphdrop_format")
    if version is None and not {"program", "sha256"} & metadata.keys():
        raise FormatError(
            f"{path} holds tensors but no graphdrop program; build the model, and give "
            "program.state.update the arrays from safetensors.numpy.load_file"
        )
    if version is None:
        raise FormatError(f"{path} is damaged: it has no format version")
    if version not in FORMAT_VERSIONS:
        raise FormatError(
            f"{path} has format version {version}, but this graphdrop reads up to version "
            f"{FORMAT_VERSIONS[-1]}; a newer release may open it"
        )


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> str:
    digest = _digest_of_types(metadata, tensors)
    for key in sorted(tensors):
        digest.update(_bytes_of(tensors[key]))
    return digest.hexdigest()


def _digest_of_types(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> hashlib._Hash:
    """The checksum before any data has gone into it."""
    others = {key: value for key, value in metadata.items() if key != "sha256"}
    types = {key: str(type_of(array)) for key, array in tensors.items()}
    return hashlib.sha256(json.dumps([others, types], sort_keys=True).encode())

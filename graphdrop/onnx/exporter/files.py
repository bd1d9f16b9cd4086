"""Writes an ONNX file, and its external data if it needs any, without a copy of the weights.

A data file is named after its contents and is written first. So it never replaces other data, and
the one rename of the model switches the pair.
"""

from __future__ import annotations

import glob
import hashlib
import mmap
import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from graphdrop.base.files import Part, PathLike, drafted, replace
from graphdrop.ir.types import Array
from graphdrop.onnx.standard import MAX_FILE_BYTES

# Smaller tensors stay inside, since shape inference reads no external data.
SMALLEST_EXTERNAL_BYTES = 1024
# A runtime can map the tensors that start on a page.
_PAGE_BYTES = 4096
_DIGITS = 16


def write_model(path: PathLike, model: ModelProto, weights: Mapping[str, Array]) -> None:
    """`weights` has the values of the initializers that lack data. `model` is used up."""
    with drafted_model(path, model, weights):
        pass


@contextmanager
def drafted_model(
    path: PathLike, model: ModelProto, weights: Mapping[str, Array]
) -> Iterator[Path]:
    """A draft that can be loaded. It takes the place of `path` unless the block fails."""
    target = Path(os.path.realpath(path))
    pattern = f"{glob.escape(_stem(target))}.{'[0-9a-f]' * _DIGITS}.data"
    data_files = [data for data in target.parent.glob(pattern) if _names(target, data)]
    try:
        if file_size(model, weights) > MAX_FILE_BYTES:
            weights = _move_out(path, model, weights, data_files)
        with drafted(path, _encoded(model, weights)) as draft:
            del model, weights  # The block may need their memory.
            yield draft
    finally:
        for data in data_files:
            # A copy of the model that was replaced shares its data.
            models = [target, *target.parent.glob("*.[oO][nN][nN][xX]")]
            with suppress(OSError):
                if not any(_names(each, data) for each in models):
                    data.unlink()


def file_size(model: ModelProto, weights: Mapping[str, Array]) -> int:
    """The bytes of the model as one file or, if that cannot be, a smaller number over the limit."""
    data = sum(len(_data(tensor, weights)) for tensor in _tensors(model))
    return data if data > MAX_FILE_BYTES else sum(map(len, _encoded(model, weights)))


def _tensors(model: ModelProto) -> Sequence[TensorProto]:
    return list(model.graph.initializer)


def _data(tensor: TensorProto, weights: Mapping[str, Array]) -> Part:
    if tensor.HasField("raw_data") or tensor.name not in weights:
        return tensor.raw_data
    array = weights[tensor.name]
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data


def _move_out(
    path: PathLike, model: ModelProto, weights: Mapping[str, Array], written: list[Path]
) -> dict[str, Array]:
    """Write the large tensors to a file that joins `written`, and return the other weights."""
    target = Path(os.path.realpath(path))
    is_beside = target.parent == Path(path).parent.resolve()
    if not is_beside or (target.exists() and not target.is_file()):
        raise ValueError(f"cannot write {path}: a model over 2 GiB needs a plain file in a folder")
    large = [t for t in _tensors(model) if len(_data(t, weights)) >= SMALLEST_EXTERNAL_BYTES]
    digest, places, end = hashlib.sha256(), [], 0
    for tensor in large:
        digest.update(contents := _data(tensor, weights))
        start = end + -end % _PAGE_BYTES * (len(contents) >= _PAGE_BYTES * 16)
        places.append((start - end, start, len(contents)))
        end = start + len(contents)
    digest.update(repr(places).encode())
    data = target.with_name(f"{_stem(target)}.{digest.hexdigest()[:_DIGITS]}.data")
    written += [data] * (not data.exists())
    pairs = list(zip(large, places, strict=True))
    parts = (part for tensor, (gap, *_) in pairs for part in (bytes(gap), _data(tensor, weights)))
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    replace(data, parts, mode, durable=True)
    for tensor, (_, start, length) in pairs:
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": data.name, "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
    moved = {tensor.name for tensor in large}
    rest = {name: array for name, array in weights.items() if name not in moved}
    if file_size(model, rest) > MAX_FILE_BYTES:
        raise ValueError(f"cannot write {path}: it takes over 2 GiB even without its weights")
    return rest


def _stem(target: Path) -> str:
    return target.name.encode(errors="replace")[:200].decode(errors="ignore")


def _names(model: Path, data: Path) -> bool:
    if not (model.is_file() and model.stat().st_size):
        return False
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return view.find(data.name.encode()) >= 0


def _encoded(model: ModelProto, weights: Mapping[str, Array]) -> list[Part]:
    """What protobuf would make of the model with its weights, which are only referred to."""
    tensors = [
        _with_field(tensor, "raw_data", [[_data(tensor, weights)]])
        if tensor.name in weights
        else [tensor.SerializeToString()]
        for tensor in model.graph.initializer
    ]
    return _with_field(model, "graph", [_with_field(model.graph, "initializer", tensors)])


def _with_field(message: Any, name: str, values: Iterable[Sequence[Part]]) -> list[Part]:
    """`message` on the wire, with the encoded `values` in place of those of one field."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    before = type(message)(**{f.name: value for f, value in fields if f.number < number})
    after = type(message)(**{f.name: value for f, value in fields if f.number > number})
    parts: list[Part] = [before.SerializeToString()]
    for value in values:
        parts += [_varint(number << 3 | 2) + _varint(sum(map(len, value))), *value]
    return [*parts, after.SerializeToString()]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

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
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from graphdrop.base.files import Part, PathLike, drafted, replace
from graphdrop.ir.types import Array
from graphdrop.onnx import graphs
from graphdrop.onnx.standard import MAX_FILE_BYTES
from graphdrop.onnx.wire import Piece, data_of, encoded, file_size, size_of

# Smaller tensors stay inside, since shape inference reads no external data.
SMALLEST_EXTERNAL_BYTES = 1024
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
        with drafted(path, map(_bytes, encoded(model, weights))) as draft:
            del model, weights  # The block may need their memory.
            yield draft
    finally:
        for data in data_files:
            # A copy of the model that was replaced shares its data.
            models = [target, *target.parent.glob("*.[oO][nN][nN][xX]")]
            with suppress(OSError):
                if not any(_names(each, data) for each in models):
                    data.unlink()


def _bytes(piece: Piece) -> Part:
    if isinstance(piece, bytes):
        return piece
    return np.ascontiguousarray(piece, piece.dtype.newbyteorder("<")).ravel().view(np.uint8).data


def _move_out(
    path: PathLike, model: ModelProto, weights: Mapping[str, Array], written: list[Path]
) -> dict[str, Array]:
    """Write the large tensors to a file that joins `written`, and return the other weights."""
    target = Path(os.path.realpath(path))
    is_beside = target.parent == Path(path).parent.resolve()
    if not is_beside or (target.exists() and not target.is_file()):
        raise ValueError(f"cannot write {path}: a model over 2 GiB needs a plain file in a folder")
    sized = [(tensor, size_of(data_of(tensor, weights))) for tensor in graphs.tensors_in(model)]
    # In this order, each tensor is aligned as well as its length allows, with no padding.
    sized.sort(key=lambda pair: -min(pair[1] & -pair[1], mmap.PAGESIZE))
    large = [(tensor, length) for tensor, length in sized if length >= SMALLEST_EXTERNAL_BYTES]
    digest = hashlib.sha256()
    for tensor, _ in large:
        digest.update(_bytes(data_of(tensor, weights)))
    data = target.with_name(f"{_stem(target)}.{digest.hexdigest()[:_DIGITS]}.data")
    written += [data] * (not data.exists())
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
    replace(data, (_bytes(data_of(tensor, weights)) for tensor, _ in large), mode, durable=True)
    moved, start = {tensor.name for tensor, _ in large if not tensor.HasField("raw_data")}, 0
    for tensor, length in large:
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": data.name, "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        start += length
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

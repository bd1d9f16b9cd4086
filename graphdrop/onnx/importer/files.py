"""Reads an untrusted ONNX file's bytes: its graph, and the tensors in and beside it."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from graphdrop.base.file_kinds import ONNX, unreadable
from graphdrop.base.memory import HOST
from graphdrop.ir.types import SHORT_NAMES, Array, DType
from graphdrop.onnx import graphs
from graphdrop.onnx.splitting import contents

MAX_AXES = 32
MAX_WEIGHT_ELEMENTS = 1 << 32
# What a model may take beyond its size on disk, by using the same data for several tensors.
MAX_REPEATED_BYTES = 1 << 28
_PIECE_BYTES = 1 << 24

DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in SHORT_NAMES}


def read_model(path: str) -> ModelProto:
    """The model, with its external data still unread."""
    with contents(path) as (_, data):
        return parsed(data, path)


def parsed(data: Any, path: str) -> ModelProto:
    model = ModelProto()
    try:
        with memoryview(data) as view:
            model.ParseFromString(view)
    except DecodeError as error:
        raise unreadable(path, ONNX, error) from error
    if not (model.graph.output and model.opset_import):
        raise unreadable(path, ONNX, "it has no outputs or opset")
    return model


def held_values(model: ModelProto, held: Mapping[int, Array]) -> dict[str, Array]:
    """By name, the values in the bytes that `split` held apart. What is no weight goes back."""
    values = {}
    for position, data in held.items():
        tensor = model.graph.initializer[position]
        dtype, is_outside = DTYPES.get(tensor.data_type), uses_external_data(tensor)
        fits = dtype and min(tensor.dims, default=0) >= 0 and len(tensor.dims) <= MAX_AXES
        fits = dtype and fits and math.prod(tensor.dims) * dtype.itemsize == data.nbytes
        is_plain = not tensor.HasField("segment") and is_outside == bool(tensor.external_data)
        if dtype and fits and is_plain and (is_outside or dtype.kind == "f"):
            values[tensor.name] = data.view(dtype).reshape(tensor.dims)
        elif not tensor.external_data:
            tensor.raw_data = data.tobytes()
    return values


class Outline(NamedTuple):
    # With those in its bodies and functions.
    nodes: int
    data_files: frozenset[Path]


def outline_of(path: Path) -> Outline:
    """A command asks several times, and each answer would take a reading of the whole file."""
    status = path.stat()
    return _outline(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4)
def _outline(path: Path, *version: int) -> Outline:
    model = read_model(str(path))
    return Outline(len(graphs.nodes_in(model)), frozenset(data_files(model, path.parent)))


def data_files(model: ModelProto, folder: Path) -> set[Path]:
    outside = filter(uses_external_data, graphs.tensors_in(model))
    return {folder / ExternalDataInfo(tensor).location for tensor in outside}


def read_tensors(
    tensors: Sequence[TensorProto], folder: str, any_type: bool = False
) -> list[Array]:
    """The tensors' values. The onnx package refuses external data from outside `folder`."""
    if sum(math.prod(map(abs, tensor.dims)) for tensor in tensors) > MAX_WEIGHT_ELEMENTS:
        raise ValueError(f"its tensors hold over {MAX_WEIGHT_ELEMENTS} elements")
    arrays, files, surplus = [], set(), 0
    for tensor in tensors:
        arrays.append(_read_tensor(tensor, folder, any_type))
        if uses_external_data(tensor):
            file = os.stat(os.path.join(folder, ExternalDataInfo(tensor).location))
            surplus += arrays[-1].nbytes - file.st_size * (file.st_ino not in files)
            files.add(file.st_ino)
            check_repeated(surplus)
    return arrays


def bring_inside(tensors: Sequence[TensorProto], folder: str) -> None:
    """Give the tensors that keep their data in other files that data, whatever their type."""
    outside = list(filter(uses_external_data, tensors))
    for tensor, array in zip(outside, read_tensors(outside, folder, any_type=True), strict=True):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def check_repeated(count: int) -> None:
    if count > MAX_REPEATED_BYTES:
        raise ValueError(f"its copies of the same tensors take over {MAX_REPEATED_BYTES} bytes")


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise ValueError(f"the element type {type_name(code)} is not supported")
    return DTYPES[code]


def type_name(code: int) -> str:
    is_named = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_named else f"number {code}"


def _read_tensor(tensor: TensorProto, folder: str, any_type: bool) -> Array:
    try:
        if not any_type:
            dtype_of(tensor.data_type)
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if uses_external_data(tensor) and tensor.data_type in DTYPES:
            return _read_external(tensor, folder)
        array = numpy_helper.to_array(tensor, folder)
        # Aligned now, so that the state need not hold a second copy.
        return HOST.copy_in(array) if array.dtype.kind == "f" and not any_type else array
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise ValueError(f"cannot read the tensor {tensor.name!r}: {error}") from error


def _read_external(tensor: TensorProto, folder: str) -> Array:
    """Piece by piece, so that a large tensor is never in memory twice."""
    info, dtype = ExternalDataInfo(tensor), DTYPES[tensor.data_type]
    start, size = info.offset or 0, math.prod(tensor.dims) * dtype.itemsize

    def piece(offset: int, length: int) -> Array:
        part = TensorProto(name=tensor.name, data_type=TensorProto.UINT8, dims=[length])
        part.data_location = TensorProto.EXTERNAL
        for key, value in {"location": info.location, "offset": offset, "length": length}.items():
            part.external_data.add(key=key, value=str(value))
        return numpy_helper.to_array(part, folder)

    piece(start, 0)  # It vets the location.
    available = os.path.getsize(os.path.join(folder, info.location)) - start
    if size > available or size != (available if info.length is None else info.length):
        raise ValueError(f"its external data does not have the length of {size} bytes it needs")
    array: Array = HOST.empty(tuple(tensor.dims), dtype)
    data = array.reshape(-1).view(np.uint8)
    for at in range(0, size, _PIECE_BYTES):
        data[at : at + _PIECE_BYTES] = piece(start + at, min(_PIECE_BYTES, size - at))
    return array

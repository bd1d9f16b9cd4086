"""A model's bytes on the wire, and their number, without a copy of its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import ModelProto, TensorProto

from graphdrop.ir.types import Array
from graphdrop.onnx import graphs
from graphdrop.onnx.standard import MAX_FILE_BYTES, varint

# An array stays one until it is written, since a transposed one must then be copied.
Piece: TypeAlias = bytes | Array


def file_size(model: ModelProto, weights: Mapping[str, Array]) -> int:
    """The bytes of the model as one file or, if that cannot be, a smaller number over the limit."""
    data = sum(size_of(data_of(tensor, weights)) for tensor in graphs.tensors_in(model))
    return data if data > MAX_FILE_BYTES else sum(map(size_of, encoded(model, weights)))


def data_of(tensor: TensorProto, weights: Mapping[str, Array]) -> Piece:
    # A body's tensor may have a weight's name.
    is_weight = tensor.name in weights and graphs.is_bare(tensor)
    return weights[tensor.name] if is_weight else tensor.raw_data


def size_of(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def encoded(model: ModelProto, weights: Mapping[str, Array]) -> list[Piece]:
    """What protobuf would make of the model with its weights, which are only referred to."""
    tensors: list[list[Piece]] = [
        _with_field(tensor, "raw_data", [[data_of(tensor, weights)]])
        if tensor.name in weights
        else [tensor.SerializeToString()]
        for tensor in model.graph.initializer
    ]
    return _with_field(model, "graph", [_with_field(model.graph, "initializer", tensors)])


def _with_field(message: Any, name: str, values: Iterable[Sequence[Piece]]) -> list[Piece]:
    """`message` on the wire, with the encoded `values` in place of those of one field."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    before = type(message)(**{f.name: value for f, value in fields if f.number < number})
    after = type(message)(**{f.name: value for f, value in fields if f.number > number})
    parts: list[Piece] = [before.SerializeToString()]
    for value in values:
        parts += [varint(number << 3 | 2) + varint(sum(map(size_of, value))), *value]
    return [*parts, after.SerializeToString()]

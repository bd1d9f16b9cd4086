"""Parts an ONNX file from its weights, so that they are read once, straight into their arrays.

It needs only protobuf's wire format, and not the onnx package, which is slow to import. It judges
nothing: whatever is unusual stays in the skeleton, for the importer to read or refuse.
"""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from graphdrop.base.errors import FormatError
from graphdrop.base.files import read_into
from graphdrop.base.memory import BYTE, HOST
from graphdrop.ir.types import Array
from graphdrop.onnx.standard import MAX_FILE_BYTES, varint

# The numbers of ModelProto's, GraphProto's and TensorProto's fields.
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA = 7, 5, 9, 13
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_FEWEST_BYTES, _MOST_FIELDS = 1 << 13, 1 << 20


class Split(NamedTuple):
    # The model, without the raw data of its large initializers.
    skeleton: bytes
    # By an initializer's position, the bytes that it had, or that it names in a file beside it.
    held: dict[int, Array]


def split(path: str) -> Split:
    with contents(path) as (file, data):
        try:
            return _Splitter(file, data, os.path.dirname(os.path.abspath(path))).split()
        except (LookupError, ValueError, OverflowError, OSError):
            return Split(data[:], {})


@contextmanager
def contents(path: str) -> Iterator[tuple[BinaryIO, bytes | mmap.mmap]]:
    """The open file, and its bytes."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
            raise FormatError(f"{path} is over 2 GiB, which no ONNX file can be")
        # An empty file, or a pipe, cannot be mapped.
        yield file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else file.read()


class _Field(NamedTuple):
    number: int  # 0 unless its length is given.
    start: int
    payload: int
    end: int


class _Splitter:
    def __init__(self, file: BinaryIO, data: bytes | mmap.mmap, folder: str) -> None:
        self.file, self.data, self.folder = file, data, folder
        self.held: dict[int, Array] = {}
        self.fields_seen = self.tensors_seen = 0
        self.taken: dict[int, int] = {}  # Bytes, by the inode of a file beside the model.

    def split(self) -> Split:
        whole = _Field(0, 0, 0, len(self.data))
        return Split(self.rebuilt(whole, (_GRAPH, _INITIALIZER)), self.held)

    def rebuilt(self, message: _Field, path: tuple[int, ...]) -> bytes:
        """The payload of `message`, without the data of the tensors at the end of `path`."""
        if not path:
            return self.tensor(message)
        parts = []
        for field in self.fields(message):
            if field.number == path[0]:
                inner = self.rebuilt(field, path[1:])
                parts += [varint(field.number << 3 | _DELIMITED), varint(len(inner)), inner]
            else:
                parts.append(self.data[field.start : field.end])
        return b"".join(parts)

    def tensor(self, message: _Field) -> bytes:
        data, fields, position = self.data, list(self.fields(message)), self.tensors_seen
        self.tensors_seen += 1
        raws, entries = ([f for f in fields if f.number == n] for n in (_RAW_DATA, _EXTERNAL_DATA))
        if len(raws) == 1 and not entries and (raw := raws[0]).end - raw.payload > _FEWEST_BYTES:
            self.held[position] = _read(self.file, raw.payload, raw.end - raw.payload)
            return data[message.payload : raw.start] + data[raw.end : message.end]
        if entries and not raws:
            pairs = ({f.number: data[f.payload : f.end] for f in self.fields(e)} for e in entries)
            self.hold_external(position, {pair[1]: pair[2] for pair in pairs})
        return data[message.payload : message.end]

    def hold_external(self, position: int, place: dict[bytes, bytes]) -> None:
        """Only from a plain file in the model's own folder, and no more than that file holds."""
        name, offset = place[b"location"].decode(), int(place.get(b"offset", 0))
        path = os.path.join(self.folder, name)
        if os.path.basename(name) != name or not stat.S_ISREG(os.lstat(path).st_mode):
            return
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
        with open(path, "rb", opener=lambda path, usual: os.open(path, usual | flags)) as file:
            status = os.fstat(file.fileno())
            length = int(place.get(b"length", status.st_size - offset))
            total = self.taken.get(status.st_ino, 0) + length
            if status.st_nlink != 1 or min(offset, length) < 0 or total > status.st_size:
                raise ValueError("the importer must vet this file")
            self.held[position], self.taken[status.st_ino] = _read(file, offset, length), total

    def fields(self, message: _Field) -> Iterator[_Field]:
        end = message.payload
        while (start := end) < message.end:
            tag, payload = self.number(start)
            if tag & 7 == _VARINT:
                _, end = self.number(payload)
            elif tag & 7 == _DELIMITED:
                length, payload = self.number(payload)
                end = payload + length
            else:
                end = payload + _FIXED_BYTES[tag & 7]
            self.fields_seen += 1
            if end > message.end or self.fields_seen > _MOST_FIELDS:
                raise ValueError("a field is cut off, or there are too many")
            yield _Field(tag >> 3 if tag & 7 == _DELIMITED else 0, start, payload, end)

    def number(self, at: int) -> tuple[int, int]:
        """The varint that starts here, and its end."""
        value = 0
        for i, byte in enumerate(self.data[at : at + 10]):
            value |= (byte & 127) << 7 * i
            if byte < 128:
                return value, at + i + 1
        raise ValueError("a number is cut off")


def _read(file: BinaryIO, offset: int, length: int) -> Array:
    return read_into(HOST.empty((length,), BYTE), file, offset)

"""Opens an ONNX file. One that was opened before needs neither the importer nor onnx itself."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import zlib
from typing import NamedTuple

from graphdrop.base.errors import import_extra
from graphdrop.devices.memo import remembered, version_of
from graphdrop.ir.program import Program
from graphdrop.onnx.source import SOURCES, Source
from graphdrop.onnx.splitting import Split, split


class _Imported(NamedTuple):
    program: Program
    source: Source
    # Whether all its data was in the `Split`, and none in other files.
    is_whole: bool


def load_file(path: str) -> Program:
    package = importlib.util.find_spec("onnx") or import_extra("onnx", extra="onnx").__spec__
    parts = split(path)
    # The importer looks at the weights too, as when it takes one with an infinity for a mask.
    digests = {position: (len(data), zlib.crc32(data)) for position, data in parts.held.items()}
    key = ["onnx", path, hashlib.sha256(parts.skeleton).hexdigest(), repr(digests)]
    program, source, _ = remembered(
        [*key, version_of(package.origin)],  # type: ignore[union-attr, arg-type]
        lambda: _imported(parts, path),
        outside=list(parts.held.values()),
        is_kept=lambda imported: imported.is_whole,
    )
    for op in program.ops:  # Or each pass would trace them all again, to verify its input.
        op.definition.infer([x.type for x in op.inputs], op.attrs, known=op.signature)
    if program.seed:  # It is 0 for a file with seeds of its own.
        program.seed = Program().seed
    SOURCES[program.lineage] = source
    return program


def _imported(parts: Split, path: str) -> _Imported:
    from graphdrop.onnx import graphs
    from graphdrop.onnx.importer.files import held_values, parsed
    from graphdrop.onnx.importer.model import to_program

    model = parsed(parts.skeleton, path)
    held = held_values(model, parts.held)
    outside = sum(tensor.data_location == tensor.EXTERNAL for tensor in graphs.tensors_in(model))
    read = sum(t.data_location == t.EXTERNAL and t.name in held for t in model.graph.initializer)
    program = to_program(model, path, os.path.dirname(os.path.abspath(path)), held=held)
    return _Imported(program, SOURCES[program.lineage], outside == read)

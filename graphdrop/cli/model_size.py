"""How many nodes and bytes an ONNX model has."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from graphdrop.ir.types import Array
from graphdrop.onnx import graphs
from graphdrop.onnx.importer.files import outline_of
from graphdrop.onnx.wire import file_size


class ModelSize(NamedTuple):
    """With those in its bodies, functions and external data."""

    nodes: int
    bytes: int

    @classmethod
    def of_model(cls, model: ModelProto, weights: Mapping[str, Array]) -> ModelSize:
        return cls(len(graphs.nodes_in(model)), file_size(model, weights))

    @classmethod
    def of_file(cls, path: Path) -> ModelSize:
        nodes, data_files = outline_of(path)
        return cls(nodes, sum(file.stat().st_size for file in (path, *data_files)))

    def exceeds(self, other: ModelSize) -> bool:
        return self.nodes > other.nodes or self.bytes > other.bytes

"""Decides which of a file's tensors train, which are other state, and which are constants."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import GraphProto, NodeProto

from graphdrop.ir.program import Program
from graphdrop.ir.scope import current_origin
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Kind, Variable
from graphdrop.layers.declarations import constant
from graphdrop.onnx import graphs
from graphdrop.onnx.importer.files import check_repeated
from graphdrop.onnx.standard import CELLS

# The inputs that are weights even if they have one element, or come from a Constant node.
_WEIGHTS = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "GRU": (1, 2, 3),
    "Gather": (0,),
    "Gemm": (1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LSTM": (1, 2, 3, 7),
    "LayerNormalization": (1, 2),
    "MatMul": (1,),
    "PRelu": (1,),
    "RMSNormalization": (1,),
    "RNN": (1, 2, 3),
}
_STATISTICS = {"BatchNormalization": (3, 4)}
_SPREADS = ("Expand", "Identity", "Slice", "Squeeze", "Tile", "Unsqueeze")
# paddle2onnx writes parameters as Constant nodes, and only their names tell them from its own.
_MADE_BY_PADDLE2ONNX = re.compile(r"(p2o|helper|auto)\.|#|.*\.tmp_\d")


def _biases(nodes: Iterable[NodeProto]) -> set[str]:
    """What is added to a product or convolution, by each of its names through reshapes."""
    products: set[str] = set()
    sources: dict[str, str] = {}
    biases: set[str] = set()
    for node in nodes:
        if node.op_type in ("MatMul", "Conv", "ConvTranspose"):
            products.update(node.output)
        elif node.op_type in ("Identity", "Reshape", "Unsqueeze"):
            sources[node.output[0]] = node.input[0]
            products.update(node.output if node.input[0] in products else ())
        elif node.op_type == "Add" and products.intersection(node.input):
            for name in node.input:
                while name not in biases:
                    biases.add(name)
                    name = sources.get(name, name)
    return biases


def _first_states(nodes: Sequence[NodeProto]) -> set[str]:
    """What recurrences start from, by each of its names through expansions and slices."""
    states: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in CELLS:
            states.update(node.input[5:7])
        elif graphs.operator_of(node) == "Loop":
            fixed = graphs.passed_through(graphs.bodies(node)[0], len(node.input) - 2)
            states.update(name for at, name in enumerate(node.input[2:]) if at not in fixed)
        elif node.op_type == "Scan":
            states.update(node.input)
        elif node.op_type in _SPREADS and node.output[0] in states:
            states.add(node.input[0])
    return states


class Tensors:
    """The file's tensors by name. Each joins the program when it is first read."""

    def __init__(self, program: Program, initializers: dict[str, Array], graph: GraphProto) -> None:
        nodes = list(graphs.walk(graph.node))
        self.arrays = initializers
        self._program = program
        self._initializers = set(initializers)
        # For each copy of a tensor, that tensor's name.
        self.originals: dict[str, str] = {}
        self._first_names: dict[int, str] = {}
        self._repeated = 0
        self._uses = Counter(graphs.read_in(graph))
        self._in_weight_position = {
            name
            for node in nodes
            for position, name in enumerate(node.input)
            if position in _WEIGHTS.get(node.op_type, ())
        }
        self._biases, self._first_states = _biases(nodes), _first_states(nodes)
        self._inner_names = graphs.all_names(graph) - graphs.own_names(graph)
        self.added: list[str] = []
        self._is_paddles = "PaddlePaddle" in graph.name

    def add(self, array: Array, name: str, is_initializer: bool = False) -> str:
        """The name for a tensor that the main graph does not store. A body's keeps its own."""
        if name not in self._inner_names or name in self.arrays or name.isdecimal():
            name = self._program.lineage.fresh("#tensor", self._uses)
        self.arrays[name] = array
        self.added.append(name)
        self._initializers.update([name] * is_initializer)
        return name

    def named(self, name: str, original: str) -> str:
        """Exporters store equal weights once and copy them by Identity. They must train apart."""
        if self._is_paddles_parameter(original):  # There it only stands for a cast.
            return original
        self.arrays[name] = self.arrays[original]
        self._initializers.update([name] * (original in self._initializers))
        if original in self._uses:
            self.originals[name] = self.originals.get(original, original)
        return name

    def variable(self, name: str, reader: str = "", position: int = 0) -> Variable:
        is_declared = name in self._program.variables
        if position in _STATISTICS.get(reader, ()):
            # They are updated in training, so one that the file shares is copied.
            if self._uses[name] <= 1 and not is_declared:
                return self._declare(name, name, "state")
            copy = self._program.lineage.fresh(f"{name}#", self._uses)
            self.originals[copy] = self.originals.get(name, name)
            return self._declare(copy, name, "state")
        if is_declared:
            return self._program.var(name)
        if position in _WEIGHTS.get(reader, ()):
            self._in_weight_position.add(name)
        return self._declare(name, name, "parameter" if self._trains(name) else None)

    def _declare(self, name: str, source: str, kind: Kind | None) -> Variable:
        array = self.arrays[source]
        self._repeated += array.nbytes * (self._first_names.setdefault(id(array), name) != name)
        check_repeated(self._repeated)
        if kind is None:
            return constant(array, name=name)
        return self._program.store(name, array, kind, current_origin().location, is_fixed=True)

    def _trains(self, name: str) -> bool:
        array = self.arrays[name]
        if array.dtype.kind != "f" or not array.ndim or not array.size:
            return False
        if self._is_paddles and name.startswith("helper.constant."):
            return False
        if name in self._first_states and name not in self._biases and not array.any():
            return False
        is_weight = (
            name in self._in_weight_position
            or self._is_paddles_parameter(name)
            or (
                name in self._biases and (array.ndim == 1 or (self._is_paddles and array.size == 1))
            )
            or (name in self._initializers and array.size > 1)
        )
        return is_weight and bool(np.isfinite(array).all())  # An attention mask has infinities.

    def _is_paddles_parameter(self, name: str) -> bool:
        return self._is_paddles and not _MADE_BY_PADDLE2ONNX.match(name)

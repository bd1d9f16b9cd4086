"""Builds a program from an ONNX model, node by node. One that cannot be read is an opaque op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from graphdrop import ops
from graphdrop.base.errors import FormatError, reason_at
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin
from graphdrop.ir.sizes import Dim, Requirement, Size, symbol
from graphdrop.ir.types import FOREIGN, INT32, Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs
from graphdrop.onnx.importer.attention_masks import mask_values
from graphdrop.onnx.importer.checking import checked
from graphdrop.onnx.importer.evaluation import MAX_ELEMENTS, NotKnownError
from graphdrop.onnx.importer.files import DTYPES, MAX_AXES, type_name
from graphdrop.onnx.importer.nodes import NodeReader, Operand, value_of
from graphdrop.onnx.importer.opaque import Opaques
from graphdrop.onnx.importer.operators.node import InvalidNodeError
from graphdrop.onnx.importer.operators.random import stream_of
from graphdrop.onnx.importer.translating import Translator
from graphdrop.onnx.importer.weights import Tensors
from graphdrop.onnx.metadata import metadata_of, note_input_types
from graphdrop.onnx.source import SOURCES, Recipe, Source
from graphdrop.onnx.wire import file_size

# What exporters call a size that they know nothing about, and so is not the same everywhere.
_UNNAMED = ("", "?", "None", "-1")
_NARROW_INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
# The readers take a file at its word, so a node may fail in any of these ways.
_FAILURES = (ValueError, TypeError, ArithmeticError, LookupError)


def to_program(
    model: ModelProto,
    source: str,
    folder: str = "",
    strict: bool = False,
    held: Mapping[str, Array] = {},
) -> Program:
    """The program that `model` describes, which uses it up. Errors name `source`.

    If `strict`, a node that cannot be read is an error. Some initializers may be `held` apart.
    """
    with _blaming(source):
        importer = _Importer(*checked(model, folder, held), source, strict)
    for node in importer.graph.node:
        is_sealed = importer.seals(node)
        with importer.building(f"the {node.op_type} node {graphs.label(node)!r}", is_sealed):
            importer.read(node)
    return importer.finish()


@contextmanager
def _blaming(location: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        reason = reason_at(error, location)
        raise FormatError(f"cannot load {location}: {reason}") from error


class _Importer:
    def __init__(
        self, model: ModelProto, arrays: dict[str, Array], source: str, strict: bool
    ) -> None:
        self.model, self.graph, self.source, self.strict = model, model.graph, source, strict
        self.program = _program_for(model)
        self.program.metadata = metadata_of(model)
        self.tensors, self.translator = Tensors(self.program, arrays, self.graph), Translator(model)
        self.reader = NodeReader(self.program, self.tensors, self.translator)
        self.values: dict[str, Operand] = {name: name for name in arrays}
        self.keep_their_form = mask_values(self.graph) | _reshaped_stacks(self.graph)
        # What follows from a Squeeze without axes, which at run time may remove more of them.
        self.of_unsure_rank: set[str] = set()
        self.read_names = set(graphs.read_in(self.graph))
        dims = (dim for value in self.graph.input for dim in value.type.tensor_type.shape.dim)
        self.fresh_size = partial(self.program.lineage.fresh, taken={dim.dim_param for dim in dims})
        self.opaques = Opaques(self.translator, self.reader.settings, partial(self.fresh_size, "m"))
        foreign = dict(_foreign_tensors(self.graph))
        self._declare([x for x in self.graph.input if x.name not in arrays.keys() | foreign])
        for name, graph in foreign.items():
            with self.building(f"the tensor {name!r}"):
                element = type_name(graph.output[0].type.tensor_type.elem_type)
                why = "it is sparse" if graph.sparse_initializer else f"it holds {element} values"
                self._bind(name, self.opaques.add_tensor(graph, why), is_new=True)

    @contextmanager
    def building(self, part: str, is_sealed: bool = False) -> Iterator[None]:
        location = f"{part} of {self.source}"
        with _blaming(location), Building(self.program, Origin(location, is_sealed=is_sealed)):
            yield

    def seals(self, node: NodeProto) -> bool:
        """Whether passes must leave the node as it is."""
        if self.of_unsure_rank and not self.of_unsure_rank.isdisjoint(graphs.reads(node)):
            self.of_unsure_rank.update(node.output)
            return True
        # The positions of a pool's peaks take dozens of ops.
        has_positions = node.op_type == "MaxPool" and any(node.output[1:])
        return has_positions or not self.keep_their_form.isdisjoint(node.output)

    def read(self, node: NodeProto) -> None:
        if self.read_names.isdisjoint(node.output):
            return
        with self.program.recording() as added:
            results = self._results(node)
        if any(op.definition is ops.squeeze_all for op in added):
            self.of_unsure_rank.update(node.output)
        unnamed = {y for op in added for y in op.outputs if y.is_temporary}
        for name, result in results.items():
            if isinstance(result, str):
                self.values[name] = self.tensors.named(name, result)
            else:
                self._bind(name, result, result in unnamed)
                unnamed.discard(result)

    def _results(self, node: NodeProto) -> dict[str, Operand]:
        operands = {name: self.values[name] for name in graphs.reads(node)}
        failure: Exception | None = None
        if not self.translator.can_read(node):
            why = "its operator is not supported"
        elif foreign := self._foreign(operands):
            why = foreign
        else:
            try:
                with self.program.transaction():
                    wanted = [name in self.read_names for name in node.output]
                    return self.reader.results(node, self.values, wanted, self.translator.opset)
            except InvalidNodeError:
                raise
            except _FAILURES as error:
                failure, why = error, reason_at(error, current_origin().location)
        inputs = {name: self.reader.variable(x) for name, x in operands.items()}
        try:
            # Runtimes take loops whose bodies declare types that strict inference refuses.
            is_checked = failure and node.op_type not in graphs.LOOPS
            if self.strict or (is_checked and not self.opaques.is_valid(node, inputs)):
                raise failure or ValueError(why)
        finally:
            del failure  # Its traceback holds this frame, and so the program.
        why = why.partition("\n")[0].replace(f" of {self.source}", "")
        names = [name for name in node.output if name in self.read_names]
        return dict(zip(names, self.opaques.add(node, inputs, names, why), strict=True))

    def _foreign(self, operands: dict[str, Operand]) -> str | None:
        for name, x in operands.items():
            if isinstance(x, Variable) and x.dtype == FOREIGN:
                return f"its input {name!r} is {_spelt(self.opaques.foreign[x])}"
        return None

    def finish(self) -> Program:
        """The program without the chains that were evaluated or replaced."""
        program, outputs = self.program, []
        for name in (output.name for output in self.graph.output):
            with self.building(f"the output {name!r}"):
                value = self.reader.variable(self.values[name])
                is_named = name in program.variables
                outputs.append(program.var(name) if is_named else ops.identity(value, name=name))
        outputs = self._with_assumptions(outputs)
        kept = needed_ops(program.ops, outputs)
        in_use = {*program.inputs, *program.needed_declarations(kept, outputs)}
        known = self._known()
        for unused in set(program.declarations) - in_use:
            program.state.remove(unused.name)
        result = program.extract(kept, [v for v in program.declarations if v in in_use], outputs)
        SOURCES[result.lineage] = self._record(result, known)
        return result

    def _with_assumptions(self, outputs: list[Variable]) -> list[Variable]:
        """The outputs, which still check what was assumed of the values read only for a shape."""
        program = self.program
        kept = needed_ops(program.ops, outputs)
        checked = {need[:3] for op in kept for need in op.signature.requirements}
        shapes = (n.input[0] for n in self.graph.node if n.op_type in graphs.SHAPE_READERS)
        read = [x for name in shapes if isinstance(x := self.values.get(name), Variable)]
        assumed = [
            op.outputs[0]
            for op in needed_ops(program.ops, read)
            for need in op.signature.requirements
            if need[:3] not in checked and _is_a_guess(op, need)
        ]
        wrapped = {}
        for y in dict.fromkeys(outputs) if assumed else ():
            if y.producer and y.dtype != FOREIGN:
                with self.building(f"the output {y.name!r}"):
                    name, temporary = y.name, program.fresh_name("")
                    program.rename(y, Variable(program, temporary, y.type, "result", ""))
                    wrapped[y] = self.values[name] = ops.with_sizes_of(y, *assumed, name=name)
        return [wrapped.get(y, y) for y in outputs]

    def _known(self) -> dict[str, Array]:
        known, varying = {}, set(self.program.declarations)
        for op in self.program.ops:
            if not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
            elif op.definition is not ops.fill_constant:
                for y in op.outputs:
                    with suppress(*_FAILURES, NotKnownError):
                        array = self.reader.settings(y)  # It has met most of them already.
                        if array.dtype != object and array.size <= MAX_ELEMENTS:
                            known[y.name] = array
        return known

    def _record(self, program: Program, known: dict[str, Array]) -> Source:
        arrays = self.tensors.arrays
        bare = {
            t.name: arrays[t.name]
            for t in self.graph.initializer
            if t.name in arrays and graphs.is_bare(t)
        }
        nbytes = file_size(self.model, bare)
        weights = [
            n for n in self.graph.node if n.op_type == "Constant" and n.output[0] in program.state
        ]
        for node in weights:
            node.ClearField("attribute")
        return Source(
            self.model.SerializeToString(),
            nbytes,
            {name: array for name, array in bare.items() if name not in program.state},
            {name: Recipe.of(value) for name, value in program.variables.items()},
            {name: x if isinstance(x, str) else x.name for name, x in self.values.items()},
            self.tensors.originals,
            {name: arrays[name] for name in self.tensors.added if name in program.state},
            known,
            self.keep_their_form | self.of_unsure_rank,
        )

    def _declare(self, inputs: list[ValueInfoProto]) -> None:
        def size_of(dim: Any) -> Dim:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return int(dim.dim_value)
            return symbol(self.fresh_size("n") if dim.dim_param in _UNNAMED else dim.dim_param)

        others = [node for node in self.graph.node if graphs.operator_of(node) != "Cast"]
        not_only_cast = {name for node in others for name in graphs.reads(node)}
        not_only_cast.update(y.name for y in self.graph.output)
        unusual = []
        for value in inputs:
            declared = value.type.tensor_type
            dtype = DTYPES.get(declared.elem_type) if declared.HasField("shape") else None
            if dtype is None:
                unusual.append(value)
                is_narrow = declared.elem_type in _NARROW_INTEGERS and declared.HasField("shape")
                dtype = INT32 if is_narrow and value.name not in not_only_cast else FOREIGN
            type = TensorType(dtype, tuple(map(size_of, declared.shape.dim)))
            x = self.values[value.name] = self.program.declare(
                value.name, type, "input", self.source
            )
            if dtype == FOREIGN:
                own = self.opaques.foreign[x] = graphs.copied(value.type)
                for dim, size in zip(own.tensor_type.shape.dim, x.shape, strict=True):
                    if not isinstance(size, int):
                        dim.dim_param = str(size)
        note_input_types(self.program.metadata, unusual)

    def _bind(self, name: str, value: Variable, is_new: bool) -> None:
        """A node that changes nothing leaves no op, so its result goes by its input's name."""
        if value.ndim > MAX_AXES:
            raise ValueError(f"its result has over {MAX_AXES} axes")
        if is_new:
            self.program.rename(value, Variable(self.program, name, value.type, "result", ""))
        self.values[name] = value


def _reshaped_stacks(graph: GraphProto) -> set[str]:
    """Such a Reshape only seems idle: a Loop of no turns does not know the sizes of its rows."""
    stacks = {y for n in graph.node if n.op_type == "Loop" for y in n.output[len(n.input) - 2 :]}
    return {n.output[0] for n in graph.node if n.op_type == "Reshape" and n.input[0] in stacks}


def _is_a_guess(op: Op, need: Requirement) -> bool:
    """Whether the file is valid without it: a size may be fed as 1, to broadcast or be squeezed."""
    are_inputs = all(isinstance(size, Size) and size.name for size in (need.left, need.right))
    return (need.relation == "==" and are_inputs) or op.definition is ops.squeeze_all


def _foreign_tensors(graph: GraphProto) -> Iterator[tuple[str, GraphProto]]:
    """Each initializer that no array of ours holds, as a graph of it alone."""
    for tensor in graph.initializer:
        if tensor.data_type not in DTYPES:
            y = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            yield y.name, GraphProto(initializer=[tensor], output=[y])
    for sparse in graph.sparse_initializer:
        y = helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims)
        yield y.name, GraphProto(sparse_initializer=[sparse], output=[y])


def _spelt(type: Any) -> str:
    if not type.HasField("tensor_type"):
        return f"a {(type.WhichOneof('value') or 'value of no known type').replace('_', ' ')}"
    element = type_name(type.tensor_type.elem_type)
    return element if type.tensor_type.HasField("shape") else f"{element} of unknown rank"


def _program_for(model: ModelProto) -> Program:
    """An empty program that will not give its own ops the file's names or streams."""
    nodes = graphs.nodes_in(model)
    seeds = [
        a for n in nodes for a in n.attribute if a.name == "seed" and a.type in (a.INT, a.FLOAT)
    ]
    program = Program(seed=0 if seeds else None)  # A file with seeds asks for repeatable draws.
    for seed in seeds:
        program.lineage.reserve("#streams", stream_of(value_of(seed)) or 0)
    for name in graphs.own_names(model.graph):
        if name.isdecimal() and len(name) < 19:
            program.lineage.reserve("", int(name))
    return program

"""Writes a program as an ONNX model: by the nodes it was loaded from, or else by the writers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from graphdrop.base.arguments import integer
from graphdrop.distributed.parallelize import is_data_parallel, single_process
from graphdrop.ir.op import needed_ops
from graphdrop.ir.program import Program, checked_program
from graphdrop.ir.sizes import Size, symbols_in
from graphdrop.ir.types import FOREIGN, Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs
from graphdrop.onnx.exporter import loops as loop_writer  # noqa: F401 (it adds to WRITERS)
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.reuse import Reuse, is_pure
from graphdrop.onnx.exporter.writing import with_a_writer, write_ops
from graphdrop.onnx.metadata import add_metadata, input_types
from graphdrop.onnx.source import SOURCES, Source
from graphdrop.onnx.wire import file_size
from graphdrop.ops.opaque import OPAQUE
from graphdrop.transforms.lowering import lower

OLDEST_OPSET, USUAL_OPSET = 13, 18
NEWEST_OPSET = 28  # The newest that ONNX Runtime accepts.
_NEWEST_WITH_DRAWS = 21  # ONNX Runtime has no kernels for the later random operators.


def to_model(program: Program, opset: int | None) -> tuple[ModelProto, dict[str, Array]]:
    """The model, and by name the arrays of the initializers that it leaves without data."""
    checked_program(program)
    program = single_process(program) if is_data_parallel(program) else program
    if not program.outputs:
        raise ValueError("the program has no outputs to export")
    source = SOURCES.get(program.lineage)
    opaque = (graphs.unpacked(op.attrs["node"]) for op in program.ops if op.definition in OPAQUE)
    origin = source.model if source else next(opaque, None)
    own = origin and (graphs.opset_of(origin) or onnx.defs.onnx_opset_version())
    if own and opset is None and own < USUAL_OPSET:
        with suppress(ValueError):  # What the passes made may need a later opset.
            return _Export(program, own, source).model()
    elif own and opset is None and own > _NEWEST_WITH_DRAWS and _adds_draws(program, source):
        opset = _NEWEST_WITH_DRAWS
    elif own and (opset is None or integer("opset", opset) == own):
        return _Export(program, own, source).model()
    opset = USUAL_OPSET if opset is None else integer("opset", opset)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ValueError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, got {opset}")
    return _Export(program, opset, None).model()


def _adds_draws(program: Program, source: Source | None) -> bool:
    """Whether a live dropout will be written as a random operator, of which its file had none."""
    if source and graphs.draws(graphs.nodes_in(source.model), {}):
        return False
    needed = needed_ops(program.ops, program.outputs)
    live = [op for op in needed if op.is_random and op.definition not in OPAQUE]
    if source and not program.is_test:  # The file's own Dropout nodes are written as they were.
        return any(op.outputs[0].name not in source.recipes for op in live)
    return bool(live)


class _Plan(NamedTuple):
    # In the program's order.
    needed: list[Variable]
    # The values that the file's nodes will give, and those that they read or that are outputs.
    reused: set[Variable]
    leaves: set[Variable]


class _Export:
    def __init__(self, program: Program, opset: int, source: Source | None) -> None:
        self.program, self.source, self.outputs = program, source, dict.fromkeys(program.outputs)
        self.builder = Builder(opset, program, source.model if source else None)
        self.reuse = source and Reuse(program, source, self.builder)
        self.input_types = input_types(program.metadata)
        # The inputs that the writers read, or take a size from.
        self.fed: set[str] = set()

    def model(self) -> tuple[ModelProto, dict[str, Array]]:
        builder, source = self.builder, self.source
        names = self._give_names(self._add_values())
        if source:
            model = _without_nodes(source.model)
        else:
            opsets = [helper.make_opsetid("", builder.opset)]
            oldest = helper.find_min_ir_version_for(opsets)  # Runtimes refuse a newer IR.
            graph = GraphProto(name="graphdrop")
            model = helper.make_model(
                graph, opset_imports=opsets, ir_version=oldest, producer_name="graphdrop"
            )
            model.ir_version = max(oldest, builder.ir_version)
            model.opset_import.extend(
                helper.make_opsetid(*each) for each in builder.domains.items()
            )
        self._fill(model.graph, names)
        model.functions.extend(graphs.called(model.graph.node, builder.functions).values())
        if source:
            order = {key: at for at, key in enumerate(builder.source_functions)}
            model.functions.sort(key=lambda f: order.get((f.domain, f.name, f.overload), -1))
        add_metadata(model, self.program)
        stored = (tensor.name for tensor in model.graph.initializer)
        weights = {name: builder.weights[name] for name in stored if name in builder.weights}
        if source:
            self._complete_outputs(model, weights, source.nbytes)
            if self.program.is_test and file_size(model, weights) > source.nbytes:
                weights = self._save_bytes(model, weights, source)
        return model, weights

    def _save_bytes(
        self, model: ModelProto, weights: dict[str, Array], source: Source
    ) -> dict[str, Array]:
        """A tiny model can grow by its names alone: even "Identity" is longer than "Dropout"."""
        model.ClearField("producer_name")
        _repeat_for_identities(model.graph)
        known = {*source.values, *(x.name for x in (*model.graph.input, *model.graph.output))}
        names = {name: self.builder.fresh("w") for name in weights if name not in known}
        for node in model.graph.node:
            graphs.rename(node, names)
        for tensor in model.graph.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        return {names.get(name, name): array for name, array in weights.items()}

    def _complete_outputs(
        self, model: ModelProto, weights: Mapping[str, Array], limit: int
    ) -> None:
        """The standard wants each output's shape, but an optimized file must not grow."""
        for declared, y in zip(model.graph.output, self.program.outputs, strict=True):
            if y.dtype != FOREIGN and not declared.type.tensor_type.HasField("shape"):
                whole = self._described(y).type
                size = file_size(model, weights) + whole.ByteSize()
                if not self.program.is_test or size <= limit:
                    declared.type.CopyFrom(whole)

    def _add_values(self) -> dict[Variable, str]:
        """Add the nodes. Returns what they call the outputs, and the results that have names."""
        builder, reuse, plan = self.builder, self.reuse, self._plan()
        names = {x: self._input(x) for x in self.program.inputs}
        made = [y for y in plan.needed if y.producer and y not in plan.reused]
        wanted = [y for y in made if y in plan.leaves or not self._is_unnamed(y)]
        # The writers go first, in one lowering, so stand-ins name what the file's nodes will give.
        stand_ins = {y: builder.fresh("#") for y in plan.needed if y in plan.reused}
        written, settled = self._lowered(wanted, names | stand_ins), dict[str, str]()
        builder.check_opset()
        for y in plan.needed:
            if reuse and y in plan.reused:
                names[y] = settled[stand_ins[y]] = reuse.write(y)
            elif y in written:
                names[y] = settled.get(written[y], written[y])
            elif y.is_stored and y in self.outputs:
                names[y] = self._weight(y)
            if reuse and y in names:
                reuse.note(y, names[y])
        builder.rename(settled)
        named = (y for y in names if y.producer and not self._is_unnamed(y))
        return {y: names[y] for y in (*self.outputs, *named)}

    def _plan(self) -> _Plan:
        reused, leaves = set[Variable](), set(self.outputs)
        needed = {*self.outputs, *self.program.inputs}
        for op in reversed(self.program.ops):
            results = [y for y in op.outputs if y in needed]
            plans = [self.reuse.plan(y) if self.reuse else None for y in results]
            if all(plan is not None for plan in plans):
                reused.update(results)
                for plan in plans:
                    leaves.update(plan or ())
                    needed.update(plan or ())
            else:
                needed.update(op.inputs)
        values = [*self.program.declarations, *(y for op in self.program.ops for y in op.outputs)]
        return _Plan([value for value in values if value in needed], reused, leaves)

    def _input(self, x: Variable) -> str:
        is_narrow = x.name in self.input_types and x.dtype != FOREIGN
        return self.builder.widened_input(x.name) if is_narrow else x.name

    def _is_unnamed(self, value: Variable) -> bool:
        return value.is_temporary and not (self.source and value.name in self.source.values)

    def _weight(self, value: Variable) -> str:
        if self.reuse:
            return self.reuse.weight(value)
        if value.name in self.builder.weights:
            return value.name
        return self.builder.weight(value.name, self.builder.arrays[value.name])

    def _lowered(
        self, wanted: Sequence[Variable], given: Mapping[Variable, str]
    ) -> dict[Variable, str]:
        """Write `wanted` through the writers, from the values that are `given` these names."""
        builder, program = self.builder, self.program
        results = [y for y in given if y.producer]
        lowered = lower(program, wanted, with_a_writer(builder.opset), update=False, given=results)
        ops = needed_ops(lowered.ops, lowered.results)
        read = {*lowered.results, *(x for op in ops for x in op.inputs)}
        self.fed = {x.name for x in lowered.feeds if x in read or symbols_in(x.shape)}
        names = {x: given[program.var(x.name)] for x in lowered.feeds}
        names |= {x: self._weight(program.var(x.name)) for x in lowered.state if x in read}
        for x in lowered.feeds:
            builder.note_sizes(x, names[x])
        write_ops(builder, ops, names)
        return {y: names[twin] for y, twin in zip(wanted, lowered.results, strict=True)}

    def _give_names(self, written: Mapping[Variable, str]) -> dict[str, str]:
        """Name nodes' results after the program's values. An output gets an Identity if need be.

        Returns the former name of each output.
        """
        builder, outputs = self.builder, set(self.outputs)
        free = {name for node in builder.nodes for name in node.output}
        free.difference_update(y.name for y in outputs if written[y] == y.name)
        renamed: dict[str, str] = {}
        for value, name in written.items():
            if name in free:
                free.remove(name)
                renamed[name] = value.name
            elif value in outputs and name != value.name:
                renamed[builder.node("Identity", name)] = value.name
        for name in set(renamed.values()).intersection(builder.taken).difference(renamed):
            renamed[name] = builder.fresh("")  # It is another value's now.
        builder.rename({old: new for old, new in renamed.items() if old != new})
        return {y.name: written[y] for y in self.outputs}

    def _fill(self, graph: GraphProto, former: Mapping[str, str]) -> None:
        builder, old = self.builder, self.source.model.graph if self.source else GraphProto()
        ranks = self.reuse.producers if self.reuse else {}
        builder.fuse_input_casts()
        nodes = _in_order(builder.nodes, ranks, lambda node: next(filter(None, node.output)))
        graph.node.extend(graphs.live_nodes(nodes, former))
        declared = {y.name: y for y in old.output}
        graph.output.extend(
            declared.get(y.name) or self._described(y, builder.types.get(former[y.name]))
            for y in self.program.outputs
        )
        used = set(graphs.read_in(graph))
        ranks = {tensor.name: at for at, tensor in enumerate(old.initializer)}
        tensors = [tensor for tensor in builder.initializers if tensor.name in used]
        graph.initializer.extend(_in_order(tensors, ranks, lambda tensor: tensor.name))
        graph.sparse_initializer.extend(s for s in builder.sparse if s.values.name in used)
        graph.input.extend(self._inputs(graph, old, used))
        own = graphs.own_names(graph).difference(former.keys() - declared)
        graph.value_info.extend(value for value in old.value_info if value.name in own)

    def _inputs(self, graph: GraphProto, old: GraphProto, used: set[str]) -> list[ValueInfoProto]:
        """The file's stay, since runtimes refuse a feed for an input that is gone.

        Only a dropout's rate and switch go with it, and what only other outputs needed.
        """
        program, in_file = self.program, {x.name for x in old.input}
        if self.source and {y.name for y in old.output} <= {y.name for y in self.outputs}:
            recipes, read = self.source.recipes, set(graphs.read_in(old))
            fed = in_file.intersection(recipes).difference(t.name for t in old.initializer)
            used = used | {
                x for x in fed if x not in read or recipes[x].type.shape not in ((), (1,))
            }
        inputs = [x for x in old.input if x.name in used]
        for x in program.inputs:
            is_kept = x.name in used or x.name in self.fed or not program.readers(x)
            if x.name not in in_file and is_kept:
                inputs.append(self.input_types.get(x.name) or self._described(x))
        if not self.builder.has_initializers:
            new = (t for t in graph.initializer if t.name not in in_file)
            inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in new]
        return inputs

    def _described(self, value: Variable, type: onnx.TypeProto | None = None) -> ValueInfoProto:
        if value.name in self.input_types:
            return self.input_types[value.name]
        if value.dtype == FOREIGN:
            return ValueInfoProto(name=value.name, type=type)
        shape = [size.name or str(size) if isinstance(size, Size) else size for size in value.shape]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(value.name, element, shape)


def _repeat_for_identities(graph: GraphProto) -> None:
    """Where two outputs are equal, the node that gives one may be shorter than an Identity."""
    producers = {tuple(node.output): node for node in graph.node if is_pure(node)}
    for node in graph.node:
        if node.op_type == "Identity" and (first := producers.get(tuple(node.input))):
            twin = NodeProto(op_type=first.op_type, attribute=first.attribute)
            twin.input[:], twin.output[:] = first.input, node.output
            if twin.ByteSize() < node.ByteSize():
                node.CopyFrom(twin)


def _in_order(items: Iterable[Any], ranks: Mapping[str, int], name_of: Any) -> list[Any]:
    """As in the file, and then the new ones."""
    return sorted(items, key=lambda item: ranks.get(name_of(item), math.inf))


def _without_nodes(model: ModelProto) -> ModelProto:
    """All that the model and its graph say of themselves."""
    graph = model.graph
    fields = {field.name: value for field, value in model.ListFields()}
    for name in ("graph", "functions", "training_info"):
        fields.pop(name, None)
    kept = ("name", "doc_string", "metadata_props", "quantization_annotation")
    inner = {field.name: value for field, value in graph.ListFields() if field.name in kept}
    return ModelProto(**fields, graph=GraphProto(**inner))

"""Walks and edits ONNX nodes, whose bodies may read values from the graphs around them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from graphdrop.base.errors import FormatError
from graphdrop.ir.printing import LARGEST_INLINE_ARRAY
from graphdrop.ir.types import INT32, Array

M = TypeVar("M")
Callee: TypeAlias = tuple[str, str, str]
Functions: TypeAlias = Mapping[Callee, FunctionProto]

STANDARD_DOMAINS = ("", "ai.onnx")
# The commonest operators. Reading their attributes to find no body would be slow.
_BODILESS = frozenset({"Add", "Cast", "Concat", "Constant", "Gather", "MatMul", "Mul", "Unsqueeze"})
# They read nothing of their input but its shape.
SHAPE_READERS = ("Shape", "Size")
LOOPS = ("Loop", "Scan")
RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial"}
    | {f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like")}
    # ONNX Runtime's fused dropouts, which no pass removes.
    | {f"com.microsoft.{kind}Dropout" for kind in ("Bias", "BiasSoftmax", "Bitmask", "BitmaskBias")}
)


def copied(message: M) -> M:
    """A copy that does not keep alive the model it was part of."""
    return copy.deepcopy(message)


def callee(node: NodeProto) -> Callee:
    return node.domain, node.op_type, node.overload


def functions_of(model: ModelProto) -> dict[Callee, FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def opset_of(model: ModelProto | FunctionProto) -> int | None:
    versions = (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    return max(versions, default=None)


def operator_of(node: NodeProto) -> str:
    """Its type, after its domain unless that is the standard one."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def label(node: NodeProto) -> str:
    """What a message calls a node: its name or, failing that, its result's."""
    return node.name or next(iter(node.output), "")


def bodies(node: NodeProto) -> list[GraphProto]:
    if node.op_type in _BODILESS and not node.domain:
        return []
    found = [a.g for a in node.attribute if a.type == AttributeProto.GRAPH and a.HasField("g")]
    return found + [g for a in node.attribute if a.type == AttributeProto.GRAPHS for g in a.graphs]


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and those in their bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.node)


def nodes_in(model: ModelProto) -> list[NodeProto]:
    """Those of its bodies and functions too."""
    return [node for body in (model.graph, *model.functions) for node in walk(body.node)]


def tensors_in(model: ModelProto) -> list[TensorProto]:
    nodes = nodes_in(model)
    inner = [body for node in nodes for body in bodies(node)]
    tensors = [tensor for graph in (model.graph, *inner) for tensor in graph.initializer]
    return tensors + [a.t for node in nodes for a in node.attribute if a.HasField("t")]


def passed_through(body: GraphProto, count: int) -> set[int]:
    """The positions of those of a Loop's `count` carries that its body gives back as they came."""
    copies = {n.output[0]: n.input[0] for n in body.node if operator_of(n) == "Identity"}

    def original(name: str) -> str:
        while name in copies:
            name = copies[name]
        return name

    pairs = zip(body.input[2:], body.output[1:][:count], strict=False)
    return {at for at, (x, y) in enumerate(pairs) if x.name == original(y.name)}


def called(nodes: Iterable[NodeProto], functions: Functions) -> dict[Callee, FunctionProto]:
    """The functions that `nodes` reach, in the order of `functions`."""
    reached: set[Callee] = set()
    pending = list(walk(nodes)) if functions else []
    while pending:
        if (key := callee(pending.pop())) in functions and key not in reached:
            reached.add(key)
            pending += walk(functions[key].node)
    return {key: function for key, function in functions.items() if key in reached}


def operators_in(nodes: Sequence[NodeProto], functions: Functions) -> set[str]:
    """Those of `nodes`, of their bodies, and of the functions that they reach."""
    inner = (node for function in called(nodes, functions).values() for node in function.node)
    return set(map(operator_of, walk([*nodes, *inner])))


def draws(nodes: Sequence[NodeProto], functions: Functions) -> bool:
    """Whether they reach a random operator other than Dropout."""
    return not RANDOM_OPERATORS.isdisjoint(operators_in(nodes, functions))


def own_names(graph: GraphProto) -> set[str]:
    names = {value.name for value in (*graph.input, *graph.initializer)}
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node))


def all_names(graph: GraphProto) -> set[str]:
    """Those of its bodies too."""
    return own_names(graph).union(*(own_names(g) for n in walk(graph.node) for g in bodies(n)))


def _captured(body: GraphProto) -> list[str]:
    """The values that it reads and does not define."""
    own = own_names(body)
    return [name for name in read_in(body) if name not in own]


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and then the outer values that its bodies capture."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        names += _captured(body)
    return names


def output_names(body: GraphProto | FunctionProto) -> list[str]:
    return [y if isinstance(y, str) else y.name for y in body.output]


def read_in(body: GraphProto | FunctionProto) -> list[str]:
    return [name for node in body.node for name in reads(node)] + output_names(body)


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    """Change what it reads and gives."""
    for field in (node.input, node.output):
        if any(name in names for name in field):
            field[:] = [names.get(name, name) for name in field]
    for body in bodies(node):
        if outer := {name: names[name] for name in _captured(body) if name in names}:
            shadowing = own_names(body).intersection(outer.values())
            _rename_inside(body, outer | _moved_aside(body, shadowing, outer))


def _moved_aside(body: GraphProto, shadowing: set[str], outer: Mapping[str, str]) -> dict[str, str]:
    """New names for those of a body's own that would shadow a value that it captures."""
    taken = {*all_names(body), *read_in(body), *outer.values()} if shadowing else set()
    moved = {}
    for name in sorted(shadowing):
        moved[name] = next(new for n in count() if (new := f"{name}#{n}") not in taken)
        taken.add(moved[name])
    return moved


def _rename_inside(body: GraphProto, names: Mapping[str, str]) -> None:
    for node in body.node:
        rename(node, names)
    sparse = (tensor.values for tensor in body.sparse_initializer)
    for value in (*body.input, *body.output, *body.value_info, *body.initializer, *sparse):
        if value.name in names:
            value.name = names[value.name]


def is_bare(tensor: TensorProto) -> bool:
    """Whether it has elements, but no data for them."""
    return 0 not in tensor.dims and not any(
        field.name.endswith("_data") for field, _ in tensor.ListFields()
    )


def live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Those behind `outputs`, in their own order as far as each then follows what it reads."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (at := pending.pop()) not in needs:
            needs[at] = [producers[name] for name in reads(nodes[at]) if name in producers]
            pending += needs[at]
    order: dict[int, None] = {}
    pending = sorted(needs, reverse=True)
    while pending:
        if missing := [at for at in needs[pending[-1]] if at not in order]:
            pending += missing[::-1]
        else:
            order[pending.pop()] = None
    return [nodes[at] for at in order]


def replace_all(field: MutableSequence[Any], items: Iterable[Any]) -> None:
    """Fill a repeated field anew, perhaps with some of its own messages."""
    items = list(items)
    del field[:]
    field.extend(items)


def packed(model: ModelProto) -> Array:
    """`model` as an array that an attribute can hold, too long for a listing to spell out."""
    data = model.SerializeToString(deterministic=True)
    words = max(-(-len(data) // INT32.itemsize), LARGEST_INLINE_ARRAY)
    padded = data.ljust(words * INT32.itemsize, b"\0")
    return np.frombuffer(len(data).to_bytes(INT32.itemsize, "little") + padded, "<i4")


def unpacked(array: Array) -> ModelProto:
    data = array.astype("<i4").tobytes()
    length = int.from_bytes(data[: INT32.itemsize], "little")
    try:
        model: ModelProto = ModelProto.FromString(data[INT32.itemsize :][:length])
    except DecodeError as error:
        raise FormatError(f"an opaque op's node is damaged: {error}") from error
    if missing := _captured(model.graph):
        raise FormatError(f"an opaque op's node is damaged: nothing in it gives {min(missing)!r}")
    return model

"""The writer of `scan`. It is a Loop and not a Scan, which ONNX Runtime refuses for no turns."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from graphdrop import ops
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import is_nonnegative, symbols_in
from graphdrop.ir.types import BOOL, INT64, TensorType
from graphdrop.onnx import graphs
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import flipped, writes
from graphdrop.onnx.exporter.writing import with_a_writer, write_ops
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.transforms.lowering import Expansion

_TURN, _GOES_ON = TensorType(INT64, ()), TensorType(BOOL, ())


@writes(ops.scan)
def _scan(b: Builder, op: Op, *inputs: str) -> list[str]:
    """Its sums are further carries."""
    body, length, reverse = op.attrs["body"], op.attrs["length"], op.attrs["reverse"]
    turn = Expansion(keep := with_a_writer(b.opset), narrow=keep)
    stand_ins = turn.stand_ins([x.type for x in body.inputs])
    own, given = inputs_of(stand_ins, op.attrs), inputs_of(inputs, op.attrs)
    with Building(turn, op.origin):
        made = results_of(body.inline(stand_ins), op.attrs)
        terms = [widened(y) for y in made.wholes]
        totals = turn.stand_ins([y.type for y in terms])
        results = [*made.carries, *map(ops.add, totals, terms), *made.stacks]
    work = needed_ops(turn.ops, results)
    _claim_streams(b, work)

    start, number, goes_on = len(b.nodes), b.fresh(""), b.fresh("")
    names = {x: b.fresh("") for x in (*own.carries, *totals)}
    formals = {number: _TURN, goes_on: _GOES_ON} | {name: x.type for x, name in names.items()}
    row = b.node("Sub", b.scalar(length - 1), number) if reverse else number
    names |= {x: b.node("Gather", xs, row) for x, xs in zip(own.stacks, given.stacks, strict=True)}
    names.update(zip(own.wholes, given.wholes, strict=True))
    write_ops(b, work, names)
    outputs = [(goes_on, _GOES_ON), *((names[y], y.type) for y in results)]
    graph = _outlined(b, start, formals, outputs)

    firsts = [*given.carries, *(b.expand(b.constant(0, y.dtype), y.shape) for y in totals)]
    found = b.node_with("Loop", b.scalar(length), "", *firsts, outputs=len(results), body=graph)
    count, stacks = len(given.carries), []
    for name, y in zip(found[len(firsts) :], made.stacks, strict=True):
        if symbols_in(y.shape) and not is_nonnegative(length - 1):
            name = b.reshape(name, (length, *y.shape))  # With no turn, no row tells its sizes.
        stacks.append(flipped(b, name, 0) if reverse else name)
    sums = zip(found[count:], terms, made.wholes, strict=False)
    rounded = [name if wide is y else b.cast(name, y.dtype) for name, wide, y in sums]
    return [*found[:count], *stacks, *rounded]


def _claim_streams(b: Builder, work: Sequence[Op]) -> None:
    streams = {op.attrs["stream"] for op in work if op.is_random and "stream" in op.attrs}
    if not streams.isdisjoint(b.streams_in_loops):
        raise ValueError(
            "ONNX cannot draw one loop's masks again in another, as a gradient does; "
            "export in test mode"
        )
    b.streams_in_loops |= streams


def _outlined(
    b: Builder,
    start: int,
    inputs: dict[str, TensorType],
    outputs: Sequence[tuple[str, TensorType]],
) -> GraphProto:
    """Move the nodes from `start` on into a body, but for those that give the same in each turn."""
    nodes, varying, inside = b.nodes[start:], set(inputs), list[NodeProto]()
    del b.nodes[start:]
    for node in nodes:
        is_random = node.op_type == "Dropout" or graphs.draws([node], {})
        if is_random or not varying.isdisjoint(graphs.reads(node)):
            inside.append(node)
            varying.update(node.output)
        else:
            b.nodes.append(node)
    unclaimed, declared = varying.difference(inputs), []
    for name, type in outputs:
        if name not in unclaimed:  # Each output needs a node of its own in the body.
            name = b.node("Identity", name)
            inside.append(b.nodes.pop())
        unclaimed.discard(name)
        declared.append(_described(name, type))
    live = graphs.live_nodes(inside, [y.name for y in declared])
    formals = [_described(*each) for each in inputs.items()]
    return GraphProto(name="turn", node=live, input=formals, output=declared)


def _described(name: str, type: TensorType) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else None for size in type.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)

"""Scan, and a Loop whose number of turns follows from sizes. Each becomes a `scan`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from onnx import GraphProto

from graphdrop import ops
from graphdrop.base.errors import ShapeError
from graphdrop.ir.body import Body
from graphdrop.ir.sizes import Dim, Size
from graphdrop.ir.types import BOOL, INT64, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs
from graphdrop.onnx.importer.evaluation import NotKnownError
from graphdrop.onnx.importer.operators.node import Node, filled, reads
from graphdrop.onnx.importer.operators.recurrent import reverse_sequence
from graphdrop.onnx.importer.trip_counts import Counter, trip_count
from graphdrop.ops.checks import axis_of
from graphdrop.ops.looping import Values, scanned
from graphdrop.ops.primitives.views import moved_axis, reshaped


@reads("Scan", is_sealed=True)
def _scan(
    node: Node,
    *inputs: Variable,
    body: GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Values:
    count = len(body.input) - num_scan_inputs
    made = len(body.output) - count
    if len(inputs) > len(body.input):
        return _batched_scan(node, body, count, directions or [0] * num_scan_inputs, *inputs)
    backward = scan_input_directions or [0] * num_scan_inputs
    reverse = all(backward)
    ways = zip(inputs[count:], scan_input_axes or [0] * num_scan_inputs, backward, strict=True)
    sequences = [
        _flipped(moved_axis(x, axis_of(axis, x.ndim), 0), bool(back) != reverse)
        for x, axis, back in ways
    ]

    def turn(carries: Values, rows: Values) -> tuple[Values, Values]:
        results = node.inner(body, [*carries, *rows])
        return results[:count], results[count:]

    lasts, stacks = scanned(turn, inputs[:count], sequences, sequences[0].shape[0], reverse)
    axes, prepends = scan_output_axes or [0] * made, scan_output_directions or [0] * made
    return [
        *lasts,
        *(
            moved_axis(_flipped(y, bool(back) != reverse), 0, axis_of(axis, y.ndim))
            for y, axis, back in zip(stacks, axes, prepends, strict=True)
        ),
    ]


def _flipped(x: Variable, is_flipped: bool) -> Variable:
    return x[::-1] if is_flipped else x


def _batched_scan(
    node: Node,
    body: GraphProto,
    count: int,
    directions: Sequence[int],
    given: Variable | None,
    *inputs: Variable,
) -> Values:
    """That of opset 8 runs once for each row of a batch, as far as the row's own length."""
    batch, steps = inputs[count].shape[:2]
    lengths = filled((batch,), INT64, steps) if given is None else given
    sequences = [
        reverse_sequence(node, x, lengths, batch_axis=0, time_axis=1) if back else x
        for x, back in zip(inputs[count:], directions, strict=True)
    ]

    def turn(carries: Values, rows: Values) -> tuple[Values, Values]:
        results = node.inner(body, [*carries, *rows[1:]])
        idle = [*carries, *(filled((), y.dtype, 0) for y in results[count:])]
        results = [ops.where(rows[0], *pair) for pair in zip(results, idle, strict=True)]
        return results[:count], results[count:]

    def row(_: Values, own: Values) -> tuple[Values, Values]:
        lasts, stacks = scanned(turn, own[:count], own[count:], steps)
        return [], [*lasts, *stacks]

    is_live = ops.iota(shape=(steps,)) < lengths[:, None]
    return scanned(row, [], [*inputs[:count], is_live, *sequences], batch)[1]


@reads("Loop", is_sealed=True)
def _loop(
    node: Node,
    limit: Variable | None = None,
    starts: Variable | None = None,
    *firsts: Variable,
    body: GraphProto,
) -> Values:
    """Of its carries, those that never change or only count the turns are not carried."""
    fixed = graphs.passed_through(body, len(firsts))
    changing = [at for at in range(len(firsts)) if at not in fixed]
    counters: dict[int, Counter] = {}
    counts: list[Dim] = []

    def read(number: Variable, goes_on: Variable, *carries: Variable) -> Values:
        own = dict(zip(changing, carries, strict=True))
        turn = node.counting.unknown(number)
        symbols = {at: node.counting.unknown(x) for at, x in own.items() if _may_count(x)}
        inputs = [own.get(at, first) for at, first in enumerate(firsts)]
        continues, *results = node.inner(body, [number, goes_on, *inputs])
        for at in changing:
            _require_same_shape(firsts[at], results[at])
        for at, symbol in symbols.items():
            with suppress(NotKnownError):
                if isinstance(step := node.counting.size(results[at]) - symbol, int):
                    counters[at] = Counter(symbol, firsts[at], step)
        every = [Counter(turn, filled((), INT64, 0), 1), *counters.values()]
        counts.append(trip_count(node.counting, limit, starts, goes_on, continues, every))
        return [*(results[at] for at in changing), *results[len(firsts) :]]

    ranks = [len(x.type.tensor_type.shape.dim) for x in body.input[:2]]
    types = [
        TensorType(dtype, (1,) * rank) for dtype, rank in zip((INT64, BOOL), ranks, strict=True)
    ]
    types += [firsts[at].type for at in changing]
    traced, captured = Body.traced(read, [("carry_", type) for type in types])
    (count,), carried = counts, [at for at in changing if at not in counters]

    def turn(carries: Values, rows: Values) -> tuple[Values, Values]:
        own = dict(zip(carried, carries, strict=True))
        own |= {at: counter.after(rows[0]) for at, counter in counters.items()}
        number, goes_on = reshaped(rows[0], types[0].shape), filled(types[1].shape, BOOL, True)
        results = traced.inline([number, goes_on, *(own[at] for at in changing), *captured])
        return [results[changing.index(at)] for at in carried], results[len(changing) :]

    lasts, stacks = scanned(turn, [firsts[at] for at in carried], [ops.iota(shape=(count,))], count)
    finals = dict(zip(carried, lasts, strict=True))
    finals |= {at: counter.after(filled((), INT64, count)) for at, counter in counters.items()}
    return [*(finals.get(at, first) for at, first in enumerate(firsts)), *stacks]


def _may_count(x: Variable) -> bool:
    return x.dtype.kind == "i" and all(size == 1 for size in x.shape)


def _require_same_shape(first: Variable, after: Variable) -> None:
    """A Loop's carry may grow, so its sizes cannot be taken for equal as a `scan` would."""
    for a, b in zip(first.shape, after.shape, strict=False):
        if a != b and not all(isinstance(size, Size) and size.name for size in (a, b)):
            raise ShapeError(f"its body changes a carry from {first.type} to {after.type}")

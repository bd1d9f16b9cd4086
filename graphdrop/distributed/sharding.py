"""What an op makes of sharded inputs, found by following its primitives.

A value is sharded if its shape has the size `shard`, and otherwise replicated: the same on all
ranks. A reduction over the batch gives a third kind, a partial value, which awaits an all-reduce.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.formula import takes_stream
from graphdrop.ir.graph import Graph
from graphdrop.ir.implicit import in_test_clone, is_composite
from graphdrop.ir.nested import BODY, body_in
from graphdrop.ir.op import Op, Origin
from graphdrop.ir.primitive import Kind, Primitive, Rules, carried
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Shape, maximum, product, substitute, symbol
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.loops import results_of
from graphdrop.ops.primitives.slices import Span, spans
from graphdrop.ops.primitives.sources import is_filled_with
from graphdrop.ops.shards import SHARD, SHARD_START, SHARD_TOTAL, has_shard
from graphdrop.transforms.lowering import Expansion


@dataclass(frozen=True)
class Sharded:
    """Each rank has its own rows. On the batch axis, a row takes up runs of `run` positions.

    That is 1, unless a reshape has merged the axis with later ones. None fits any layout, as
    what is broadcast along the axis does.
    """

    run: Dim | None


@dataclass(frozen=True)
class Partial:
    """Each rank has a part, and `function` over the parts gives the value."""

    function: str


Status: TypeAlias = Sharded | Partial | None  # None is replicated.

# (op, the `run` of its sharded inputs) -> the status of its result.
_RULES: Rules[Callable[[Op, Dim | None], Status]] = Rules("data parallelism")
_OFFSET = "#offset"
_SUM = Partial("sum")


class _NotLocalError(Exception):
    """A rank cannot apply this primitive to what it has and get its part of the result."""


def outcome(
    definition: OpDef,
    types: Sequence[TensorType],
    statuses: Sequence[Status],
    attrs: Mapping[str, Any],
) -> list[Status] | None:
    """The status of each result, or None if ranks cannot simply run the op as it stands."""
    if not any(statuses) and not has_shard(tuple(attrs.values())):
        return [None] * len(definition.infer(types, attrs).results)
    graph, inputs, results = _primitives(definition, types, attrs)
    known = dict(zip(inputs, statuses, strict=True))
    try:
        for op in graph.ops:
            given = [known[x] for x in op.inputs]
            found = _scan_statuses(given, op.attrs) if op.body else [_status(op, given)]
            known.update(zip(op.outputs, found, strict=False))
    except _NotLocalError:
        return None
    return [known[y] for y in results]


def obstacle_in_loop(statuses: Sequence[Status], attrs: Mapping[str, Any]) -> str | None:
    """Why ranks cannot each run a scan on their own rows, if they cannot."""
    try:
        _scan_statuses(statuses, attrs)
    except _NotLocalError as error:
        return str(error)
    return None


def _body_statuses(op: Op, inputs: list[Status]) -> list[Status]:
    """A weight's gradient must stay partial through all that the body does to that weight."""
    if op.body:
        return _scan_statuses(inputs, op.attrs)
    if op.definition is ops.finite_if_unused and inputs[1] == _SUM:
        return inputs[:1]  # It leaves every finite number alone.
    if _scales_a_sum(op, inputs):
        return [_SUM]
    found = outcome(op.definition, [x.type for x in op.inputs], inputs, op.attrs)
    if found is None:
        raise _NotLocalError(f"its body needs the whole batch, or a sum over it, at {op.location}")
    return found


def _scales_a_sum(op: Op, inputs: list[Status]) -> bool:
    if op.definition in (ops.multiply, ops.dot):
        return inputs in ([_SUM, None], [None, _SUM])
    if op.definition is ops.where and inputs[0] is None and _SUM in inputs:
        branches = zip(inputs[1:], op.inputs[1:], strict=True)
        return all(
            status == _SUM or (status is None and is_filled_with(x, 0)) for status, x in branches
        )
    return op.definition is ops.divide and inputs == [_SUM, None]


def _scan_statuses(statuses: Sequence[Status], attrs: Mapping[str, Any]) -> list[Status]:
    """Ranks cannot meet inside a loop, so its carries must be local. Its other results may wait."""
    _require_local(not has_shard(attrs["length"]), "its turns run along the batch")
    _require_local(not any(isinstance(status, Partial) for status in statuses))
    body, count = attrs[BODY], attrs["carries"]
    whole = (ops.scan, ops.finite_if_unused)
    turn = Expansion(lambda each, *_: each in whole, widens_primitives=False)
    inputs = turn.stand_ins([x.type for x in body.inputs])
    with Building(turn):
        made = body.inline(inputs)
    known = dict(zip(inputs, statuses, strict=True))
    for op in turn.ops:
        known.update(
            zip(op.outputs, _body_statuses(op, [known[x] for x in op.inputs]), strict=True)
        )
    results = [known[y] for y in made]
    carried = [
        new if old == Sharded(None) else old
        for old, new in zip(statuses, results[:count], strict=False)
    ]
    if carried != list(statuses[:count]):  # A first value that fits any layout takes the body's.
        return _scan_statuses([*carried, *statuses[count:]], attrs)
    is_local = all(new in (old, Sharded(None)) for old, new in zip(carried, results, strict=False))
    _require_local(
        is_local, "a carry, or the gradient of one that has no batch axis, needs all the rows"
    )
    sums = results_of(results, attrs).wholes
    _require_local(all(not isinstance(each, Partial) or each.function == "sum" for each in sums))
    return [*carried, *results[count:]]


def past_other_ranks(
    definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The attributes with which the op skips the draws of the ranks before this one, if any do."""
    if (body := body_in(attrs)) is None:
        changed = _moved_offset(definition, types, attrs)
        return None if changed is None else {**attrs, **changed}
    moved = {
        op: past_other_ranks(op.definition, [x.type for x in op.inputs], op.attrs)
        for op in body.ops
    }
    if any(each is None for each in moved.values()):
        return None
    return {**attrs, BODY: body.with_attrs(lambda op: moved[op] or {})}


def _moved_offset(
    definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any]
) -> dict[str, Dim] | None:
    """The op's `offset`, if it has one, moved past the draws of the ranks before this one.

    None if no one offset would do. The op's mode is ignored, since a clone can make it live.
    """
    attrs = in_test_clone(definition, types, attrs, keep_dropout=True)
    if not definition.infer(types, attrs).is_random:
        return {}
    # A user's `offset` can only be a mask's if the op hands on a stream of its own too.
    if is_composite(attrs) or (definition.is_custom and not takes_stream(definition, types, attrs)):
        return None
    moved, shifts = {"offset": symbol(_OFFSET)} if "offset" in attrs else {}, set[Dim]()
    try:
        graph, _, _ = _primitives(definition, types, attrs | moved)
    except (TypeError, ValueError):  # Its `offset` is something else after all.
        return None
    if any(op.body and op.is_random for op in graph.ops):
        return None
    for draw in (op.attrs for op in graph.ops if op.is_random):
        count = per_row(product(draw["shape"])) if has_shard(draw["shape"]) else 0
        first, second = (substitute(draw["offset"], {_OFFSET: i}) for i in (0, 1))
        if has_shard(first) or (count != 0 and first == second):
            return None
        shifts.add(count if count == 0 or second - first == 1 else count // (second - first))
    if len(shifts) != 1:
        return None
    # One that follows the batch's size must follow that of the whole batch.
    start = substitute(attrs.get("offset", 0), {SHARD: symbol(SHARD_TOTAL)})
    return dict.fromkeys(moved, start + symbol(SHARD_START) * maximum(shifts.pop(), 0))


def per_row(size: Dim) -> Dim:
    """What `size` comes to for one row of the batch."""
    found: Dim = substitute(size, {SHARD: 1})
    return found


def rows_in_order(shape: Shape) -> Status:
    """The status of a value that is given one row after another, as an input is."""
    return next((Sharded(per_row(size)) for size in shape if has_shard(size)), None)


def _primitives(
    definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any]
) -> tuple[Graph, list[Variable], tuple[Variable, ...]]:
    """A graph of the op's primitives, with its inputs and results."""
    graph = Expansion(lambda each, *_: each is ops.scan, widens_primitives=False)
    inputs = graph.stand_ins(types)
    with Building(graph, origin := Origin("a formula")):
        return graph, inputs, graph.append(definition, inputs, attrs, origin)


def _status(op: Op, inputs: list[Status]) -> Status:
    if any(isinstance(status, Partial) for status in inputs):
        return _of_partials(op, inputs)
    if not any(inputs) and not has_shard(tuple(op.attrs.values())):
        return None
    runs = {status.run for status in inputs if isinstance(status, Sharded)} - {None}
    _require_local(len(runs) <= 1)
    return _RULES[op.definition](op, runs.pop() if runs else None)


def _of_partials(op: Op, inputs: list[Status]) -> Status:
    """Any all-reduce can wait until after elements are moved, and a sum until after a linear op."""
    _require_local(len(set(inputs)) == 1 and not has_shard(tuple(op.attrs.values())))
    is_rounding = op.definition is ops.cast and op.outputs[0].dtype.kind == "f"
    is_linear = is_rounding or (isinstance(op.definition, Primitive) and op.definition.is_linear)
    _require_local(len(carried(op)) == len(inputs) or (is_linear and inputs[0] == _SUM))
    return inputs[0]


@_RULES.of(Kind.ELEMENTWISE, Kind.RANDOM, ops.broadcast_to, ops.transpose, ops.guard)
def _rows_apart(op: Op, run: Dim | None) -> Status:
    """Each row of the result depends on that row alone, wherever it is in the batch."""
    shape = op.outputs[0].shape
    if (axis := _batch_axis(shape)) is None:
        raise _NotLocalError
    return Sharded(1 if per_row(shape[axis]) == 1 else run)


def _over_rows(op: Op, function: str) -> Status:
    _require_local(not has_shard(op.outputs[0].shape))
    return Partial(function)


@_RULES.of(Kind.HOST, Kind.COLLECTIVE, ops.constant, ops.assign, ops.loop)
def _never_sharded(op: Op, run: Dim | None) -> Status:
    raise _NotLocalError


@_RULES.of(Kind.REDUCTION)
def _reduction(op: Op, run: Dim | None) -> Status:
    (x,) = op.inputs
    if _batch_axis(x.shape) not in axes_of(op.attrs["dim"], x.ndim):
        return _rows_apart(op, run)
    _require_local(op.attrs.get("allow_empty", True))  # A shard may be empty when the batch is not.
    return _over_rows(op, op.type.removeprefix("reduce_"))


@_RULES.of(ops.dot)
def _dot(op: Op, run: Dim | None) -> Status:
    a, b = op.inputs
    sums_rows = _batch_axis(a.shape) == a.ndim - 1
    _require_local(sums_rows == (_batch_axis(b.shape) == b.ndim - 2))
    return _over_rows(op, "sum") if sums_rows else _rows_apart(op, run)


@_RULES.of(ops.put)
def _put(op: Op, run: Dim | None) -> Status:
    axis, span, reduction = (op.attrs[key] for key in ("axis", "span", "reduction"))
    if not has_shard(op.inputs[1].shape[axis : axis + span]):
        return _along_result(op, run)
    _require_local(reduction != "mul")  # No all-reduce multiplies.
    return _over_rows(op, "sum" if reduction == "add" else reduction)


@_RULES.of(ops.fill_constant)
def _fill(op: Op, run: Dim | None) -> Status:
    _require_local(not has_shard(op.attrs["value"]))
    return _rows_apart(op, run)


@_RULES.of(ops.slice, ops.unslice)
def _slice(op: Op, run: Dim | None) -> Status:
    attrs = dict(op.attrs)
    whole = attrs.pop("shape", op.inputs[0].shape)
    for size, cut in zip(whole, spans(whole, **attrs), strict=True):
        _require_local(cut == Span(0, 1, size) if has_shard(size) else not has_shard(tuple(cut)))
    return _rows_apart(op, run)


@_RULES.of(ops.iota, ops.concat, ops.overlap_add)
def _along_result(op: Op, run: Dim | None) -> Status:
    """It works along the result's `axis`, which must not be the batch's."""
    _require_local(not has_shard(op.outputs[0].shape[op.attrs["axis"]]))
    return _rows_apart(op, run)


@_RULES.of(ops.windows, ops.take, ops.take_along, ops.cumsum)
def _along_input(op: Op, run: Dim | None) -> Status:
    _require_local(not has_shard(op.inputs[0].shape[op.attrs["axis"]]))
    return _rows_apart(op, run)


@_RULES.of(ops.arg_topk)
def _ranking(op: Op, run: Dim | None) -> Status:
    _require_local(not has_shard(op.attrs["k"]))
    return _along_input(op, run)


@_RULES.of(ops.reshape)
def _reshape(op: Op, run: Dim | None) -> Status:
    _rows_apart(op, run)
    return Sharded(_run_after_reshape(op.inputs[0].shape, op.outputs[0].shape, run))


def _run_after_reshape(old: Shape, new: Shape, run: Dim | None) -> Dim:
    """A row must start as far from the next as before, and within the new batch axis.

    [shard, 3, 4] has rows 12 elements apart. As [3*shard, 4] a row is a run of 3 positions.
    [3, shard, 4] has them 4 apart, so as [3*shard, 4] a row is three runs of 1, a shard apart.
    """
    source, target = _batch_axis(old), _batch_axis(new)
    assert source is not None
    assert target is not None
    length, step = per_row(new[target]), product(new[target + 1 :])
    # This needs no sizes after the batch, which may be equal only once they are fed.
    if run in (None, per_row(old[source])) and product(old[:source]) == product(new[:target]):
        return length
    for old_run in [per_row(old[source]), 1] if run is None else [run]:
        distance = old_run * product(old[source + 1 :])
        for found in (length, 1, distance // step):
            if found * step == distance and (found == 1 or length // found * found == length):
                return found
    raise _NotLocalError


def _batch_axis(shape: Shape) -> int | None:
    axes = [axis for axis, size in enumerate(shape) if has_shard(size)]
    _require_local(
        len(axes) <= 1 and all(shape[a] == per_row(shape[a]) * symbol(SHARD) for a in axes)
    )
    return axes[0] if axes else None


def _require_local(condition: bool, reason: str = "") -> None:
    if not condition:
        raise _NotLocalError(reason)

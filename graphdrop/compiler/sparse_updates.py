"""Sparse updates: a step that changes only the rows that were looked up costs only those.

The gradient of a lookup is a `put` into zeros. Following those zeros through the update shows
whether the other rows keep their values, as they do in `w - rate * 0`. If so, the update runs on
the rows that were looked up, and is written back by index. So does a sum over such a gradient, as
clipping takes. Where all rows change, as under weight decay, the update stays as it is.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.primitive import Kind, Primitive, kind_of
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Size, product, typical
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.reductions import identity_of
from graphdrop.ops.primitives.views import reshaped
from graphdrop.transforms.lowering import Expansion, Lowered

# A smaller table is updated whole in the time that the extra steps take.
_FEWEST_ELEMENTS = 1 << 17


class RowWrite(NamedTuple):
    """`target[places] = rows`. Where a place repeats, so does its row."""

    target: Variable
    places: Variable
    rows: Variable
    assign: Op


def with_sparse_updates(lowered: Lowered) -> tuple[Lowered, list[RowWrite]]:
    """The same run, with row writes in place of the `assign` ops that can do with them."""
    elsewhere = _values_elsewhere(lowered.ops)
    sparse = {op for op in lowered.ops if _is_confined(op, elsewhere)}
    if not any(op.writes for op in sparse):
        return lowered, []
    graph, given = Expansion(lambda each, *_: each in whole), lowered.feeds + lowered.state
    whole, writes = {op.definition for op in lowered.ops}, list[RowWrite]()
    new = {x: graph.declare(x.name, x.type, x.kind, x.location) for x in given}
    for op in lowered.ops:
        with Building(graph, op.origin):
            inputs = [new[x] for x in op.inputs]
            if op in sparse:
                rows = _Rows(lowered.ops, op.inputs[-1], elsewhere, new)
                if op.writes:
                    writes.append(RowWrite(inputs[0], rows.index, rows.values, op))
                    continue
                inputs = [ops.where(rows.is_first, rows.values, _identity(op))]
            outputs = graph.append(op.definition, inputs, op.attrs, op.origin)
        new.update(zip(op.outputs, outputs, strict=True))
    feeds, state, results = (
        [new[x] for x in old] for old in (lowered.feeds, lowered.state, lowered.results)
    )
    effects = {op for op in graph.ops if op.writes or op.definition is ops.guard}
    work = needed_ops(graph.ops, [*results, *(x for write in writes for x in write[1:3])], effects)
    return replace(
        lowered, ops=work, feeds=feeds, state=state, results=results, graph=graph
    ), writes


def _values_elsewhere(work: Sequence[Op]) -> dict[Variable, Any]:
    """For what stems row by row from a lookup's gradient: its rows that were not looked up.

    They are a number, or those of another Variable, or None if they are neither.
    """
    known: dict[Variable, Any] = {}
    for op in work:
        if _is_lookup_gradient(op):
            known[op.outputs[0]] = op.outputs[0].dtype.type(0)
        elif not known.keys().isdisjoint(op.inputs) and _keeps_rows(op):
            rows = op.outputs[0].shape[0], op.outputs[0].ndim
            if all((x.shape[0], x.ndim) == rows for x in op.inputs if x in known):
                known[op.outputs[0]] = _simplified(
                    op, [known.get(x, _literal(x)) for x in op.inputs]
                )
    return known


def _is_lookup_gradient(op: Op) -> bool:
    if op.definition is not ops.put or (op.attrs["axis"], op.attrs["reduction"]) != (0, "add"):
        return False
    (y,), index = op.outputs, op.inputs[1]
    size, count = product(y.shape), product(index.shape[: op.attrs["span"]])
    is_large = isinstance(size, int) and size >= _FEWEST_ELEMENTS
    are_few = is_large and (isinstance(count, Size) or 4 * count <= typical(y.shape[0]))
    return are_few and product(index.shape) == count


def _keeps_rows(op: Op) -> bool:
    if kind_of(op) is Kind.REDUCTION:
        return op.attrs["keep_dim"] and 0 not in axes_of(op.attrs["dim"], op.inputs[0].ndim)
    return kind_of(op) is Kind.ELEMENTWISE


def _literal(x: Variable) -> Any:
    """The number that fills `x`, or else `x`."""
    op = x.producer
    if op and op.definition is ops.fill_constant and not isinstance(op.attrs["value"], Size):
        return x.dtype.type(op.attrs["value"])
    return x


def _simplified(op: Op, inputs: Sequence[Any]) -> Any:
    definition, (y,) = op.definition, op.outputs
    assert isinstance(definition, Primitive)
    is_number = [isinstance(x, np.generic) for x in inputs]
    is_zero = [known and x == 0 for known, x in zip(is_number, inputs, strict=True)]
    if definition.kind is Kind.REDUCTION:
        return inputs[0] if is_number[0] and inputs[0] == _identity(op) else None
    if definition is ops.where and is_number[0]:
        return inputs[1 if inputs[0] else 2]
    if all(is_number) and definition.reference:
        with np.errstate(all="ignore"):
            return y.dtype.type(definition.reference(np, *map(np.asarray, inputs), **op.attrs))
    if definition in (ops.add, ops.subtract) and is_zero[1]:
        return inputs[0]
    if definition is ops.multiply and is_number[1] and inputs[1] == 1:
        return inputs[0]
    # An optimizer's factors are finite and its divisors are not 0, or the step is lost anyway.
    vanishes = (
        any(is_zero) if definition is ops.multiply else definition is ops.divide and is_zero[0]
    )
    return y.dtype.type(0) if vanishes and op.role == "update" else None


def _identity(reduction: Op) -> Any:
    assert isinstance(reduction.definition, Primitive)
    assert reduction.definition.combiner
    return identity_of(reduction.definition.combiner, reduction.inputs[0].dtype)


def _is_confined(op: Op, elsewhere: Mapping[Variable, Any]) -> bool:
    """Whether the rows that were not looked up play no part in this write or reduction."""
    if op.writes:
        return elsewhere.get(op.inputs[1]) is op.inputs[0]
    if kind_of(op) is not Kind.REDUCTION or 0 not in axes_of(op.attrs["dim"], op.inputs[0].ndim):
        return False
    rest = elsewhere.get(op.inputs[0])
    return isinstance(rest, np.generic) and rest == _identity(op)


class _Rows:
    """Computes `value` at the rows that its lookups read: a row for each index, in sorted order.

    The indices [7, 2, 7] become [2, 7, 7], and have the slots [1, 0, 1] in which terms are summed.
    """

    def __init__(
        self,
        work: Sequence[Op],
        value: Variable,
        elsewhere: Mapping[Variable, Any],
        new: Mapping[Variable, Variable],
    ) -> None:
        def has_rows(x: Variable) -> bool:
            return x.ndim == value.ndim and x.shape[0] == value.shape[0]

        wanted, steps = {value}, list[Op]()
        for op in reversed(work):
            if (
                op.outputs
                and (y := op.outputs[0]) in wanted
                and (y in elsewhere or _keeps_rows(op))
            ):
                steps.insert(0, op)
                wanted.update(filter(has_rows, op.inputs if _keeps_rows(op) else ()))
        lookups = [op for op in steps if op.definition is ops.put]
        self._rank = value.ndim
        at = self._summed(lookups, new)
        for op in (op for op in steps if op.definition is not ops.put):
            for x in (x for x in op.inputs if has_rows(x) and x not in at):
                at[x] = ops.take(new[x], self.index, axis=0)
            at[op.outputs[0]] = op.definition(*(at.get(x, new[x]) for x in op.inputs), **op.attrs)
        self.values = at[value]

    def _summed(
        self, lookups: Sequence[Op], new: Mapping[Variable, Variable]
    ) -> dict[Variable, Variable]:
        lists = [reshaped(new[op.inputs[1]], (product(op.inputs[1].shape),)) for op in lookups]
        every = ops.concat(*lists, axis=0) if lists[1:] else lists[0]
        (count,) = every.shape
        order = ops.arg_topk(every, k=count, largest=False)
        self.index, places = ops.take(every, order, axis=0), ops.iota(shape=(count,))
        before = ops.take(self.index, ops.maximum(places - 1, 0), axis=0)
        is_first = (places == 0) | (self.index != before)
        self.is_first = reshaped(is_first, (count, *[1] * (self._rank - 1)))
        sorted_slots = ops.cumsum(is_first.astype(every.dtype)) - 1
        slots = ops.put(sorted_slots, order, axis=0, span=1, length=count, reduction="add")
        sums: dict[Variable, Variable] = {}
        start: Dim = 0
        for op, (length,) in zip(lookups, (each.shape for each in lists), strict=True):
            terms, index = (new[x] for x in op.inputs)
            own = reshaped(ops.take(slots, ops.iota(shape=(length,)) + start, axis=0), index.shape)
            by_slot = ops.put(terms, own, **{**op.attrs, "length": count})
            sums[op.outputs[0]], start = ops.take(by_slot, sorted_slots, axis=0), start + length
        return sums

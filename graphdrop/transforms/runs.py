"""Turns one run of a random program into many successive runs at once.

Each value that depends on the run's number is vmapped, with a row per run. What the runs share is
split off, to be computed once.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graphdrop import ops
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, downstream, needed_ops
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import symbol
from graphdrop.ir.variable import Variable
from graphdrop.ops.attention import Given
from graphdrop.transforms.lowering import Lowered, as_primitives
from graphdrop.transforms.vmap import ATTENTION, rebuild

RUNS = symbol("#runs")


class Batched(NamedTuple):
    shared: Lowered
    # It is fed the original feeds and then the results of `shared`. `RUNS` is one of its sizes.
    varying: Lowered


def batch_runs(lowered: Lowered) -> Batched | None:
    """The runs from the current one on, or None if all would be alike. No state may be written."""
    positions = (op.outputs[0] for op in lowered.ops if op.definition is ops.run_position)
    varies = downstream(lowered.ops, positions)
    if not varies.issuperset(lowered.results):
        return None
    if any(_given(op).rate in varies for op in lowered.ops if op.definition in ATTENTION):
        return batch_runs(as_primitives(lowered))  # The whole op has one rate for all its runs.
    shared = _handed_over(lowered, varies)
    graph = Graph()
    new = {x: graph.declare(x.name, x.type, x.kind, x.location) for x in lowered.state}
    for x in (*lowered.feeds, *shared):
        new[x] = graph.declare(x.name, x.type, "input", x.location)
    for op in lowered.ops:
        with Building(graph, op.origin):
            for old, twin in rebuild(op, new, varies, RUNS).items():
                new.setdefault(old, twin)
    feeds, results = ([new[x] for x in old] for old in (lowered.feeds + shared, lowered.results))
    state = [new[x] for x in lowered.state]
    return Batched(
        replace(lowered, ops=needed_ops(lowered.ops, shared), results=shared),
        Lowered(needed_ops(graph.ops, results), feeds, state, results, [], graph),
    )


def _handed_over(lowered: Lowered, varies: set[Variable]) -> list[Variable]:
    """The shared values that take work, as views do not, and that the varying part reads."""
    from_data = downstream(lowered.ops, {*lowered.feeds, *lowered.state})
    read, handed = set(lowered.results), []
    for op in reversed(lowered.ops):
        for y in (y for y in op.outputs if y in read):
            if y in from_data and y not in varies and kind_of(op) is not Kind.VIEW:
                handed.append(y)
            else:
                read.update(op.inputs)
    return handed[::-1]


def _given(attention: Op) -> Given:
    names = attention.attrs["given"]
    return Given.of(names, tuple(attention.inputs[len(attention.inputs) - len(names) :]))

"""A loop: its body laid out once, over rows that cursors move."""

from __future__ import annotations

import copy
from collections.abc import Collection

from graphdrop import ops
from graphdrop.compiler.cursors import Carry, Rows, has_rows
from graphdrop.compiler.layout.builder import RULES, Layout
from graphdrop.compiler.nodes import Turns
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import inputs_of, results_of


@RULES.of(ops.loop)
def _loop(
    layout: Layout, op: Op, *inputs: View, body: Body, length: Dim, reverse: bool, **counts: int
) -> list[View]:
    firsts, slices, wholes = inputs_of(inputs, counts)
    own, (nexts, stacked, _) = inputs_of(body.inputs, counts), results_of(body.results, counts)
    rows, turn = Rows(length, reverse), copy.copy(layout)
    turn.work, turn.producers = [], {}
    turn.views = dict(zip(own.wholes, wholes, strict=True))
    for x, stack in zip(own.stacks, slices, strict=True):
        turn.views[x] = rows.read(stack if has_rows(stack) else layout.copy(stack))
    # These include a broadcast stack's row, which is the same memory in every turn.
    outer, carries = {view.buffer for view in turn.views.values()}, []
    for x, y, first in zip(own.carries, nexts, firsts, strict=True):
        carries.append(carry := Carry(rows, x.type, keeps_all=not {x, y}.isdisjoint(stacked)))
        layout.write(carry.first, first)
        turn.views[x] = carry.read()
    for inner in body.ops:
        turn.add(inner)
    stacks: dict[Variable, View] = {}
    for x, y, carry in zip(own.carries, nexts, carries, strict=True):
        carry.write(_as_row(turn, y, outer))
        stacks |= dict(zip((x, y), carry.stacks(), strict=True))
    for y in (y for y in stacked if y not in stacks):
        stacks[y] = rows.write(_as_row(turn, y, outer))
    layout.work.append(Turns(length, rows.cursors, turn.work, layout.origin))
    return [*(carry.last for carry in carries), *(stacks[y] for y in stacked)]


def _as_row(layout: Layout, variable: Variable, outer: Collection[Buffer]) -> View:
    """`variable` in a buffer that a cursor can move: if possible, the one it is made in."""
    view = layout.views[variable]
    is_own = view.buffer.kind == "temporary" and view.buffer not in outer
    if not is_own or not view.is_whole or view.buffer.is_packed:
        view = layout.copy(view)
    view.buffer.kind = "row"
    return view

"""Lets a pass reach inside loops: each body is rewritten as a program of its own."""

from __future__ import annotations

from collections.abc import Callable

from graphdrop.ir.body import Body, refuse_writes
from graphdrop.ir.nested import BODY
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import inputs_of
from graphdrop.rewrite.draft import Draft


def in_bodies(
    program: Program,
    rewrite: Callable[[Program], Program],
    before_changing: Callable[[Op, Program], None] = lambda loop, turn: None,
) -> Program:
    """`program` with the bodies of its own loops rewritten. Itself, if each comes back as it was.

    In a body, the weights that stay fixed are stored values, under their own names. If it gains
    new ones, the result is a snapshot.
    """
    if not any(op.body for op in program.ops):
        return program
    draft, has_changed = Draft(program), False
    for op in program.ops:
        with Building(draft, op.origin):
            results = _rewritten(op, draft, rewrite, before_changing) if op.body else None
        if results is None:
            draft.keep(op)
            continue
        has_changed = True
        for result, replacement in zip(op.outputs, results, strict=True):
            draft.replace(result, replacement)
    return draft.finished(snapshot=bool(draft.state)) if has_changed else program


def _rewritten(
    op: Op,
    draft: Draft,
    rewrite: Callable[[Program], Program],
    before_changing: Callable[[Op, Program], None],
) -> tuple[Variable, ...] | None:
    body, program = op.attrs[BODY], draft.old
    own, given = inputs_of(body.inputs, op.attrs), inputs_of(op.inputs, op.attrs)
    names = set(body.variables)
    weights = {}
    for x, outer in zip(own.wholes, given.wholes, strict=True):
        is_fixed = outer.is_stored and not program.writer(outer) and x.type == outer.type
        if is_fixed and outer.name not in names - {x.name}:
            weights[x] = outer
            names.add(outer.name)
    turn, inputs = body.as_program(program, weights)
    # As outputs, the weights that others read too are not taken to go away with their reader.
    shared = [x.name for x in weights.values() if len(program.readers(x)) > 1]
    turn.outputs = [*turn.outputs, *shared]
    if (new := rewrite(turn)) is turn:
        return None
    before_changing(op, new)
    for inner in new.ops:
        refuse_writes(inner)
    count = len(own.carries) + len(own.stacks)
    body, read = Body.outlined(
        new.fetches(inputs[:count]), new.ops, new.outputs[: len(body.results)]
    )
    outer_of = {x.name: outer for x, outer in zip(inputs, op.inputs, strict=True)}
    wholes = [outer_of[x.name] if x.name in outer_of else _declared(x, new, draft) for x in read]
    return op.definition.apply(*op.inputs[:count], *wholes, **{**op.attrs, BODY: body})


def _declared(weight: Variable, turn: Program, draft: Draft) -> Variable:
    if not weight.is_stored:
        raise ValueError(f"a pass cannot add the input {weight.name!r} inside a loop")
    name = weight.name
    while name in draft.variables or name in draft.old.variables:
        name = draft.fresh_name(weight.name)
    return draft.store(name, turn.state[weight.name], weight.kind, weight.location)

"""Puts dropout into a program that has none, such as a model exported in eval mode.

The new ops upscale, so in test mode the program computes what it did before. Each comes between
a value and its readers: fetching the value by name still gives it whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from functools import partial
from typing import Any, TypeAlias

from graphdrop import layers
from graphdrop.base.errors import DTypeError, unknown_name
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin
from graphdrop.ir.variable import Variable
from graphdrop.ops.random import UPSCALE
from graphdrop.rewrite.bodies import in_bodies

Place: TypeAlias = OpDef | Variable | str


def insert_dropout(program: Program, after: Place | Iterable[Place], dropout_prob: Any) -> Program:
    """Drop each value that `after` stands for, on its way to the ops that read it.

    `after` is one or several of: a Variable, a value's name, or a type of op such as `ops.relu`
    or "relu", which stands for the results of all such ops. The new ops have the program's mode.

    >>> import graphdrop as gd
    >>> program = gd.parse("input %x: f32[4]\\n%h = relu(%x)\\n%y = exp(%h)")
    >>> [op.type for op in insert_dropout(program, "relu", 0.1).ops]
    ['relu', 'dropout', 'exp']
    """
    if not isinstance(program, Program):
        raise TypeError(f"insert_dropout takes a Program, got {type(program).__name__}")
    if any(op.role != "forward" for op in program.ops):
        raise ValueError(
            "insert_dropout would change ops whose gradients are already built; "
            "run it before minimize"
        )
    places = [after] if isinstance(after, OpDef | Variable | str) else list(after)
    if not places:
        raise ValueError("after is empty: it must give a value or a type of op")
    inside: set[Any] = {
        kind
        for loop in program.ops
        for op in nested_ops(loop.body.ops if loop.body else ())
        for kind in (op.definition, op.type, *(y.name for y in op.outputs if not y.is_temporary))
    }
    chosen: set[Variable] = set()
    for place in places:
        try:
            chosen.update(_values_at(program, place))
        except ValueError:
            if place not in inside:
                raise
    in_loops = partial(_in_a_turn, places=inside.intersection(places), dropout_prob=dropout_prob)
    program = in_bodies(program, in_loops)
    return _inserted(program, set(program.fetches(chosen)), dropout_prob)


def _in_a_turn(turn: Program, places: Set[Place], dropout_prob: Any) -> Program:
    """The next turn reads a body's results, so those are dropped too."""
    turn = in_bodies(turn, partial(_in_a_turn, places=places, dropout_prob=dropout_prob))
    chosen = {
        y
        for op in turn.ops
        for y in op.outputs
        if y.dtype.kind == "f"
        and (y.name in places or (y is op.outputs[0] and places & {op.definition, op.type}))
    }
    return _inserted(turn, chosen, dropout_prob, turn.outputs) if chosen else turn


def _inserted(
    program: Program, chosen: Set[Variable], dropout_prob: Any, outputs: Sequence[Variable] = ()
) -> Program:
    result = program.blank(program.declarations)
    dropped: dict[Variable, Variable] = {}

    def read(x: Variable) -> Variable:
        if x in chosen and x not in dropped:
            dropped[x] = layers.dropout(x, dropout_prob, dropout_implementation=UPSCALE)
        return dropped.get(x, x)

    with Building(result, current_origin()):
        for op in program.ops:
            result.adopt(op, inputs=[*map(read, op.inputs)])
        result.keep_outputs([*map(read, outputs)] or program.outputs, like=program)
    return result


def _values_at(program: Program, place: Place) -> list[Variable]:
    """What `place` stands for, less what dropout would be lost on."""
    kind = place.name if isinstance(place, OpDef) else place
    types = dict.fromkeys(op.type for op in program.ops)
    # Exporters name the first relu's result "relu", so the type comes before the name.
    if isinstance(kind, str) and kind in types:
        values = [op.outputs[0] for op in program.ops if op.type == kind and op.outputs]
    elif isinstance(place, OpDef):
        raise unknown_name("op in this program", kind, types)
    elif isinstance(place, str) and place not in program.variables:
        raise unknown_name("type of op or value", place, [*types, *program.variables])
    else:
        values = [program.var(place)]
    floats = [value for value in values if value.dtype.kind == "f"]
    if not floats:
        raise DTypeError(f"only floats can be dropped, and {kind!r} gives none")
    read = [value for value in floats if program.readers(value)]
    if not read:
        raise ValueError(f"no op reads {kind!r}, so dropout after it would change nothing")
    return read

"""Puts dropout into a program that has none, such as a model exported in eval mode.

The new ops upscale, so in test mode the program computes what it did before. Each comes between
a value and its readers: fetching the value by name still gives it whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from graphdrop import layers
from graphdrop.base.errors import DTypeError, unknown_name
from graphdrop.ir.definition import OpDef
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin
from graphdrop.ir.variable import Variable
from graphdrop.ops.random import UPSCALE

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
    chosen = {value for place in places for value in _values_at(program, place)}
    if not chosen:
        raise ValueError("after is empty: it must give a value or a type of op")
    result = program.blank(program.declarations)
    dropped: dict[Variable, Variable] = {}
    with Building(result, current_origin()):
        for op in program.ops:
            for x in op.inputs:
                if x in chosen and x not in dropped:
                    dropped[x] = layers.dropout(x, dropout_prob, dropout_implementation=UPSCALE)
            result.adopt(op, inputs=[dropped.get(x, x) for x in op.inputs])
    result.keep_outputs(program.outputs, like=program)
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

"""Makes the parts of a program that lie between its opaque ops runnable."""

from __future__ import annotations

import zlib
from collections import Counter

from graphdrop import ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import symbol, symbols_in
from graphdrop.ir.types import BOOL, FLOAT32, FOREIGN, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.opaque import OPAQUE

_STREAMS = 1024


def is_runnable(program: Program) -> bool:
    has_opaque = any(op.definition in OPAQUE for op in program.ops)
    return not (has_opaque or any(x.dtype == FOREIGN for x in program.inputs))


def with_stand_ins(program: Program) -> Program:
    """A copy in which an opaque op's results are made up, and its inputs are further outputs.

    Both follow from the op's node, so they are alike in programs that share it. Foreign values
    become floats.
    """
    if is_runnable(program):
        return program
    copy = program.blank([x for x in program.declarations if x.is_stored])
    for x in program.inputs:
        type = TensorType(FLOAT32 if x.dtype == FOREIGN else x.dtype, x.shape)
        copy.declare(x.name, type, "input", x.location)
    sizes = symbols_in(tuple(x.shape for x in program.inputs))
    outputs, seen = [y.name for y in program.outputs], Counter[int]()
    for op in program.ops:
        if op.definition not in OPAQUE:
            copy.adopt(op, inputs=[copy.var(x.name) for x in op.inputs])
            continue
        key = zlib.crc32(op.attrs["node"].tobytes())
        seen[key] += 1
        for name in sorted(symbols_in(tuple(y.shape for y in op.outputs)) - sizes):
            copy.declare(f"#{name}", TensorType(BOOL, (symbol(name),)), "input", op.location)
            sizes |= {name}
        with Building(copy, op.origin):
            for position, x in enumerate(op.inputs):
                name = f"input {position} of {op.attrs['operator']} {key:08x}.{seen[key]}"
                outputs.append(ops.identity(copy.var(x.name), name=name).name)
            for position, y in enumerate(op.outputs):
                copy.rename(_made_up(y, (key + seen[key] + position) % _STREAMS), y)
    copy.outputs = outputs
    return copy


def _made_up(y: Variable, stream: int) -> Variable:
    if y.dtype.kind == "i":  # They may be indices, and 0 is always one.
        return ops.fill_constant(shape=y.shape, dtype=y.dtype.name, value=0)
    draws = ops.gaussian_random(shape=y.shape, mean=0.5, stream=stream)
    return (
        draws > 0 if y.dtype == BOOL else draws.astype(FLOAT32 if y.dtype == FOREIGN else y.dtype)
    )

"""Checks a whole program against the rules that building it op by op upholds."""

from __future__ import annotations

from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.types import type_of
from graphdrop.memory import HOST


class VerifyError(ValueError):
    """A program that breaks the IR's rules, most likely after a faulty pass."""


def verify(program: Program) -> None:
    """Raise VerifyError unless every op reads defined values and has the types it claims."""
    rebuilt = program.blank(program.declarations)
    for variable in rebuilt.declarations:
        if variable.is_stored:
            if variable.name not in program.state:
                raise VerifyError(f"{variable!r} is missing from the state")
            (array,) = program.state.resident([variable.name], HOST)
            if type_of(array) != variable.type:
                raise VerifyError(f"{variable!r} is stored as {type_of(array)}")
    for op in program.ops:
        try:
            _rebuild(op, program, rebuilt)
        except (ValueError, TypeError) as error:
            raise VerifyError(f"{error}\n  in {op!r}\n  built at {op.location}") from error
    for output in program.outputs:
        if output.program is not program or output.name not in rebuilt.variables:
            raise VerifyError(f"nothing in the program computes its output {output!r}")


def _rebuild(op: Op, program: Program, rebuilt: Program) -> None:
    for variable in op.inputs + op.outputs:
        if program.variables.get(variable.name) is not variable:
            raise ValueError(f"{variable!r} is not one of this program's values")
    for variable in op.inputs:
        if variable.name not in rebuilt.variables:
            raise ValueError(f"{variable!r} is read before it is computed")
    rebuilt.adopt(op, attrs=op.attrs)
    for result in op.outputs:
        if rebuilt.var(result).type != result.type:
            raise ValueError(f"{result!r} should be {rebuilt.var(result).type}")

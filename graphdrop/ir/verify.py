"""Checks a whole program against the rules that building it op by op upholds."""

from __future__ import annotations

from collections.abc import Mapping

from graphdrop.base.errors import located
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable


class VerifyError(ValueError):
    """A program that breaks the IR's rules, most likely after a faulty pass."""


def verify(program: Program) -> None:
    """Raise VerifyError unless every op reads defined values and has the types it claims."""
    defined, variables = set(program.declarations), program.variables
    for variable in program.declarations:
        if variable.is_stored:
            if variable.name not in program.state:
                raise VerifyError(f"{variable!r} is missing from the state")
            if (stored := program.state.type_of(variable.name)) != variable.type:
                raise VerifyError(f"{variable!r} is stored as {stored}")
    for op in program.ops:
        try:
            _check(op, program, variables, defined)
        except (ValueError, TypeError) as error:
            raise located(VerifyError(f"{error}\n  in {op!r}"), op.location) from error
        defined.update(op.outputs)
    for output in program.outputs:
        if output not in defined:
            raise VerifyError(f"nothing in the program computes its output {output!r}")


def _check(
    op: Op, program: Program, variables: Mapping[str, Variable], defined: set[Variable]
) -> None:
    for variable in op.inputs + op.outputs:
        if variables.get(variable.name) is not variable:
            raise ValueError(f"{variable!r} is not one of this program's values")
    for variable in op.inputs:
        if variable not in defined:
            raise ValueError(f"{variable!r} is read before it is computed")
    signature = program.signature_of(op.definition, op.inputs, op.attrs, op.role, itself=op)
    for result, type in zip(op.outputs, signature.results, strict=True):
        if result in defined:
            raise ValueError(f"{result!r} is computed twice")
        if result.type != type:
            raise ValueError(f"{result!r} should be {type}")

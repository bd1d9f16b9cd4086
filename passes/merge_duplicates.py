"""Common subexpression elimination (CSE): an op goes if an earlier one has its kind and operands.

Left alone: an op that is random or writes state. Two dropouts of one value are two draws.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from graphdrop import ops
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.rewrite import Skip, analysis, program_of, rule


@rule(preserves_values=True)
def merge_duplicates(op: Op) -> Sequence[Variable] | Skip:
    """Replace an op by the results of an earlier one that does the same work."""
    if op.is_random or op.writes:
        return Skip("it makes its own draws" if op.is_random else "it updates state")
    original = _originals(program_of(op.outputs[0])).get(op, op)
    if not op.inputs and original.outputs[0].is_temporary and not op.outputs[0].is_temporary:
        return Skip("it does no work, and the earlier one has no name")
    return Skip("no earlier op does the same") if original is op else original.outputs


@analysis
def _originals(program: Program) -> dict[Op, Op]:
    """Value numbering, in one walk, so that two long equal chains merge in one sweep."""
    differentiated = program.differentiated()
    originals: dict[Op, Op] = {}
    first: dict[Hashable, Op] = {}
    same: dict[Variable, Variable] = {}
    for op in program.ops:
        # An identity may be all that gives an output its name.
        if op.is_random or op.writes or op.definition is ops.identity:
            continue
        # Merging across these would hide from later rules that an op has a gradient.
        purpose = op.role, op.origin.serves, op in differentiated
        inputs = tuple([same.get(x, x).name for x in op.inputs])
        original = first.setdefault((op.definition, inputs, attrs_key(op.attrs), purpose), op)
        originals[op] = original
        same.update(zip(op.outputs, original.outputs, strict=True))
    return originals

"""Names a run by all that its lowering depends on, so that another process need not repeat it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphdrop.devices import cache
from graphdrop.devices.memo import constants_of, remembered, token
from graphdrop.ir.attributes import has_text_form
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import nested_ops
from graphdrop.ir.printing import format_declaration, format_op
from graphdrop.ir.program import Program
from graphdrop.ir.registry import is_built_in
from graphdrop.ir.variable import Variable
from graphdrop.transforms.lowering import Lowered, lower

# A shorter program is planned about as soon as its plan is found.
_FEWEST_OPS, _FEWEST_PRIMITIVES = 8, 100


def remembered_lowering(
    program: Program, fetches: Sequence[Variable], whole: Collection[OpDef]
) -> Lowered:
    """`lower`, with a `key` unless the text form leaves something out, as a user's formula.

    A training step has none either. Its plan is large, and writing it would delay the first step.
    """
    ops = list(nested_ops(program.ops))
    is_told = (is_built_in(op.definition) and (op.body or has_text_form(op.attrs)) for op in ops)
    trains = not program.is_test and any(op.signature.writes for op in ops)
    if trains or len(ops) < _FEWEST_OPS or not all(is_told):
        return lower(program, fetches, whole=whole)
    key = cache.key_of(
        repr((program.is_test, [x.name for x in fetches], whole)),
        *(f"{format_declaration(x)} {x.location!r}" for x in program.declarations),
        *(f"{format_op(op, arrays={})} {op.origin}" for op in ops),
    )

    def keyed() -> Lowered:
        lowered = lower(program, fetches, whole=whole)
        if len(lowered.ops) >= _FEWEST_PRIMITIVES:
            object.__setattr__(lowered, "key", token())
        return lowered

    outside = [*ops, *constants_of(program.ops)]
    return remembered(["lowered", key], keyed, outside, is_kept=lambda lowered: bool(lowered.key))

"""The largest or smallest entries of an axis."""

from __future__ import annotations

from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.ordered import arg_topk
from graphdrop.ops.scattering import gather_elements


@op
def topk(x: Variable, *, k: Dim, axis: int = -1, largest: bool = True) -> tuple[Variable, Variable]:
    """The entries that `arg_topk` finds, and their positions."""
    positions = arg_topk(x, k=k, axis=axis, largest=largest)
    return gather_elements(x, positions, axis=axis), positions

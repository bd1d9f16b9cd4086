"""Keeps the NaN of a discarded value out of the gradient.

The cotangent of what a `where` drops is 0, but the chain rule multiplies it by local derivatives
that may be inf or NaN. These ops make such a product 0. They leave every finite number alone, so
the derivative with respect to a cotangent stays right where that happens to be 0.
"""

from __future__ import annotations

import math

from graphdrop.ir.definition import op
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.reductions import Axes
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.reductions import reduce_all


@op(selects=True)
def finite_if_unused(x: Variable, cotangent: Variable, *, dim: Axes = ()) -> Variable:
    """`x`, with 0 for each inf or NaN at which `cotangent` is 0 all along the axes `dim`."""
    is_unused = cotangent == 0
    if dim != ():
        is_unused = reduce_all(is_unused, dim=dim, keep_dim=True)
    return where(is_unused & ~(abs(x) < math.inf), 0, x)

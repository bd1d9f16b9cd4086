"""Dropout."""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop import ops
from graphdrop.ir.variable import Variable
from graphdrop.ops.rates import Rate


def dropout(
    x: Variable,
    dropout_prob: Rate,
    is_test: bool | None = None,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
    *,
    axis: int | Sequence[int] | None = None,
) -> Variable:
    """Zero each element of `x` with probability p = `dropout_prob`, a number or a fed scalar.

    With m the mask, "downgrade_in_infer" gives x * m in training and x * (1 - p) in test mode;
    "upscale_in_train" gives x * m / (1 - p) and x. `is_test=None` takes the program's mode.
    `axis` lists the axes along which the mask varies; by default, all. A `seed` here freezes
    the mask, so for repeatable training give the seed to the Program instead.
    """
    is_fed = isinstance(dropout_prob, Variable)
    return ops.dropout(
        *((x, dropout_prob) if is_fed else (x,)),
        dropout_prob=None if is_fed else dropout_prob,
        is_test=is_test,
        seed=seed,
        dropout_implementation=dropout_implementation,
        axis=axis,
        name=name,
    )

"""Losses and metrics, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.ir.variable import Variable


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Any:
    """Each row's loss, with size 1 on `axis`; with `return_softmax`, also the probabilities.

    `label` holds class numbers, as [N] or [N, 1], or with `soft_label` a distribution per row.
    Rows labelled `ignore_index` get a loss of 0. The stable formula is always used.
    """
    loss = ops.softmax_with_cross_entropy(
        logits, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis, name=name
    )
    return (loss, ops.softmax(logits, axis=axis)) if return_softmax else loss


def cross_entropy(
    input: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    name: str | None = None,
) -> Variable:
    """Each row's loss, as [N, 1], where `input` holds probabilities rather than logits."""
    return ops.cross_entropy(
        input, label, soft_label=soft_label, ignore_index=ignore_index, name=name
    )


def square_error_cost(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """`(input - label)**2`, elementwise."""
    return ops.square_error_cost(input, label, name=name)


def accuracy(input: Variable, label: Variable, k: int = 1, name: str | None = None) -> Variable:
    """The share of rows whose label is among the `k` highest scores."""
    return ops.accuracy(input, label, k=k, name=name)

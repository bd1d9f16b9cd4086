"""Losses and metrics, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import flag
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer, no_outputs, placeholders, without_unit_axis
from graphdrop.ops.checks import INTEGERS, common_dtype


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    name: str | None = None,
    *,
    label_smoothing: float = 0.0,
) -> Any:
    """Each row's loss, with size 1 on `axis`; with `return_softmax`, also the probabilities.

    `label` holds class numbers, as [N] or [N, 1], or with `soft_label` a distribution per row.
    Rows labelled `ignore_index` get a loss of 0. `label_smoothing` is the share of each label
    that is spread evenly over all classes. The stable formula is always used.
    """
    placeholders(numeric_stable_mode=numeric_stable_mode)
    loss = ops.softmax_with_cross_entropy(
        logits,
        label,
        soft_label=soft_label,
        ignore_index=ignore_index,
        axis=axis,
        label_smoothing=label_smoothing,
        name=name,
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


def sigmoid_cross_entropy_with_logits(
    x: Variable,
    label: Variable,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Variable:
    """Binary cross entropy of each logit, against a label from 0 to 1.

    Those labelled `ignore_index` get a loss of 0. `normalize` divides by the number of the others.
    """
    return ops.sigmoid_cross_entropy_with_logits(
        x, label, ignore_index=ignore_index, normalize=normalize, name=name
    )


def binary_cross_entropy(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """Binary cross entropy of each element, where `input` holds probabilities, not logits."""
    return ops.binary_cross_entropy(input, label, name=name)


def one_hot(
    input: Variable, depth: Dim, allow_out_of_range: bool = False, name: str | None = None
) -> Variable:
    """Each label as a float32 row of `depth`, which takes the place of a last axis of size 1.

    A label out of range fails the run or, with `allow_out_of_range`, gets zeros.
    """
    with layer("one_hot", input):
        labels = without_unit_axis(input)
        if not flag("allow_out_of_range", allow_out_of_range):
            return ops.one_hot(labels, depth=depth, name=name)
        common_dtype(INTEGERS, labels)
        return ops.cast(labels[..., None] == ops.iota(shape=(depth,)), dtype="float32", name=name)


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """One-hot rows with the share `epsilon` spread evenly over the classes, or by `prior_dist`.

    As in Paddle, the result has the dtype of `label`, whatever `dtype` says.
    """
    as_dtype(dtype)
    prior = () if prior_dist is None else (prior_dist,)
    return ops.label_smooth(label, *prior, epsilon=epsilon, name=name)


def square_error_cost(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """`(input - label)**2`, elementwise."""
    return ops.square_error_cost(input, label, name=name)


def huber_loss(input: Variable, label: Variable, delta: float, name: str | None = None) -> Variable:
    """Half of each squared error up to `delta`, and a line of that slope beyond it."""
    return ops.huber_loss(input, label, delta=delta, name=name)


def cos_sim(X: Variable, Y: Variable, name: str | None = None) -> Variable:  # noqa: N803
    """The cosine between each example of `X` and of `Y`, which may have just one, as [N, 1]."""
    return ops.cos_sim(X, Y, name=name)


def gaussian_nll_loss(
    input: Variable,
    label: Variable,
    variance: Variable,
    full: bool = False,
    epsilon: float = 1e-6,
    name: str | None = None,
    *,
    beta: float = 0.0,
) -> Variable:
    """`(log(variance) + (input - label)**2 / variance) / 2`, elementwise, which learns the noise.

    `full` adds the constant log(2 pi) / 2, and a variance below `epsilon` counts as that. `beta`
    weighs each term by variance**beta, with no gradient: 0.5 keeps a network from giving up on
    the rows that it fits badly at first (Seitzer et al., 2022).
    """
    attrs = {"full": full, "epsilon": epsilon, "beta": beta}
    return ops.gaussian_nll_loss(input, label, variance, name=name, **attrs)


def accuracy(
    input: Variable,
    label: Variable,
    k: int = 1,
    correct: None = None,
    total: None = None,
    name: str | None = None,
) -> Variable:
    """The share of rows whose label is among the `k` highest scores."""
    no_outputs(correct=correct, total=total)
    return ops.accuracy(input, label, k=k, name=name)

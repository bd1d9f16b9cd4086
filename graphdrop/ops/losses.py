"""Losses and metrics. They never broadcast: [N] matches [N, 1], and nothing else does."""

from __future__ import annotations

import math

from graphdrop.base.arguments import FINITE, flag, in_range, integer
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim, Shape, product
from graphdrop.ir.types import FLOAT32, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import below_peak, log_softmax
from graphdrop.ops.checks import (
    FLOATS,
    INTEGERS,
    axis_of,
    broadcast,
    common_dtype,
    same_shape,
    spliced,
)
from graphdrop.ops.elementwise import square, stop_gradient
from graphdrop.ops.indexing import check_range
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.scalar import exp, log, maximum, where
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.rectifiers import softplus
from graphdrop.ops.reductions import mean, reduce_mean, reduce_norm
from graphdrop.ops.scattering import gather_elements

_MISMATCH = "the labels do not match the predictions"


def matched(label: Variable, shape: Shape, axis: int = -1, complaint: str = _MISMATCH) -> Variable:
    """`label` with `shape`, which it must have already but for a size of 1 on `axis`."""
    if label.ndim == len(shape) - 1 and shape[axis] == 1:
        same_shape(label.shape, spliced(shape, axis % len(shape)), complaint)
    elif label.ndim == len(shape) + 1 and label.shape[axis] == 1:
        same_shape(spliced(label.shape, axis % label.ndim), shape, complaint)
    else:
        same_shape(label.shape, shape, complaint)
    return reshaped(label, shape)


def _classes(label: Variable, scores: Variable, axis: int, exempt: int | None) -> Variable:
    """Class numbers, checked and shaped to compare with positions along `axis`."""
    common_dtype(INTEGERS, label)
    high = scores.shape[axis] - 1
    label = check_range(label, low=0, high=high, what="label", exempt=exempt)
    return matched(label, spliced(scores.shape, axis, 1), axis).astype(INT64)


def _picked(scores: Variable, classes: Variable, axis: int) -> Variable:
    # A comparison rather than a gather, so that it joins the kernel that made the scores.
    is_label = iota(shape=scores.shape, axis=axis) == classes
    return reduce_sum(where(is_label, scores, 0), dim=axis, keep_dim=True)


def _weighted(log_probabilities: Variable, label: Variable, axis: int) -> Variable:
    common_dtype(FLOATS, label)
    same_shape(label.shape, log_probabilities.shape, _MISMATCH)
    is_excluded = (label == 0) & ~(log_probabilities > -math.inf)  # -inf or NaN.
    terms = label.astype(log_probabilities.dtype) * where(is_excluded, 0, log_probabilities)
    return -reduce_sum(terms, dim=axis, keep_dim=True)


@op
def one_hot(label: Variable, *, depth: Dim) -> Variable:
    """A new last axis of size `depth`, with a float32 1 at each label and 0 elsewhere."""
    common_dtype(INTEGERS, label)
    label = check_range(label, low=0, high=depth - 1, what="label")
    return (label[..., None] == iota(shape=(depth,))).astype(FLOAT32)


@op
def label_smooth(
    label: Variable, prior: Variable | None = None, *, epsilon: float = 0.1, axis: int = -1
) -> Variable:
    """The distributions along `axis`, with the share `epsilon` spread evenly, or by `prior`."""
    dtype, share = common_dtype(FLOATS, label), in_range("epsilon", epsilon, 1)
    if prior is None:
        prior = 1 / as_variable(label.shape[axis_of(axis, label.ndim)], dtype)
    same_shape(broadcast(label.shape, prior.shape), label.shape, "the prior is larger than a label")
    return label * (1 - share) + prior.astype(dtype) * share


@op
def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
    label_smoothing: float = 0.0,
) -> Variable:
    """Each row's negative log-likelihood under `softmax(logits)`, with size 1 on `axis`."""
    axis, share = axis_of(axis, logits.ndim), in_range("label_smoothing", label_smoothing, 1)
    if flag("soft_label", soft_label):
        label = label_smooth(label, epsilon=share, axis=axis) if share else label
        return _weighted(log_softmax(logits, axis=axis), label, axis)
    classes = _classes(label, logits, axis, integer("ignore_index", ignore_index))
    shifted = below_peak(logits, axis)
    normaliser = log(reduce_sum(exp(shifted), dim=axis, keep_dim=True))
    score = _picked(shifted, classes, axis)
    if share:
        score = score * (1 - share) + reduce_mean(shifted, dim=axis, keep_dim=True) * share
    return where(classes == ignore_index, 0, normaliser - score)


def _likelihoods(input: Variable, label: Variable, ignore_index: int) -> tuple[Variable, Variable]:
    """The class numbers, and the probability of each: 1 where it is ignored."""
    classes = _classes(label, input, input.ndim - 1, integer("ignore_index", ignore_index))
    is_ignored = classes == ignore_index
    picked = gather_elements(input, where(is_ignored, 0, classes), axis=-1)
    return classes, where(is_ignored, 1, picked)


def _cross_entropy_gradient(
    g: Variable, y: Variable, input: Variable, label: Variable, soft_label: bool, ignore_index: int
) -> list[Variable | None] | None:
    """A comparison rather than a scatter, so that it joins the kernel that reads it."""
    if soft_label:
        return None
    classes, likelihoods = _likelihoods(input, label, ignore_index)
    slopes = where(classes == ignore_index, 0, -widened(g) / widened(likelihoods))
    return [where(iota(shape=input.shape, axis=input.ndim - 1) == classes, slopes, 0), None]


@op(grad=_cross_entropy_gradient)
def cross_entropy(
    input: Variable, label: Variable, *, soft_label: bool = False, ignore_index: int = -100
) -> Variable:
    """Each row's negative log-likelihood under the probabilities `input`."""
    common_dtype(FLOATS, input)
    axis = axis_of(-1, input.ndim)
    if flag("soft_label", soft_label):
        same_shape(label.shape, input.shape, _MISMATCH)
        return _weighted(log(where((label == 0) & (input == 0), 1, input)), label, axis)
    return -log(_likelihoods(input, label, ignore_index)[1])


def _binary_labels(label: Variable, like: Variable, exempt: int | None = None) -> Variable:
    """Yes-or-no labels, or the chances of yes, checked and with the type of `like`."""
    label = label.astype(common_dtype(FLOATS, like))
    return matched(check_range(label, low=0, high=1, what="label", exempt=exempt), like.shape)


@op
def sigmoid_cross_entropy_with_logits(
    x: Variable, label: Variable, *, ignore_index: int = -100, normalize: bool = False
) -> Variable:
    """Each element's negative log-likelihood under `sigmoid(x)`."""
    label = _binary_labels(label, x, integer("ignore_index", ignore_index))
    is_counted, is_negative = label != ignore_index, x < 0
    # With relu and abs in place of these choices, the slope at exactly 0 would be wrong.
    loss = x * where(is_negative, -label, 1 - label) + softplus(where(is_negative, x, -x))
    loss = where(is_counted, loss, 0)
    if flag("normalize", normalize):
        return loss / maximum(reduce_sum(is_counted.astype(x.dtype)), 1)
    return loss


def _bounded_log(p: Variable) -> Variable:
    return maximum(log(p), -100)


def _binary_gradient(g: Variable, y: Variable, input: Variable, label: Variable) -> list[Variable]:
    p = widened(input)
    for_input = g * (p - _binary_labels(label, p)) / maximum(p * (1 - p), 1e-12)
    return [for_input, reshaped(g * (_bounded_log(1 - p) - _bounded_log(p)), label.shape)]


@op(grad=_binary_gradient)
def binary_cross_entropy(input: Variable, label: Variable) -> Variable:
    """Each element's negative log-likelihood under the probability `input`.

    As in PyTorch, a logarithm stops at -100, so that a certain miss leaves the step finite.
    """
    label, p = _binary_labels(label, input), check_range(input, low=0, high=1, what="probability")
    return -(label * _bounded_log(p) + (1 - label) * _bounded_log(1 - p))


def _residual(input: Variable, label: Variable) -> Variable:
    return input - matched(label, input.shape).astype(common_dtype(FLOATS, input))


@op
def huber_loss(input: Variable, label: Variable, *, delta: float) -> Variable:
    """Half the squared error up to `delta`, and from there a line of that slope."""
    error = abs(_residual(input, label))
    near = where(error > in_range("delta", delta, FINITE), delta, error)
    return near * (error - near / 2)


@op
def cos_sim(x: Variable, y: Variable) -> Variable:
    """The cosine between each pair of examples, as [N, 1]. Beside a zero vector it is 0."""
    common_dtype(FLOATS, x, y)
    axis_of(0, min(x.ndim, y.ndim))
    same_shape(y.shape, (1 if y.shape[0] == 1 else x.shape[0], *x.shape[1:]), "the shapes differ")
    a, b = (reshaped(v, (v.shape[0], product(v.shape[1:]))) for v in (x, y))
    scale = reduce_norm(a, dim=1, keep_dim=True) * reduce_norm(b, dim=1, keep_dim=True)
    return reduce_sum(a * b, dim=1, keep_dim=True) / where(scale == 0, math.inf, scale)


@op
def square_error_cost(input: Variable, label: Variable) -> Variable:
    """`(input - label)**2`, with the shape of `input`."""
    return square(_residual(input, label))


@op
def gaussian_nll_loss(
    input: Variable,
    label: Variable,
    variance: Variable,
    *,
    full: bool = False,
    epsilon: float = 1e-6,
    beta: float = 0.0,
) -> Variable:
    """Each label's negative log-likelihood under a normal with the mean `input`."""
    errors = square_error_cost(input, label)
    common_dtype(FLOATS, input, variance)
    if variance.ndim == input.ndim - 1 > 0:  # One for each row, as in PyTorch.
        variance = variance[..., None]
    same_shape(broadcast(input.shape, variance.shape), input.shape, "there are too many variances")
    variance = check_range(variance, low=0, high=math.inf, what="variance")
    # A variance below the floor keeps its gradient, or it could never rise again.
    variance += stop_gradient(maximum(in_range("epsilon", epsilon, FINITE) - variance, 0))
    loss = (log(variance) + errors / variance) * 0.5
    loss = loss + math.log(2 * math.pi) / 2 if flag("full", full) else loss
    return loss * stop_gradient(variance**beta) if in_range("beta", beta, 1) else loss


@op(grad=lambda g, y, input, label, k: [None, None])
def accuracy(input: Variable, label: Variable, *, k: int = 1) -> Variable:
    """The share of rows whose label is among the `k` highest scores; ties go to the first."""
    axis = axis_of(-1, input.ndim)
    classes = _classes(label, input, axis, None)
    score = _picked(input, classes, axis)
    is_earlier = iota(shape=input.shape, axis=axis) < classes
    # Phrased so that a NaN score is beaten by every entry.
    is_ahead = ~(input <= score) | ((input == score) & is_earlier)
    rank = reduce_sum(is_ahead.astype(INT64), dim=axis, keep_dim=True)
    return mean((rank < integer("k", k, 1)).astype(FLOAT32))

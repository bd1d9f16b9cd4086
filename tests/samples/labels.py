"""Binary losses, and ways to make and smooth labels."""

import numpy as np
from scipy import special

from graphdrop import layers
from samples.arithmetic import X
from samples.sample import Input, Sample, between, real, whole

CHANCES = between(0.05, 0.95, "n", "m")
ANSWERS = Input(("n",), lambda rng, size: rng.choice([0, 1, -100], size), "int64")


def surprise(p, label):
    return -special.xlogy(label, p) - special.xlog1py(1 - label, -p)


def of_the_counted(x, label):
    is_counted = label[:, None] >= 0
    return is_counted * surprise(special.expit(x), label[:, None]) / max(is_counted.sum(), 1)


def smoothed_loss(x, label):
    target = 0.8 * np.eye(5)[label] + 0.2 / 5
    return (target * (np.log(np.exp(x).sum(1, keepdims=True)) - x)).sum(1, keepdims=True)


SAMPLES = [
    Sample(
        "sigmoid_cross_entropy_with_logits",
        layers.sigmoid_cross_entropy_with_logits,
        lambda x, label: surprise(special.expit(x), label),
        X,
        CHANCES,
    ),
    Sample(
        "sigmoid_cross_entropy_with_logits",
        lambda x, label: layers.sigmoid_cross_entropy_with_logits(x, label, normalize=True),
        of_the_counted,
        real("n", 1),
        ANSWERS,
        label="ignoring",
    ),
    Sample("binary_cross_entropy", layers.binary_cross_entropy, surprise, CHANCES, CHANCES),
    Sample(
        "softmax_with_cross_entropy",
        lambda x, label: layers.softmax_with_cross_entropy(x, label, label_smoothing=0.2),
        smoothed_loss,
        real("n", 5),
        whole(0, 5, "n"),
        label="smoothed",
    ),
    Sample(
        "one_hot",
        lambda label: layers.one_hot(label, 4),
        lambda label: np.eye(4)[label[:, 0]],
        whole(0, 4, "n", 1),
    ),
    Sample("label_smooth", layers.label_smooth, lambda p: 0.9 * p + 0.1 / p.shape[1], CHANCES),
]

import numpy as np
from scipy import special, stats
from support import DOWNGRADE, UPSCALE, reference_draw, reference_mask

import graphdrop as gd
from graphdrop import layers, ops
from samples.arithmetic import X
from samples.sample import SEED, SIZES, Input, Sample, between, positive, real, whole

LABELS = Input(("n",), lambda rng, size: rng.choice([0, 1, 2, 3, 4, -100], size), "int64")
START = np.linspace(0.5, 2, 21).round(2).astype("float16").astype("float64")


def picked(scores, labels):
    return np.where(labels < 0, 0, scores[np.arange(len(scores)), labels % 5])[:, None]


def log_softmax(x):
    return x - special.logsumexp(x, 1, keepdims=True) if x.size else x


def dropout(implementation, is_test, formula):
    return Sample(
        "dropout",
        lambda x: layers.dropout(x, 0.3, is_test, dropout_implementation=implementation),
        formula,
        X,
        label=f"{implementation}-{'test' if is_test else 'training'}",
        is_random=not is_test,
    )


def update(op, slots, updates, *more, **attrs):
    """One step on a parameter "w", at rate 0.1. It and its `slots` all begin as START."""

    def build(grad):
        w, *state = (gd.parameter(name, START.astype(grad.dtype)) for name in ("w", *slots))
        scalars = [gd.constant(0.1, "float64"), *map(gd.constant, more)]
        op.apply(w, grad, *state, *scalars, **attrs)
        return w

    return Sample(
        op.name,
        build,
        lambda g: START,
        real(21),
        label="-".join(attrs),
        updates=updates,
        gradient=lambda g: [0 * g],
    )


def assignment(x):
    w = gd.parameter("w", START.astype(x.dtype))
    ops.assign.apply(w, w[::-1] + x)
    return w


def after_rmsprop(g):
    m, v = (START + g) / 2, (START + g**2) / 2
    u = 0.25 * START + 0.1 * g / np.sqrt(np.maximum(v - m**2, 0) + 4)
    return {"w": START - u, "u": u, "m": m, "v": v}


def after_adam(g, kept=1):
    m, v = 0.9 * START + 0.1 * g, 0.99 * START + 0.01 * g**2
    step = m / (1 - 0.9**3) / (np.sqrt(v / (1 - 0.99**3)) + 0.01)
    return {"w": kept * START - 0.1 * step, "m": m, "v": v}


SAMPLES = [
    dropout(DOWNGRADE, False, lambda x: x * reference_mask(x.shape, 0.3, SEED)),
    dropout(UPSCALE, False, lambda x: x * reference_mask(x.shape, 0.3, SEED) / 0.7),
    dropout(DOWNGRADE, True, lambda x: x * 0.7),
    dropout(UPSCALE, True, lambda x: x),
    Sample(
        "dropout",
        lambda x: layers.dropout(
            x, gd.constant(0.3, "float64"), dropout_implementation=UPSCALE, axis=[0, 2]
        ),
        lambda x: x * reference_mask((len(x), 1, x.shape[2]), 0.3, SEED) / 0.7,
        real("n", 2, "m"),
        label="rate-as-input-on-axes",
        is_random=True,
    ),
    Sample(
        "uniform_draws",
        lambda: ops.uniform_draws(shape=(301,), offset=5),
        lambda: np.array([reference_draw(5 + i, SEED) - 2**31 for i in range(301)], "int32"),
        is_random=True,
    ),
    Sample("run_seed", lambda: ops.run_seed(), lambda: np.int64(SEED), is_random=True),
    Sample("run_position", lambda: ops.run_position(), lambda: np.int64(0), is_random=True),
    Sample(
        "softmax_with_cross_entropy",
        layers.softmax_with_cross_entropy,
        lambda x, y: -picked(log_softmax(x), y),
        real("n", 5),
        LABELS,
    ),
    Sample(
        "softmax_with_cross_entropy",
        lambda x, y: layers.softmax_with_cross_entropy(x, y, soft_label=True),
        lambda x, y: -(y * log_softmax(x)).sum(1, keepdims=True),
        X,
        between(0.1, 1, "n", "m"),
        label="soft",
    ),
    Sample(
        "cross_entropy",
        layers.cross_entropy,
        lambda p, y: -picked(np.log(p), y),
        positive("n", 5),
        LABELS,
    ),
    Sample(
        "cross_entropy",
        lambda p, y: layers.cross_entropy(p, y, soft_label=True),
        lambda p, y: -(y * np.log(p)).sum(1, keepdims=True),
        positive("n", "m"),
        between(0.1, 1, "n", "m"),
        label="soft",
    ),
    Sample(
        "gaussian_nll_loss",
        lambda x, y, variance: layers.gaussian_nll_loss(x, y, variance, full=True),
        lambda x, y, variance: -stats.norm.logpdf(y, x, np.sqrt(variance[:, None])),
        real("n", 3),
        real("n", 3),
        positive("n"),
    ),
    Sample(
        "square_error_cost",
        layers.square_error_cost,
        lambda x, y: (x - y[:, None]) ** 2,
        real("n", 1),
        real("n"),
    ),
    Sample(
        "huber_loss",
        lambda x, y: layers.huber_loss(x, y, 0.7),
        lambda x, y: special.huber(0.7, x - y[:, None]),
        real("n", 1),
        real("n"),
    ),
    Sample(
        "cos_sim",
        layers.cos_sim,
        lambda x, y: (x * y).sum(1)[:, None] / np.sqrt((x * x).sum(1) * (y * y).sum(1))[:, None],
        real("n", 5),
        real("n", 5),
    ),
    Sample(
        "accuracy",
        lambda x, y: layers.accuracy(x, y, k=2),
        lambda x, y: np.float32((np.argsort(-x, kind="stable")[:, :2] == y).any(1).mean()),
        real("n", 5),
        whole(0, 5, "n", 1),
        sizes=SIZES[1:],
    ),
    Sample(
        "assign",
        assignment,
        lambda x: START,
        real(21),
        updates=lambda x: {"w": START[::-1] + x},
        gradient=lambda x: [0 * x],
    ),
    update(ops.sgd, [], lambda g: {"w": START - 0.1 * g}),
    update(
        ops.momentum,
        ["v"],
        lambda g: {"w": START - 0.1 * (0.5 * START + g), "v": 0.5 * START + g},
        momentum=0.5,
    ),
    update(ops.adam, ["m", "v"], after_adam, 3, beta2=0.99, epsilon=0.01),
    update(
        ops.adam,
        ["m", "v"],
        lambda g: after_adam(g, 0.95),
        3,
        beta2=0.99,
        epsilon=0.01,
        weight_decay=0.5,
    ),
    update(
        ops.adagrad,
        ["v"],
        lambda g: {"w": START - 0.1 * g / (np.sqrt(START + g**2) + 0.01), "v": START + g**2},
        epsilon=0.01,
    ),
    update(
        ops.rmsprop,
        ["u", "m", "v"],
        after_rmsprop,
        rho=0.5,
        epsilon=4.0,
        momentum=0.25,
        centered=True,
    ),
    update(ops.sgd, [], lambda g: {"w": np.clip(START - 0.1 * g, -1, 1)}, max_norm=1.0),
]

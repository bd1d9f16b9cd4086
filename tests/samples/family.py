import numpy as np
from scipy import special
from support import reference_draw, reference_mask

import graphdrop as gd
from graphdrop import layers, ops, schedules
from samples.arithmetic import X
from samples.sample import SEED, Sample, between

SATURATION = -1.6732632423543772 * 1.0507009873554805


def normals(shape):
    draws = np.array([reference_draw(i, SEED) for i in range(np.prod(shape))]).reshape(shape)
    return special.ndtri((draws + 0.5) / 2**32)


def alpha(x, p=0.3):
    m = reference_mask(x.shape, p, SEED)
    a = ((1 - p) * (1 + p * SATURATION**2)) ** -0.5
    return a * (x * m + SATURATION * (1 - m)) - a * SATURATION * p


def concrete(x, logit):
    draws = np.array([reference_draw(i, SEED) for i in range(x.size)]).reshape(x.shape)
    p, u = special.expit(logit), (draws + 0.5) / 2**32
    # The paper's formula, on 1 - u.
    drop = special.expit((np.log(p) - np.log(1 - p) + np.log(1 - u) - np.log(u)) / 0.4)
    return x * (1 - drop) / (1 - p)


def live(layer, rate, formula, label="", **options):
    def build(x):
        return layer(x, gd.constant(0.3, "float64") if rate is None else rate, **options)

    return Sample(layer.__name__, build, formula, X, label=label, is_random=True)


SAMPLES = [
    Sample(
        "scheduled",
        lambda: ops.scheduled(schedule=schedules.Ramp(schedules.Map("iteration", {0: 0.3}), 4)),
        lambda: np.float64(0.075),
    ),
    Sample(
        "concrete_dropout",
        lambda x, logit: ops.concrete_dropout(x, logit, temperature=0.4),
        concrete,
        X,
        between(-2, 0),
        is_random=True,
    ),
    live(layers.alpha_dropout, 0.3, alpha),
    live(layers.alpha_dropout, None, alpha, label="rate-as-input"),
    live(layers.gaussian_dropout, 0.2, lambda x: x * (1 + 0.5 * normals(x.shape))),
    live(
        layers.gaussian_noise,
        schedules.Fixed(0.4),
        lambda x: x + 0.4 * normals(x.shape[1:]),
        axis=1,
    ),
]

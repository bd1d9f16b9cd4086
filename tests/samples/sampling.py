import numpy as np
from scipy import special
from support import reference_draw

from graphdrop import ops
from samples.sample import SEED, Sample


def draws(count):
    return np.array([reference_draw(index, SEED) for index in range(count)], "float64")


SAMPLES = [
    Sample(
        "uniform_random",
        lambda: ops.uniform_random(shape=[5, 7], min=2.0, max=5.0),
        lambda: (5 - 3 * draws(35) / 2**32).reshape(5, 7),
        is_random=True,
    ),
    Sample(
        "gaussian_random",
        lambda: ops.gaussian_random(shape=[35], mean=2.0, std=3.0),
        lambda: 2 + 3 * special.ndtri((draws(35) + 0.5) / 2**32),
        is_random=True,
    ),
]

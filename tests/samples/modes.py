import numpy as np

from graphdrop.ops import switched_rate
from samples.sample import Sample, between, boolean

SAMPLES = [
    Sample(
        "switched_rate",
        switched_rate,
        lambda rate, is_on: rate * is_on,
        between(0, 1, "n"),
        boolean("n"),
    ),
    Sample(
        "switched_rate",
        lambda rate, is_on: switched_rate(rate, is_on, is_test=True),
        lambda rate, is_on: np.copy(rate),
        between(0, 1, "n"),
        boolean("n"),
        label="test",
    ),
]

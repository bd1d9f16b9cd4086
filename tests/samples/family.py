import numpy as np

from graphdrop import schedules
from graphdrop.ops.rates import scheduled
from samples.sample import Sample

SAMPLES = [
    Sample(
        "scheduled",
        lambda: scheduled(schedule=schedules.Ramp(schedules.Map("iteration", {0: 0.3}), 4)),
        lambda: np.float64(0.075),
    ),
]

"""The work that every library is given: the same inputs, weights and rates.

A library's module has a function per `kind`, which takes a workload and returns `step(i)`. That
does the work on the i-th input, waits for it, and returns the results as a list.
"""

from dataclasses import dataclass, replace

import numpy as np

INPUTS = 4  # Steps rotate among this many, so that none is timed on a fixed pattern.
LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    title: str
    kind: str
    sizes: tuple[int, ...]
    rate: float
    target: float
    batch: int = 0

    def without_dropout(self):
        """The same at p = 0, where libraries with different masks must give the same results."""
        return replace(self, rate=0.0)

    def arrays(self, *shapes):
        """For each input, one random array per shape."""
        rng = np.random.default_rng(0)
        return [[rng.standard_normal(s, "float32") for s in shapes] for _ in range(INPUTS)]

    def weights(self):
        """The (weight, bias) of each layer of an MLP."""
        rng = np.random.default_rng(1)
        shapes = zip(self.sizes, self.sizes[1:], strict=False)
        return [
            (rng.standard_normal((m, n), "float32") * (2 / m) ** 0.5, np.zeros(n, "float32"))
            for m, n in shapes
        ]

    def batches(self):
        rng = np.random.default_rng(2)
        images = self.arrays((self.batch, self.sizes[0]))
        return [(x, rng.integers(0, self.sizes[-1], self.batch)) for (x,) in images]


SMALL_MLP, LARGE_MLP = (64, 128, 128, 10), (784, 1024, 1024, 1024, 10)

WORKLOADS = {
    "dropout-small": Workload("dropout forward + backward, 2¹⁶", "dropout", (1 << 16,), 0.3, 10),
    "dropout-large": Workload("dropout forward + backward, 2²²", "dropout", (1 << 22,), 0.3, 10),
    "block": Workload(
        "dropout(gelu(x+b))+r forward + backward, 4096 x 1024", "block", (4096, 1024), 0.1, 4
    ),
    "mlp-small": Workload("Adam step, MLP 64-128-128-10, batch 32", "mlp", SMALL_MLP, 0.5, 4, 32),
    "mlp-large": Workload(
        "Adam step, MLP 784-1024-1024-1024-10, batch 100", "mlp", LARGE_MLP, 0.5, 2, 100
    ),
    "infer-small": Workload("inference, small MLP, batch 1", "inference", SMALL_MLP, 0.5, 1.5, 1),
    "infer-large": Workload("inference, large MLP, batch 1", "inference", LARGE_MLP, 0.5, 1.5, 1),
    "infer-batch": Workload("inference, large MLP, batch 100", "inference", LARGE_MLP, 0.5, 1, 100),
}

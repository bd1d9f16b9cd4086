"""Times one library on one workload. Each gets a process, so no other pool spins beside it."""

import importlib
import json
import statistics
import sys
import time

import numpy as np

from benchmarks.workloads import WORKLOADS

# Each library's module, and the name there of the options to call it with.
LIBRARIES = {
    "graphdrop": ("on_graphdrop", None),
    "PyTorch": ("on_torch", None),
    "torch.compile": ("on_torch", "COMPILED"),
    "JAX": ("on_jax", None),
    "Paddle": ("on_paddle", None),
    "ONNX Runtime": ("on_onnxruntime", None),
}
CHECKED_STEPS = 3
WARM_UP_SECONDS, TIMED_SECONDS, SLICES = 0.5, 1.5, 15


def stepper(library, work):
    name, options = LIBRARIES[library]
    module = importlib.import_module(f"benchmarks.{name}")
    return getattr(module, work.kind)(work, **(getattr(module, options) if options else {}))


def fingerprint(step):
    """A few numbers from the first steps' results, to show that libraries do the same work."""
    results = [np.asarray(r, "float64") for i in range(CHECKED_STEPS) for r in step(i)]
    return [float(np.abs(result).mean()) for result in results]


def seconds_per_step(step):
    step(0)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < WARM_UP_SECONDS:
        step(count := count + 1)
    per_slice = max(round(count * TIMED_SECONDS / WARM_UP_SECONDS / SLICES), 1)
    times = []
    for first in range(count, count + SLICES * per_slice, per_slice):
        start = time.perf_counter()
        for i in range(first, first + per_slice):
            step(i)
        times.append((time.perf_counter() - start) / per_slice)
    return statistics.median(times)


if __name__ == "__main__":
    action, library, name = sys.argv[1:]
    if action == "check":
        print(json.dumps(fingerprint(stepper(library, WORKLOADS[name].without_dropout()))))
    else:
        print(json.dumps(seconds_per_step(stepper(library, WORKLOADS[name]))))

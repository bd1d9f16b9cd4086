"""Measures one library on one workload. Each gets a process, so no other pool spins beside it."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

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
WARM_UP_SECONDS, TIMED_SECONDS, SLICES = 0.3, 1.0, 9
# By then, the moments of weights that get no gradient have decayed to subnormal numbers.
LATE_STEP = 2000
# These hold a peer's BLAS to an older processor's kernels, or have every import compile anew.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def in_new_process(*arguments, **variables):
    """What Python prints when run with these arguments and environment variables."""
    environment = {key: value for key, value in os.environ.items() if key not in _UNSET}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command[1:])} failed:\n{done.stderr}")
    return done.stdout


def measured(action, library, name, **variables):
    output = in_new_process("-m", "benchmarks.measure", action, library, name, **variables)
    return json.loads(output.splitlines()[-1])


def stepper(library, work):
    name, options = LIBRARIES[library]
    module = importlib.import_module(f"benchmarks.{name}")
    return getattr(module, work.kind)(work, **(getattr(module, options) if options else {}))


def fingerprint(step):
    """A few numbers from the first steps' results, to show that libraries do the same work."""
    results = [np.asarray(r, "float64") for i in range(CHECKED_STEPS) for r in step(i)]
    return [float(np.sqrt((result**2).mean())) for result in results]


def seconds_per_step(step, untimed=1):
    for i in range(untimed):
        step(i)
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


def peak_bytes(step):
    for i in range(10):
        step(i)
    # Not `getrusage`, whose figure starts at the parent's.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


ACTIONS = {
    "check": lambda start, work: fingerprint(start(work.without_dropout())),
    "time": lambda start, work: seconds_per_step(start(work), work.inputs),
    "time-late": lambda start, work: seconds_per_step(start(work), LATE_STEP),
    "first-step": lambda start, work: start(work)(0) and time.time(),
    "peak": lambda start, work: peak_bytes(start(work)),
    "peak-of-one": lambda start, work: peak_bytes(start(replace(work, shape=(1,)))),
}

if __name__ == "__main__":
    action, library, name = sys.argv[1:]
    found = ACTIONS[action](lambda work: stepper(library, work), WORKLOADS[name])
    print(json.dumps(found))

"""Measures a library on a workload. Each has its own process, and only one runs at a time."""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.first_result import peak_bytes
from benchmarks.workloads import WORKLOADS

# Each library's module, and the name there of the options to call it with.
LIBRARIES = {
    "graphdrop": ("on_graphdrop", None),
    "PyTorch": ("on_torch", None),
    "torch.compile": ("on_torch", "COMPILED"),
    "PyTorch (channels last)": ("on_torch", "CHANNELS_LAST"),
    "JAX": ("on_jax", None),
    "Paddle": ("on_paddle", None),
    "ONNX Runtime": ("on_onnxruntime", None),
    "OpenVINO": ("on_openvino", None),
}
CHECKED_STEPS = 3
WARM_UP_SECONDS, TIMED_SECONDS, SLICES = 0.3, 1.0, 9
_FEWEST_SLICES, _REPLY = 2, "reply: "
# By then, the moments of weights that get no gradient have decayed to subnormal numbers.
LATE_STEP = 2000
# These hold a peer's BLAS to an older processor's kernels, or have every import compile anew.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


def _environment():
    return {key: value for key, value in os.environ.items() if key not in _UNSET}


def in_new_process(*arguments, **variables):
    """What Python prints when run with these arguments and environment variables."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=_environment() | variables, capture_output=True, text=True)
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


def seconds_per_step(step, untimed=1, share=1.0):
    """It takes that `share` of the usual time."""
    for i in range(untimed):
        step(i)
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < share * WARM_UP_SECONDS:
        step(count := count + 1)
    steps = count * share * TIMED_SECONDS / (time.perf_counter() - start)
    slices = min(max(round(steps), _FEWEST_SLICES), SLICES)
    per_slice, times = max(round(steps / slices), 1), []
    for first in range(count, count + slices * per_slice, per_slice):
        start = time.perf_counter()
        for i in range(first, first + per_slice):
            step(i)
        times.append((time.perf_counter() - start) / per_slice)
    return statistics.median(times)


def first_and_peak(step, steps):
    """When the first step ended, and the peak memory of so many."""
    step(0)
    first = time.time()
    for i in range(1, steps):
        step(i)
    return first, peak_bytes()


# Each of these takes a new process.
ACTIONS = {
    "first-step": lambda start, work: first_and_peak(start(work), 1)[0],
    "peak": lambda start, work: first_and_peak(start(work), 10)[1],
    "first-and-peak": lambda start, work: first_and_peak(start(work), 3),
}


class Server:
    """What a `Worker` does for its library. It keeps one workload's step between rounds."""

    def __init__(self, library):
        self.library, self.step = library, None

    def check(self, name):
        return fingerprint(stepper(self.library, WORKLOADS[name].as_checked()))

    def start(self, name, untimed):
        self.step = stepper(self.library, WORKLOADS[name])
        for i in range(untimed):
            self.step(i)

    def time(self):
        return seconds_per_step(self.step, untimed=0, share=0.5)

    def stop(self):
        self.step = None
        gc.collect()
        if dynamo := sys.modules.get("torch._dynamo"):  # Or it would turn to dynamic shapes.
            dynamo.reset()

    def call(self, module, function, name):
        return getattr(importlib.import_module(f"benchmarks.{module}"), function)(WORKLOADS[name])


class Worker:
    """A library's process. It is stopped between requests, so that its threads cannot spin."""

    def __init__(self, library):
        self.library, self.errors = library, tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        command = [sys.executable, "-m", "benchmarks.measure", library]
        self.process = subprocess.Popen(command, env=_environment(), text=True, **pipes)
        atexit.register(self.process.kill)

    def __call__(self, *request):
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = next((line for line in self.process.stdout if line.startswith(_REPLY)), None)
        if reply is None:
            self.errors.seek(0)
            sys.exit(f"{self.library} failed at {request}:\n{self.errors.read()}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply.removeprefix(_REPLY))


worker = functools.cache(Worker)


def alternated(libraries, rounds, measure):
    found = {library: [] for library in libraries}
    for _ in range(rounds):
        for library, values in found.items():
            values.append(measure(library))
    return found


def compared(name, peers, rounds, untimed=None):
    """Each round's seconds per step, for graphdrop and for the peers, whose results must agree."""
    libraries, ours = ["graphdrop", *peers], worker("graphdrop")("check", name)
    for peer in peers:
        np.testing.assert_allclose(worker(peer)("check", name), ours, rtol=1e-3, err_msg=peer)
    for library in libraries:
        worker(library)("start", name, untimed or WORKLOADS[name].inputs)
    found = alternated(libraries, rounds, lambda library: worker(library)("time"))
    for library in libraries:
        worker(library)("stop")
    return found


def main(*arguments):
    if len(arguments) == 1:
        server = Server(*arguments)
        for method, *values in map(json.loads, sys.stdin):
            print(f"\n{_REPLY}{json.dumps(getattr(server, method)(*values))}", flush=True)
    else:
        action, library, name = arguments
        print(json.dumps(ACTIONS[action](lambda work: stepper(library, work), WORKLOADS[name])))


if __name__ == "__main__":
    main(*sys.argv[1:])

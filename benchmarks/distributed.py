"""Times two ranks against one, beside PyTorch's DistributedDataParallel, and estimates more.

It prints Markdown tables. Run nothing else meanwhile.
"""

import argparse
import json
import math
import os
import statistics
import sys
from importlib.metadata import version

import numpy as np

from benchmarks.loopback import mpiexec
from benchmarks.on_graphdrop import training_program
from benchmarks.report import summary
from benchmarks.workloads import WORKLOADS
from graphdrop.devices.cpu.target import host_target
from graphdrop.distributed.parallelize import split_batch

NAMES = ["mlp-large", "cnn", "transformer"]
LIBRARIES = ["graphdrop", "PyTorch"]
MACHINES = [8, 16, 32, 64]
# Assumed, not measured: bytes a second, and seconds a message.
NETWORKS = {"10 Gb/s, 30 µs": (10e9 / 8, 30e-6), "100 Gb/s, 3 µs": (100e9 / 8, 3e-6)}


def measure(action, library, name, ranks):
    job = mpiexec(ranks, "-m", "benchmarks.on_ranks", action, library, name)
    if job.returncode:
        sys.exit(f"{library} failed on {name}:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def step_times(name, rounds):
    """For each library and number of ranks, the seconds per step in each round."""
    ours, theirs = (measure("check", library, name, 2) for library in LIBRARIES)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, err_msg=f"the losses of {name} differ")
    times = {(library, ranks): [] for library in LIBRARIES for ranks in (1, 2)}
    for _ in range(rounds):
        for (library, ranks), found in times.items():
            found.append(measure("time", library, name, ranks))
    return times


def network_seconds(name, machines, bandwidth, latency):
    """A step's time on the wire, by the usual cost of reduce-scatter and then all-gather."""
    program = split_batch(training_program(WORKLOADS[name]))
    exchanges = [op for op in program.ops if op.type == "all_reduce"]
    size = sum(math.prod(x.shape) * x.dtype.itemsize for op in exchanges for x in op.inputs)
    collectives = 2 * len(exchanges) + 1  # At most: a roll call for each, and one for the run.
    messages = collectives * 2 * math.log2(machines)
    return 2 * (machines - 1) / machines * size / bandwidth + messages * latency


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.names) - {
        n for n, work in WORKLOADS.items() if work.kind == "training"
    }:
        parser.error(f"there is no training workload named {name!r}")
    measured, estimated = [], []
    for name in options.names or NAMES:
        times, title = step_times(name, options.rounds), WORKLOADS[name].title
        middle = {key: statistics.median(found) for key, found in times.items()}
        for library in LIBRARIES:
            efficiency = middle[library, 1] / middle[library, 2]
            spans = [summary(times[library, ranks]) for ranks in (1, 2)]
            measured.append([title, library, *spans, f"{efficiency:.0%}"])
        alone, paired = middle["graphdrop", 1], middle["graphdrop", 2]
        for network, link in NETWORKS.items():
            steps = [paired + network_seconds(name, machines, *link) for machines in MACHINES]
            estimated.append([title, network, *(f"{alone / step:.0%}" for step in steps)])
    packages = ", ".join(f"{package} {version(package)}" for package in ("mpich", "torch"))
    print(f"Measured on {len(os.sched_getaffinity(0))} cores of {host_target().cpu}, {packages}:\n")
    print_table(["Work per rank", "Library", "1 process", "2 ranks", "Efficiency"], measured)
    print("\nAn estimate of graphdrop's efficiency, not a measurement:\n")
    print_table(["Work per rank", "Network", *(f"{n} machines" for n in MACHINES)], estimated)


if __name__ == "__main__":
    main()

"""Times graphdrop beside its peers, and prints a Markdown table. Run nothing else meanwhile."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version

import numpy as np
from tqdm import tqdm

from benchmarks.workloads import HEADLINE, WORKLOADS
from graphdrop.devices.cpu.target import host_target

TRAINING_PEERS, INFERENCE_PEERS = ["PyTorch", "torch.compile", "JAX"], ["ONNX Runtime"]


def measure(action, library, name):
    # These two hold a peer's BLAS to an older processor's kernels.
    unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    command = [sys.executable, "-m", "benchmarks.measure", action, library, name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {name}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def summary(times):
    middle = statistics.median(times)
    return f"{duration(middle)} ±{(max(times) - min(times)) / 2 / middle:.0%}"


def row(name, rounds):
    work = WORKLOADS[name]
    peers = (
        INFERENCE_PEERS if work.kind in ("inference", "monte_carlo", "imported") else TRAINING_PEERS
    )
    ours = measure("check", "graphdrop", name)
    for peer in peers:
        np.testing.assert_allclose(measure("check", peer, name), ours, rtol=1e-3, err_msg=peer)
    times = {library: [] for library in ["graphdrop", *peers]}
    for _ in range(rounds):
        for library, found in times.items():
            found.append(measure("time", library, name))
    ratio = min(statistics.median(times[peer]) for peer in peers) / statistics.median(
        times["graphdrop"]
    )
    others = ", ".join(f"{peer} {summary(times[peer])}" for peer in peers)
    cells = [
        work.title,
        summary(times["graphdrop"]),
        others,
        f"**{ratio:.2f}x**",
        f"{work.target}x",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload named {name!r}")
    packages = ", ".join(f"{p} {version(p)}" for p in ("llvmlite", "torch", "jax", "onnxruntime"))
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores of {host_target().cpu}, Python {platform.python_version()}, {packages}\n")
    print("| Workload | graphdrop | Peers | Ratio | Target |\n|---|---|---|---|---|")
    for name in tqdm(options.names or HEADLINE, leave=False, disable=None):
        tqdm.write(row(name, options.rounds))


if __name__ == "__main__":
    main()

"""Times graphdrop beside its peers, and writes a table and a chart. Run nothing else meanwhile."""

import argparse
import os
import platform
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks import floors
from benchmarks.measure import LATE_STEP, in_new_process, measured
from benchmarks.models import Lstm
from benchmarks.report import HEADER, Row, draw_chart, duration, megabytes
from benchmarks.workloads import HEADLINE, WIDE, WORKLOADS
from graphdrop.devices.cpu.target import host_target


def peers_of(name):
    work = WORKLOADS[name]
    if work.kind in ("inference", "monte_carlo", "imported", "opening"):
        return ["ONNX Runtime"]
    if work.kind in ("fitting", "saving", "loading") or work.variant != "plain":
        return ["PyTorch"]
    if isinstance(work.model, Lstm):  # Its fused layer is faster than any peer's loop.
        return ["PyTorch"]
    if name in WIDE:  # JAX would compile again for each length.
        return ["PyTorch"] if work.inputs > 4 else ["PyTorch", "JAX"]
    return ["PyTorch", "torch.compile", "JAX", *["Paddle"] * (work.kind == "training")]


def alternated(libraries, rounds, measure):
    found = {library: [] for library in libraries}
    for _ in range(rounds):
        for library, values in found.items():
            values.append(measure(library))
    return found


def timed(name, rounds):
    work, peers = WORKLOADS[name], peers_of(name)
    ours = measured("check", "graphdrop", name)
    for peer in peers:
        np.testing.assert_allclose(measured("check", peer, name), ours, rtol=1e-3, err_msg=peer)
    found = alternated(["graphdrop", *peers], rounds, lambda each: measured("time", each, name))
    return [Row(work.title, work.target, found, floors.floor(work) if name in HEADLINE else None)]


def late(rounds):
    found = alternated(
        ["graphdrop", "JAX"], 1, lambda each: measured("time-late", each, "mlp-large")
    )
    return [Row(f"Adam step, large MLP, after {LATE_STEP:,} steps", 2, found)]


def start_up(rounds):
    def seconds(library, cache):
        start = time.time()
        return measured("first-step", library, "mlp-small", GRAPHDROP_CACHE_DIR=cache) - start

    with tempfile.TemporaryDirectory() as folder:
        libraries = ["graphdrop", "PyTorch", "JAX"]
        cold = alternated(
            libraries, rounds, lambda each: seconds(each, tempfile.mkdtemp(dir=folder))
        )
        warm = [seconds("graphdrop", folder) for _ in range(rounds + 1)][1:]
    title = "new process to the small MLP's first step, {} kernel cache"
    return [
        Row(title.format("empty"), 1.5, cold),
        Row(title.format("warm"), 3, {**cold, "graphdrop": warm}),
    ]


def memory(rounds):
    libraries = ["graphdrop", "PyTorch"]
    whole = alternated(libraries, rounds, lambda each: measured("peak", each, "transformer"))
    least = {each: measured("peak-of-one", each, "transformer") for each in libraries}
    growth = {each: [peak - least[each] for peak in whole[each]] for each in libraries}
    return [
        Row("peak memory, transformer step: whole process", 2, whole, unit=megabytes),
        Row("peak memory, transformer step: above batch 1", 2, growth, unit=megabytes),
    ]


def command_line(rounds):
    def seconds(arguments):
        start = time.perf_counter()
        in_new_process(*arguments)
        return time.perf_counter() - start

    commands = {"graphdrop": ["-m", "graphdrop", "--help"], "import onnx": ["-c", "import onnx"]}
    return [
        Row("`graphdrop --help`", 1, alternated(commands, rounds, lambda c: seconds(commands[c])))
    ]


def scaling(rounds):
    small, large = (float(in_new_process("-m", "benchmarks.scaling", n)) for n in (10**4, 10**5))
    return [
        f"\nBuilding, differentiating and optimizing takes {duration(small)} for 10,000 ops and "
        f"{duration(large)} for 100,000: {large / small:.1f} times as long, where the limit is 13."
    ]


OTHERS = {
    "start-up": start_up,
    "memory": memory,
    "late": late,
    "cli": command_line,
    "scaling": scaling,
}
EVERYTHING = [*HEADLINE, "start-up", "memory", "late", *WIDE, "cli", "scaling"]


def machine():
    packages = ("llvmlite", "torch", "jax", "paddlepaddle", "onnxruntime")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {host_target().cpu}, with a peak of "
        f"{2e-9 * floors.peak_terms_per_second():.0f} GFLOP/s. Python {platform.python_version()}, "
        + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(EVERYTHING)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the files go")
    options = parser.parse_args()
    for name in set(options.names) - set(EVERYTHING):
        parser.error(f"there is no workload named {name!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    lines, charted = [machine(), "", HEADER], []
    print(*lines, sep="\n")
    for name in tqdm(options.names or EVERYTHING, leave=False, disable=None):
        rows = OTHERS[name](options.rounds) if name in OTHERS else timed(name, options.rounds)
        tqdm.write("\n".join(map(str, rows)))
        lines += map(str, rows)
        (options.out / "benchmark.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        if name in (*HEADLINE, "start-up", "memory"):
            draw_chart(charted := charted + rows, options.out / "benchmark.png")


if __name__ == "__main__":
    main()

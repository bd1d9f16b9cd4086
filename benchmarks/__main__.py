"""Times graphdrop beside its peers, and writes a table and a chart. Run nothing else meanwhile."""

import argparse
import os
import platform
import tempfile
import time
from importlib.metadata import distributions, version
from pathlib import Path

from tqdm import tqdm

from benchmarks import floors
from benchmarks.measure import LATE_STEP, alternated, compared, in_new_process, measured
from benchmarks.models import Lstm
from benchmarks.real_models import GROUPS, MEANS
from benchmarks.report import HEADER, Row, draw_chart, duration, mean_row, megabytes
from benchmarks.workloads import HEADLINE, ONNX_FOLDER, PROGRAM_FOLDER, WIDE, WORKLOADS
from graphdrop.devices.cpu.target import host_target


def peers_of(name):
    work = WORKLOADS[name]
    if work.kind in ("inference", "monte_carlo"):
        return ["ONNX Runtime"]
    if work.kind in ("fitting", "saving", "loading") or work.variant != "plain":
        return ["PyTorch"]
    if isinstance(work.model, Lstm):  # Its fused layer is faster than any peer's loop.
        return ["PyTorch"]
    if name == "cnn":  # With AVX-512, torch.compile's losses part from PyTorch's own at step 2.
        return ["PyTorch", "JAX", "Paddle"]
    if name in WIDE:  # JAX would compile again for each length.
        return ["PyTorch"] if work.inputs > 4 else ["PyTorch", "JAX"]
    return ["PyTorch", "torch.compile", "JAX", *["Paddle"] * (work.kind == "training")]


def timed(name, rounds):
    work, found = WORKLOADS[name], compared(name, peers_of(name), rounds)
    return [Row(work.title, work.target, found, floors.floor(work) if name in HEADLINE else None)]


def late(rounds):
    found = compared("mlp-large", ["JAX"], 1, untimed=LATE_STEP)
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
    return [Row("peak memory, transformer step: whole process", 2, whole, unit=megabytes)]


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
REAL = {name: row for group in GROUPS.values() for name, row in group.items()}
SMALL = [*HEADLINE, "start-up", "memory", "late", *WIDE, "cli", "scaling"]
SELECTIONS = {"real": list(REAL), "small": SMALL, **{name: list(g) for name, g in GROUPS.items()}}
CHARTED = (*GROUPS["inference"], *GROUPS["training"], *HEADLINE, "start-up", "memory")


def rows_of(name, rounds):
    if name in REAL:
        function, workload = REAL[name]
        return function(workload, rounds)
    return OTHERS[name](rounds) if name in OTHERS else timed(name, rounds)


def means(name, done):
    """The lines that follow `name`, if it completes a group."""
    for group, kinds in MEANS.items():
        if name in GROUPS[group] and GROUPS[group].keys() <= done.keys():
            for i, (title, target) in enumerate(kinds):
                yield mean_row(title, [done[each][i] for each in GROUPS[group]], target)


def machine():
    installed = {each.name for each in distributions()}  # Some rows need only some of them.
    packages = ("llvmlite", "torch", "jax", "paddlepaddle", "onnxruntime", "openvino")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {host_target().cpu}, with a peak of "
        f"{2e-9 * floors.peak_terms_per_second():.0f} GFLOP/s. Python {platform.python_version()}, "
        + ", ".join(f"{package} {version(package)}" for package in packages if package in installed)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    every = [*REAL, *SMALL]
    choices = f"groups: {', '.join(SELECTIONS)}; rows: {', '.join(every)}; default: all"
    parser.add_argument("names", nargs="*", help=choices)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the files go")
    parser.add_argument("--models", type=Path, default=Path("out/onnx"), help="of the ONNX files")
    options = parser.parse_args()
    names = [each for name in options.names or every for each in SELECTIONS.get(name, [name])]
    for name in set(names) - set(every):
        parser.error(f"there is no workload named {name!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    lines, done = [machine(), "", HEADER], {}
    print(*lines, sep="\n")
    with tempfile.TemporaryDirectory(dir=options.out) as programs:
        os.environ.update({ONNX_FOLDER: str(options.models), PROGRAM_FOLDER: programs})
        for name in tqdm(dict.fromkeys(names), leave=False, disable=None):
            done[name] = rows_of(name, options.rounds)
            new = [*map(str, done[name]), *means(name, done)]
            tqdm.write("\n".join(new))
            lines += new
            (options.out / "benchmark.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    if charted := [row for name in done if name in CHARTED for row in done[name]]:
        draw_chart(charted, options.out / "benchmark.png")


if __name__ == "__main__":
    main()

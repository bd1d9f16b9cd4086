"""The rows for real models. Each function takes a workload's name and a number of rounds."""

import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks import floors
from benchmarks.measure import alternated, compared, in_new_process, measured, worker
from benchmarks.onnx_models import built
from benchmarks.report import Row, megabytes
from benchmarks.workloads import (
    FINETUNED,
    IMPORTED,
    ONNX_FOLDER,
    PROGRAM_FOLDER,
    SAMPLED,
    WORKLOADS,
)

# What LLVM takes, which no peer carries.
_ALLOWANCE = 50e6


def inference(name, rounds):
    work = WORKLOADS[name]
    built(name, Path(os.environ[ONNX_FOLDER]))
    # OpenVINO refuses EfficientNet's last pool, whose window is larger than the image.
    found = compared(name, ["ONNX Runtime", *["OpenVINO"] * (name != "efficientnet-b0")], rounds)
    return [Row(work.title, work.target, found, floors.floor(work))]


def opening(name, rounds):
    """Each figure is of a new process, with a warm cache, after it has imported its library."""
    work, path = WORKLOADS[name], built(name, Path(os.environ[ONNX_FOLDER]))
    saved = Path(os.environ[PROGRAM_FOLDER], "opened")

    def figures(library, model, *save_as):
        arguments = library, model, path.with_suffix(".npz"), *save_as
        return json.loads(in_new_process("-m", "benchmarks.first_result", *arguments))

    figures("graphdrop", path, saved)
    figures("graphdrop", saved)
    ways = {
        "saved": ("graphdrop", saved),
        "onnx": ("graphdrop", path),
        "peer": ("onnxruntime", path),
    }
    found = alternated(ways, rounds, lambda way: figures(*ways[way]))

    def row(title, target, way, figure, extra=0, **options):
        ours, peers = ([each[figure] for each in found[w]] for w in (way, "peer"))
        peer = "ONNX Runtime" + f" (plus {megabytes(extra)})" * bool(extra)
        pair = {"graphdrop": ours, peer: [each + extra for each in peers]}
        return Row(f"{title}, {work.title}", target, pair, **options)

    return [
        row("`load` to first result", 1, "saved", "run"),
        row("ONNX file to first result", 0.5, "onnx", "run"),
        row("peak memory of a saved model", 1, "saved", "peak", _ALLOWANCE, unit=megabytes),
    ]


def _exported(name):
    if not (work := WORKLOADS[name]).program_file().exists():
        worker("PyTorch")("call", "torch_modules", "save_program", name)
    return work


def training(name, rounds):
    work = _exported(name)
    formats = [
        "PyTorch",
        *["PyTorch (channels last)"] * (work.model in ("resnet18", "mobilenet-v2")),
    ]
    return [Row(work.title, work.target, compared(name, formats, rounds), floors.floor(work))]


def first_step(name, rounds):
    """Measured once: the first step with an empty cache, and the peak memory of three."""
    work, seconds, peaks = _exported(name), {}, {}
    for library in ("graphdrop", "PyTorch"):
        with tempfile.TemporaryDirectory() as cache:
            start = time.time()
            end, peak = measured("first-and-peak", library, name, GRAPHDROP_CACHE_DIR=cache)
        seconds[library], peaks[library] = [end - start], [peak]
    return [
        Row(f"new process to the first {work.title}", 1, seconds),
        Row(f"peak memory, {work.title}", 2, peaks, unit=megabytes),
    ]


def sampling(name, rounds):
    work = _exported(name) if WORKLOADS[name].kind == "sampling" else WORKLOADS[name]
    return [Row(work.title, work.target, compared(name, ["PyTorch"], rounds), floors.floor(work))]


def attention(name, rounds):
    work, peer = WORKLOADS[name], "PyTorch with no dropout"
    ours, theirs = compared(name, ["PyTorch"], min(rounds, 1)).values()
    peaks = [[measured("first-and-peak", each, name)[1]] for each in ("graphdrop", "PyTorch")]
    return [
        Row(work.title, work.target, {"graphdrop": ours, peer: theirs}, floors.floor(work)),
        Row(
            "its peak memory", 1, dict(zip(("graphdrop", peer), peaks, strict=True)), unit=megabytes
        ),
    ]


# By group and then by name: the function, and the workload that it is given.
GROUPS = {
    "inference": {name: (inference, name) for name in IMPORTED},
    "training": {name: (training, name) for name in FINETUNED},
    "sampling": {name: (sampling, name) for name in SAMPLED},
    "long": {"attention": (attention, "attention")},
    "first-steps": {f"first-{work.model}": (first_step, name) for name, work in FINETUNED.items()},
    "opening": {f"open-{name}": (opening, name) for name in IMPORTED},
}
# For each of a group's kinds of row, what it is called and the target of its geometric mean.
MEANS = {
    "inference": [("Inference", 1.35)],
    "training": [("Training", 2.2)],
    "first-steps": [("First step", 1), ("Memory in training", 2)],
    "opening": [("From `load`", 1), ("From ONNX", 0.5), ("Memory of a saved model", 1)],
}

"""Compares `graphdrop optimize` with onnxslim on real ONNX files. Run nothing else meanwhile."""

import argparse
import logging
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.floors import THREADS
from benchmarks.measure import in_new_process
from benchmarks.onnx_models import built
from benchmarks.report import duration

# Each model's title and, for a transformer, its type, heads and width for `optimize_model`.
MODELS = {
    "resnet50": ("ResNet-50", None),
    "mobilenet-v2": ("MobileNetV2", None),
    "efficientnet-b0": ("EfficientNet-B0", None),
    "convnext": ("ConvNeXt, widths 40 to 320", None),
    "unet": ("U-Net, 256²", None),
    "dinov2-small": ("DINOv2-small", ("vit", 6, 384)),
    "distilbert": ("DistilBERT, 32 tokens", ("bert", 12, 768)),
    "distilgpt2": ("distilgpt2, 64 tokens", ("gpt2", 12, 768)),
    "whisper-encoder": ("Whisper-tiny's encoder", ("bart", 6, 384)),
    "minilm": ("MiniLM, 128 tokens", ("bert", 12, 384)),
    "distilbert-training": ("DistilBERT in training mode", ("bert", 12, 768)),
}
TOOLS = {
    "graphdrop": lambda source, result: ("graphdrop", "optimize", source, "-o", result),
    "onnxslim": lambda source, result: ("onnxslim", source, result),
}
HEADER = (
    "Each cell has the original / graphdrop / onnxslim, or the last two.\n\n"
    "| Model | Nodes | Bytes | ONNX Runtime, ms | The tool's time | Fusions (of attention) |\n"
    "|---|---|---|---|---|---|"
)
TIMED_SECONDS, LEAST_ROUNDS = 2.5, 7


def tool_seconds(tool, source, result):
    start = time.perf_counter()
    in_new_process("-m", *TOOLS[tool](source, result))
    return time.perf_counter() - start


def nodes_and_bytes(path):
    graph = onnx.load(path, load_external_data=False).graph
    entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
    files = {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}
    return len(graph.node), sum(file.stat().st_size for file in files)


def runtime_seconds(paths, feed):
    """Each file's median, from runs in turn. They must give the first file's outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Or a session's threads would still spin during the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    times = {onnxruntime.InferenceSession(path, options): [] for path in paths}
    expected, *others = (session.run(None, feed)[0] for session in times)
    for path, found in zip(paths[1:], others, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max(), err_msg=path)
    rounds, end = 0, time.perf_counter() + TIMED_SECONDS
    while (rounds := rounds + 1) <= LEAST_ROUNDS or time.perf_counter() < end:
        for session, taken in times.items():
            start = time.perf_counter()
            session.run(None, feed)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times.values()]


def fusions(path, transformer):
    """The fused operators in the optimizer's result. Level 0 has it match the file as written."""
    logging.disable(logging.WARNING)  # The optimizer reports every pattern that it gives up on.
    try:
        counts = optimize_model(
            str(path), *transformer, opt_level=0
        ).get_fused_operator_statistics()
    except RuntimeError:  # It can make a cycle of a form that it did not expect.
        return "fails"
    return f"{sum(counts.values())} ({counts['Attention'] + counts['MultiHeadAttention']})"


def fusions_of_each(paths, transformer):
    with ProcessPoolExecutor(len(paths)) as pool:
        return list(pool.map(partial(fusions, transformer=transformer), paths))


def row(name, source):
    title, transformer = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        results = {tool: Path(folder, f"{tool}.onnx") for tool in TOOLS}
        paths, feed = [source, *results.values()], dict(np.load(source.with_suffix(".npz")))
        source.read_bytes()  # So that the first tool does not wait for the disk.
        tools = [duration(tool_seconds(tool, source, path)) for tool, path in results.items()]
        nodes, sizes = zip(*map(nodes_and_bytes, paths), strict=True)
        columns = [
            [f"{count:,}" for count in nodes],
            [f"{count:,}" for count in sizes],
            [f"{1e3 * seconds:.3g}" for seconds in runtime_seconds(paths, feed)],
            tools,
            fusions_of_each(paths, transformer) if transformer else [],
        ]
    return f"| {' | '.join([title, *map(' / '.join, columns)])} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_files", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, default=Path("out/onnx"), help="for the models")
    parser.add_argument("--build-only", action="store_true", help="measure nothing")
    options = parser.parse_args()
    for name in set(options.names) - set(MODELS):
        parser.error(f"there is no model named {name!r}")
    options.folder.mkdir(parents=True, exist_ok=True)
    sources = {name: built(name, options.folder) for name in options.names or MODELS}
    if options.build_only:
        return
    onnxruntime.set_default_logger_severity(3)
    print(HEADER)
    for name, source in sources.items():
        print(row(name, source), flush=True)


if __name__ == "__main__":
    main()

"""Real ONNX models, for the benchmarks and the slow tests."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.measure import in_new_process

LIGHT_MODELS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


def minilm() -> Path:
    """Xenova/all-MiniLM-L6-v2, which is downloaded once into Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def minilm_feed(batch: int, length: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Random tokens. The first row is full, and the others end in padding."""
    rng = np.random.default_rng(seed)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    return {
        "input_ids": rng.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype("int64"),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def light_model(name: str, folder: Path) -> Path:
    """Write one of the onnx package's weightless CNNs, such as "resnet50", with random weights.

    They are scaled so that activations neither vanish nor saturate the final softmax.
    """
    model = onnx.load(LIGHT_MODELS / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fillers = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    shapes = {node.output[0]: stored.pop(node.input[0]).tolist() for node in fillers}
    shapes |= {key: value.shape for key, value in stored.items() if value.dtype.kind == "f"}
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    positive = {node.input[1]: 0.5 for node in norms} | {node.input[4]: 1.0 for node in norms}
    for key, shape in shapes.items():
        stored[key] = _random_weight(rng, shape, positive.get(key))
    read = {name for node in nodes for name in node.input}
    inputs = [x for x in graph.input if x.name in read and x.name not in stored]
    weights = [numpy_helper.from_array(value, key) for key, value in stored.items()]
    graph = helper.make_graph(nodes, name, inputs, graph.output, weights)
    path = folder / f"{name}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=4), path)
    return path


def image_feed(path: Path, seed: int = 0) -> dict[str, np.ndarray]:
    """One random image for a `light_model`."""
    (image,) = onnx.load(path).graph.input
    shape = [dim.dim_value for dim in image.type.tensor_type.shape.dim]
    return {image.name: np.random.default_rng(seed).standard_normal(shape, "float32")}


def _random_weight(rng: np.random.Generator, shape: list[int], typical: float | None) -> np.ndarray:
    if typical is not None:
        return (typical * rng.uniform(0.8, 1.2, shape)).astype("float32")
    sizes = [size for size in shape if size != 1] if shape[0] == 1 else shape
    deviation = math.sqrt(2 / math.prod(sizes[1:])) if len(sizes) > 1 else 0.1
    return rng.standard_normal(shape, "float32") * np.float32(deviation)


def built(name: str, folder: Path) -> Path:
    """A real model's file, with a feed beside it. They are made only once."""
    path = folder / f"{name}.onnx"
    feed = path.with_suffix(".npz")  # Written last, so a build that was cut short starts again.
    if path.exists() and feed.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if name == "minilm":
        shutil.copyfile(minilm(), path)
        np.savez(feed, **minilm_feed(1, 128))
    else:
        in_new_process("-m", "benchmarks.onnx_exports", name, path)
    return path

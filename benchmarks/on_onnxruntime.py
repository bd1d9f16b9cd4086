"""Inference in ONNX Runtime, on the model that graphdrop exports or imports."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import graphdrop as gd
from benchmarks.on_graphdrop import inference_model


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options)


def inference(work):
    with tempfile.TemporaryDirectory() as folder:
        gd.onnx.save(inference_model(work), path := Path(folder, "model.onnx"))
        session = _session(path)
    feeds = [{"x": x} for x, _ in work.batches()]
    return lambda i: session.run(None, feeds[i % work.inputs])


def monte_carlo(work):
    """The samples are a batch of copies of the row.

    The graph has the runtime's own Dropout, which is faster than the form that graphdrop exports.
    """
    nodes, h, node = [], "x", helper.make_node
    stored = {"rate": np.float32(work.rate), "yes": np.True_, "zero": np.float32(0)}
    for name, (w, b) in work.weights().items():
        stored |= {f"{name}.w": w, f"{name}.b": b}
        if nodes:  # Unless its mask is used, the runtime removes a Dropout.
            nodes += [
                node("Relu", [h], [f"{h}.relu"]),
                node("Dropout", [f"{h}.relu", "rate", "yes"], [f"{h}.dropped", f"{h}.mask"]),
                node("Where", [f"{h}.mask", f"{h}.dropped", "zero"], [h := f"{h}.kept"]),
            ]
        nodes.append(node("Gemm", [h, f"{name}.w", f"{name}.b"], [h := name]))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("x", h))
    weights = [numpy_helper.from_array(np.asarray(value), key) for key, value in stored.items()]
    graph, opsets = (
        helper.make_graph(nodes, "mlp", [x], [y], weights),
        [helper.make_opsetid("", 18)],
    )
    session = _session(
        helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    feeds = [{"x": np.repeat(x[:1], len(x), axis=0)} for x, _ in work.batches()]
    return lambda i: [session.run(None, feeds[i % work.inputs])[0].mean(axis=0)]


def imported(work):
    path, feed = work.onnx_file()
    session = _session(path)
    return lambda i: session.run(None, feed)

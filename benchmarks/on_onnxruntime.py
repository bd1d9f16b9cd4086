"""Inference in ONNX Runtime, on the model that graphdrop exports."""

import os
import tempfile
from pathlib import Path

import onnxruntime

import graphdrop as gd
from benchmarks.on_graphdrop import inference_model
from benchmarks.workloads import INPUTS


def inference(work):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        gd.onnx.save(inference_model(work), path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    feeds = [{"x": x} for x, _ in work.batches()]
    return lambda i: session.run(None, feeds[i % INPUTS])

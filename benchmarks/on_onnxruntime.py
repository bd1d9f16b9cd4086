"""Inference in ONNX Runtime, on the model that graphdrop exports or imports."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import graphdrop as gd
from benchmarks.on_graphdrop import inference_model


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options)


def _exported(model):
    with tempfile.TemporaryDirectory() as folder:
        gd.onnx.save(model, path := Path(folder, "model.onnx"))
        return _session(path)


def inference(work):
    session, feeds = _exported(inference_model(work)), [{"x": x} for x, _ in work.batches()]
    return lambda i: session.run(None, feeds[i % work.inputs])


def monte_carlo(work):
    """The samples are a batch of copies of the row."""
    session = _exported(inference_model(work, keep_dropout=True))
    feeds = [{"x": np.repeat(x[:1], len(x), axis=0)} for x, _ in work.batches()]
    return lambda i: [session.run(None, feeds[i % work.inputs])[0].mean(axis=0)]

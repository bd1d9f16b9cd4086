"""Inference in OpenVINO, on an ONNX file, held to float32."""

import os

import openvino

from benchmarks.onnx_models import file_and_feeds


def imported(work):
    path, feeds = file_and_feeds(work, None)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feeds[0].items()})  # It is faster so.
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda i: request.infer(feeds[i % work.inputs]).to_tuple()

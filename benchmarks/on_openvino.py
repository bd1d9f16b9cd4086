"""Inference in OpenVINO, on an ONNX file, held to float32."""

import os

import openvino


def imported(work):
    path, feed = work.onnx_file()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
        "ENABLE_HYPER_THREADING": True,
    }
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in feed.items()})  # It is faster so.
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda i: request.infer(feed).to_tuple()

"""A new process, from a model's file to its first result. It imports only the library it times."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np


def peak_bytes():
    # Not `getrusage`, whose figure starts at the parent's.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def by_graphdrop():
    import graphdrop as gd

    def run(path, feed):
        is_onnx = path.endswith(".onnx")
        model = gd.optimize_for_inference(gd.onnx.load(path)) if is_onnx else gd.load(path)
        gd.Executor().run(model, feed)
        return model

    return run


def by_onnxruntime():
    import onnxruntime

    def run(path, feed):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        onnxruntime.InferenceSession(path, options).run(None, feed)

    return run


if __name__ == "__main__":
    library, path, feed_path, *save_as = sys.argv[1:]
    feed, start = dict(np.load(feed_path)), time.perf_counter()
    run, imported = {"graphdrop": by_graphdrop}.get(library, by_onnxruntime)(), time.perf_counter()
    model, done = run(path, feed), time.perf_counter()
    print(json.dumps({"import": imported - start, "run": done - imported, "peak": peak_bytes()}))
    for target in save_as:
        sys.modules["graphdrop"].save(model, target)

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphdrop.onnx.exporter import files

X = np.ones((1, 40), np.float32)


def parts(seed=0):
    """A model that has one large weight inside, and two that are given apart."""
    w, v, b = (np.random.default_rng(seed).normal(size=s) for s in [(40, 40), (40, 40), 40])
    w, v, b = (array.astype(np.float32) for array in (w, v, b))
    weights = {"w": w.T, "b": b}
    tensors = [TensorProto(name=k, data_type=1, dims=a.shape) for k, a in weights.items()]
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w", "b"], ["h"]), helper.make_node("Gemm", "hv", "y")],
        "g",
        [helper.make_tensor_value_info("x", 1, X.shape)],
        [helper.make_tensor_value_info("y", 1, X.shape)],
        [*tensors, numpy_helper.from_array(v, "v")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return model, weights, (X @ w.T + b) @ v


def write(path, seed=0):
    files.write_model(path, *parts(seed)[:2])


def assert_holds(path, seed):
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
    np.testing.assert_allclose(y, parts(seed)[2], rtol=1e-4, atol=1e-4)


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2000)


def test_one_file_has_the_bytes_that_protobuf_writes(tmp_path):
    model, weights, _ = parts()
    size = files.file_size(model, weights)
    write(tmp_path / "m.onnx")
    for tensor in model.graph.initializer[:2]:
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    assert (tmp_path / "m.onnx").read_bytes() == model.SerializeToString()
    assert (size, os.listdir(tmp_path)) == (model.ByteSize(), ["m.onnx"])


def test_large_weights_go_beside_the_file_and_leave_with_it(tmp_path, low_limit, monkeypatch):
    path = tmp_path / "m[1].onnx"
    for seed in (0, 0, 1):
        write(path, seed)
        assert_holds(path, seed)
        onnx.checker.check_model(path)
        assert path.stat().st_size < 1000
        assert len(os.listdir(tmp_path)) == 2
    monkeypatch.undo()
    write(path)
    assert os.listdir(tmp_path) == [path.name]


def test_data_that_another_model_reads_is_kept(tmp_path, low_limit):
    write(tmp_path / "m.onnx", 0)
    shutil.copy(tmp_path / "m.onnx", tmp_path / "copy.onnx")
    write(tmp_path / "m.onnx", 1)
    assert_holds(tmp_path / "copy.onnx", 0)
    assert_holds(tmp_path / "m.onnx", 1)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_rejected_draft_changes_nothing(tmp_path, low_limit, seed):
    write(path := tmp_path / "m.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def reject():
        with files.drafted_model(path, *parts(seed)[:2]) as draft:
            assert_holds(draft, seed)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reject()
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


CRASH = """
import os, sys
from test_onnx_files import files, write
files.MAX_FILE_BYTES = 2000
for step in range(1, 5):
    write(path := f"{sys.argv[1]}/{step}.onnx", 0)
    if not os.fork():
        syncs = iter(range(step - 1))
        os.fsync = lambda _: next(syncs, None) is None and os._exit(0)
        write(path, 1)
        os._exit(1)
    assert os.wait()[1] == 0
"""


def test_a_crash_at_any_step_leaves_a_whole_model(tmp_path):
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    command = [sys.executable, "-c", CRASH, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
    for step, seed in enumerate([0, 0, 0, 1], 1):
        assert_holds(tmp_path / f"{step}.onnx", seed)

"""Optimizing does no harm to the files of real exporters."""

from importlib.util import find_spec

import onnx
import pytest
from exported_models import MODELS
from harmless import assert_harmless, in_test_mode
from onnx_support import NODES, assert_agree, session

import graphdrop as gd

NEEDS = {"torch": "torch", "keras": "keras", "paddle": "paddle2onnx", "quantized": "onnxruntime"}
# With their batch norms or their dropout spelt out, these are judged by an eval export.
HAVE_A_TWIN = ("dynamo_cnn_train", "dynamo_cnn_float16_train", "stochastic_depth_train")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if "quantized" in n else pytest.mark.peers) for n in MODELS],
)
def test_a_real_file(name, tmp_path):
    package = "transformers" if "gpt2" in name else NEEDS[name.partition("_")[0]]
    if find_spec(package) is None:
        pytest.skip(f"it needs {package}")
    path, feed = MODELS[name](tmp_path)
    twin = name.endswith(HAVE_A_TWIN) and MODELS[name.replace("_train", "_eval")](tmp_path)[0]
    reference, tolerance = twin and onnx.load(twin), 1e-2 if "float16" in name else 1e-5
    assert_harmless(path, tmp_path, feed, reference=reference, tolerance=tolerance)
    if any(word in name for word in ("lstm", "gru", "cell")):
        expected = session(in_test_mode(onnx.load(path))).run(None, feed)
        assert_agree(NODES.run(gd.onnx.load(path).clone(for_test=True), feed), expected)

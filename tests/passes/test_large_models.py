import numpy as np
import pytest

import graphdrop as gd
from graphdrop import layers
from graphdrop.passes import weights
from graphdrop.testing import assert_same_outputs, op_counts


@pytest.mark.parametrize("is_large", [False, True])
def test_the_large_weights_of_a_large_model_are_not_copied(program, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(weights, "LARGE_MODEL_BYTES", 1000)
    w = gd.parameter("w", np.random.default_rng(0).normal(size=(64, 64)).astype("float32"))
    h = layers.matmul(gd.data("x", [None, 64]), layers.transpose(w, [1, 0]))
    h = layers.relu(layers.batch_norm(layers.fc(layers.tanh(h), 64)))
    layers.fc(layers.tanh(layers.fc(h, 2) * 0.5), 2)
    trace = gd.passes.trace_inference(program)
    counts = op_counts(trace.after)
    assert (counts["transpose"], counts["batch_norm"], counts["scale"]) == (is_large, is_large, 0)
    assert ("over 2 GiB" in trace.why("batch_norm")) == is_large
    assert_same_outputs(program.clone(for_test=True), trace.after)

"""Attention by blocks of queries gives what the ops that spell it out do on the CPU."""

import numpy as np
import pytest
from attention_programs import attention, causal, feed_for, filled, masked, or_zeros
from sweep import assert_matches_node_by_node
from test_cuda_kernels import working_bytes

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.devices.cuda import attention as on_gpu


@pytest.mark.parametrize("weigh", [causal, masked, or_zeros, filled])
def test_blocks_of_heads_and_of_queries(cupy, monkeypatch, weigh):
    monkeypatch.setattr(on_gpu, "BLOCK_SCORES", 200)
    program, gpu = attention(weigh, heads=3), gd.Executor("gpu")
    assert "attention_gradient" in gd.explain(gpu, program)
    # None, all in one block, two heads to a block, and a head in three blocks.
    feeds = [feed_for(program, *lengths) for lengths in [(0, 3), (3, 0), (3, 7), (5, 19), (23, 19)]]
    assert_matches_node_by_node(gpu, program, feeds)


def test_a_fill_does_not_show_what_is_causally_hidden(cupy, program, monkeypatch):
    monkeypatch.setattr(on_gpu, "BLOCK_SCORES", 20)
    x = gd.data("x", [9, 9])
    program.outputs = ops.attention(x, x, x, x > 0, x, given=("mask", "fill"), causal=True)
    feed = {"x": np.random.default_rng(0).standard_normal(x.shape)}
    assert_matches_node_by_node(gd.Executor("gpu"), program, [feed])


@pytest.mark.parametrize("scores", [20, 500])
def test_each_monte_carlo_sample_has_the_cpus_mask(cupy, program, monkeypatch, scores):
    monkeypatch.setattr(on_gpu, "BLOCK_SCORES", scores)
    x = gd.data("x", [2, 7, 8])
    y = layers.scaled_dot_product_attention(x, x, x, 2, 0.5)
    feed = {"x": np.random.default_rng(0).standard_normal(x.shape)}
    ours = gd.mc_predict(gd.Executor("gpu"), program, feed, y, 5).samples
    program.state.iteration = 0
    expected = gd.mc_predict(gd.Executor(jit=False), program, feed, y, 5).samples
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_the_scratch_does_not_grow_with_the_batch_or_the_length(emulated, program):
    q, k, v, g = (gd.data(name, ["n", "length", 1024]) for name in "qkvg")
    y = layers.scaled_dot_product_attention(q, k, v, 16, 0.1)
    attend = gd.Executor("gpu").compile(program, [y, *gd.gradients(y, [q, k, v], g)])
    for n, length in [(16, 2048), (1, 16_384)]:
        arena, scratch = working_bytes(attend, n=n, length=length)
        assert arena < n * length * 1024 * 4
        assert scratch < 3 * (on_gpu.BLOCK_SCORES * 4)  # All the scores take 16 or 64 times that.

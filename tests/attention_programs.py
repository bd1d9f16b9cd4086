"""Attention as programs spell it out, for the devices that take it whole."""

import numpy as np

import graphdrop as gd
from graphdrop import layers, ops


def attention(weigh, dtype="float32", heads=2, depth=20, discards=False):
    """`weigh(scores, mask, bias) @ v` and its gradients. All heads share their keys."""
    with gd.program_guard(gd.Program(seed=7)) as program:
        q, k = gd.data("q", [heads, "n", depth], dtype), gd.data("k", [1, depth, "m"], dtype)
        v, g = gd.data("v", [heads, "m", 7], dtype), gd.data("g", [heads, "n", 7], dtype)
        mask, bias = gd.data("mask", ["n", "m"], "bool"), gd.data("bias", ["m", "n"], dtype)
        y = weigh(q @ k / 4, mask, layers.transpose(bias, [1, 0])) @ v
        y = layers.where(g != 0, y, 0.0) if discards else y
        program.outputs = [y, *gd.gradients(y, [q, k, v], g)]
    return program


def feed_for(program, queries, keys):
    rng, feed = np.random.default_rng(queries), {}
    for x in program.inputs:
        shape = [{"n": queries, "m": keys}.get(str(size), size) for size in x.shape]
        feed[x.name] = rng.normal(size=shape).astype(x.dtype)
    feed["mask"] = np.tri(queries, keys, keys // 2, bool) & (rng.random((queries, keys)) < 0.8)
    return feed


def dropped(weights, rate=0.3, **attrs):
    return ops.dropout(
        weights, dropout_prob=rate, dropout_implementation="upscale_in_train", **attrs
    )


def causal(scores, mask, bias):
    return dropped(ops.masked_softmax(scores, causal=True), offset=3)


def masked(scores, mask, bias):
    return dropped(ops.masked_softmax(scores + bias, mask))


def or_zeros(scores, mask, bias):
    weights = layers.softmax(scores + layers.where(mask, 0.0, -np.inf))
    return layers.where(ops.isnan(weights), 0.0, weights)


def filled(scores, mask, bias):
    return layers.softmax(layers.where(mask, scores, -1e9))

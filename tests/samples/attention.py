import numpy as np
from scipy import special
from support import reference_mask

import graphdrop as gd
from graphdrop import layers, ops
from samples.sample import SEED, Sample, boolean, real

Q, K, V = real("n", 3, 4), real("n", "m", 4), real("n", "m", 4)
BIAS, MASK = real("m"), boolean(3, "m")


def counter():
    return gd.constant(0.3, "float64"), ops.run_seed(), ops.run_position()


def dropped(x):
    return x * reference_mask(x.shape, 0.3, SEED) / 0.7


def weights(q, k, bias, mask):
    return special.softmax(np.where(mask, q @ k.swapaxes(1, 2) / 4 + bias, bias), axis=-1)


def joined_gradients(g, *inputs):
    inputs, attrs = (*inputs, inputs[-2]), {"given": ("bias", "mask", "fill"), "scale": 0.25}
    forward = ops.attention(*inputs, **attrs, zeroed="none")
    return layers.concat(ops.attention_gradient(g, *forward, *inputs, **attrs, discards=True), 1)


def gradients(g, q, k, v, bias, mask):
    w = weights(q, k, bias, mask)
    jacobians = w[..., None] * (np.eye(len(bias)) - w[..., None, :])
    d_scores = np.einsum("bnij,bnd,bid->bnj", jacobians, g, v) * mask / 4
    return np.concatenate([d_scores @ k, d_scores.swapaxes(1, 2) @ q, w.swapaxes(1, 2) @ g], 1)


def causal_weights(q, k):
    return weights(q, k, np.where(np.tri(3, k.shape[1]), 0, -np.inf), True)


SAMPLES = [
    Sample(
        "keyed_dropout",
        lambda x: ops.keyed_dropout(x, *counter(), dropout_implementation="upscale_in_train"),
        dropped,
        Q,
        is_random=True,
    ),
    Sample(
        "attention",
        lambda *qkv: ops.attention(
            *qkv, *counter(), given=("rate", "key", "position"), scale=0.25, causal=True
        )[0],
        lambda q, k, v: dropped(causal_weights(q, k)) @ v,
        *(Q, K, V),
        is_random=True,
    ),
    Sample("attention_gradient", joined_gradients, gradients, Q, Q, K, V, BIAS, MASK),
]

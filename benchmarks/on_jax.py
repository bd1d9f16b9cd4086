"""The workloads in JAX: each step is one `jit` call on arrays already on its device."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.workloads import LEARNING_RATE


class _Layers:
    """The layers of one step. Images are channels last, which XLA's CPU convolutions prefer."""

    relu, gelu = staticmethod(jax.nn.relu), staticmethod(partial(jax.nn.gelu, approximate=False))

    def __init__(self, step):
        self.key = jax.random.fold_in(jax.random.key(0), step)

    def drop(self, x, rate):
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)

    def linear(self, x, w, b):
        return x @ w + b

    def embed(self, ids, table):
        return table[ids]

    def attend(self, q, k, v, heads, rate):
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in (q, k, v))
        weights = self.drop(jax.nn.softmax(q @ k.mT * q.shape[-1] ** -0.5), rate)
        seen = (weights @ v).swapaxes(1, 2)
        return seen.reshape(*seen.shape[:2], -1)

    def layer_norm(self, x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * scale + bias

    def images(self, x):
        return x.transpose(0, 2, 3, 1)

    def conv(self, x, w, b):
        axes = ("NHWC", "OIHW", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=axes) + b

    def pool(self, x):
        n, height, width, channels = x.shape
        return x.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4))

    def flatten(self, x):
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def _on_device(work, arrays):
    jax.config.update("jax_enable_x64", work.dtype == "float64")
    return jax.device_put(arrays)


def _runner(work, function, inputs):
    function, inputs = jax.jit(function), _on_device(work, inputs)
    return lambda i: jax.block_until_ready(function(i, *inputs[i % work.inputs]))


def dropout(work):
    def both_ways(i, x, g):
        y, backward = jax.vjp(lambda x: _Layers(i).drop(x, work.rate), x)
        return [y, *backward(g)]

    return _runner(work, both_ways, work.arrays(work.shape, work.shape))


def block(work):
    def both_ways(i, x, r, g, b):
        f = _Layers(i)
        y, backward = jax.vjp(lambda x, b: f.drop(f.gelu(x + b), work.rate) + r, x, b)
        return [y, *backward(g)]

    return _runner(work, both_ways, work.arrays(*[work.shape] * 3, work.shape[1:]))


def training(work):
    def loss_of(weights, t, x, labels):
        scores = jax.nn.log_softmax(work.model.logits(_Layers(t), weights, x, work.rate))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    @partial(jax.jit, donate_argnums=0)
    def train(state, *batch):
        t, weights, m, v = state
        loss, grads = jax.value_and_grad(loss_of)(weights, t, *batch)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
        first, second = 1 - 0.9 ** (t + 1.0), 1 - 0.999 ** (t + 1.0)

        def updated(w, m, v):
            return w - LEARNING_RATE / first * m / (jnp.sqrt(v / second) + 1e-8)

        return (t + 1, jax.tree.map(updated, weights, m, v), m, v), loss

    weights, batches = _on_device(work, (work.weights(), work.batches()))
    state = (jnp.int32(0), weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in "mv"))

    def step(i):
        nonlocal state
        state, loss = train(state, *batches[i % work.inputs])
        return [loss.block_until_ready()]

    return step

"""The workloads in JAX: each step is one `jit` call on arrays already on its device."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.workloads import INPUTS, LEARNING_RATE


def _dropout(key, x, rate):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def _key(i):
    return jax.random.fold_in(jax.random.key(0), i)


def _runner(function, inputs):
    function, inputs = jax.jit(function), jax.device_put(inputs)
    return lambda i: jax.block_until_ready(function(i, *inputs[i % INPUTS]))


def dropout(work):
    def both_ways(i, x, g):
        y, backward = jax.vjp(lambda x: _dropout(_key(i), x, work.rate), x)
        return [y, *backward(g)]

    return _runner(both_ways, work.arrays(work.sizes, work.sizes))


def block(work):
    def both_ways(i, x, r, g, b):
        def forward(x, b):
            return _dropout(_key(i), jax.nn.gelu(x + b, approximate=False), work.rate) + r

        y, backward = jax.vjp(forward, x, b)
        return [y, *backward(g)]

    return _runner(both_ways, work.arrays(*[work.sizes] * 3, work.sizes[1:]))


def adam_runner(loss_of, weights, batches):
    """Steps of Adam on `loss_of(weights, key, *batch)`, with the state donated."""

    @partial(jax.jit, donate_argnums=0)
    def train(state, *batch):
        t, weights, m, v = state
        loss, grads = jax.value_and_grad(loss_of)(weights, _key(t), *batch)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
        first, second = 1 - 0.9 ** (t + 1.0), 1 - 0.999 ** (t + 1.0)

        def updated(w, m, v):
            return w - LEARNING_RATE / first * m / (jnp.sqrt(v / second) + 1e-8)

        return (t + 1, jax.tree.map(updated, weights, m, v), m, v), loss

    weights, batches = jax.device_put((weights, batches))
    state = (jnp.int32(0), weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in "mv"))

    def step(i):
        nonlocal state
        state, loss = train(state, *batches[i % INPUTS])
        return [loss.block_until_ready()]

    return step


def mlp(work):
    def loss_of(weights, key, h, labels):
        for i, (w, b) in enumerate(weights):
            h = (
                _dropout(jax.random.fold_in(key, i), jax.nn.relu(h), work.rate) if i else h
            ) @ w + b
        return -jnp.take_along_axis(jax.nn.log_softmax(h), labels[:, None], 1).mean()

    return adam_runner(loss_of, work.weights(), work.batches())

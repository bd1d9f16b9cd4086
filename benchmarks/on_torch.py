"""The workloads in PyTorch, eager or through `torch.compile`, with fused Adam."""

import sys

import torch
from torch.nn import functional

from benchmarks.workloads import LEARNING_RATE

COMPILED = {"prepare": torch.compile}

relu, gelu, conv = functional.relu, functional.gelu, functional.conv2d
drop, linear, embed = functional.dropout, functional.linear, functional.embedding


def attend(q, k, v, heads, rate):
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    seen = functional.scaled_dot_product_attention(*split, dropout_p=rate)
    return seen.transpose(1, 2).flatten(2)


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


def images(x):
    return x


def pool(x):
    return functional.max_pool2d(x, 2)


def flatten(x):
    return x.flatten(1)


def _gaussian_dropout(x, rate):
    return x * torch.empty_like(x).normal_(1, (rate / (1 - rate)) ** 0.5)


def _tensors(inputs):
    return [[torch.as_tensor(array) for array in arrays] for arrays in inputs]


def dropout(work, prepare=lambda function: function):
    inputs = _tensors(work.arrays(work.shape, work.shape))
    member = {
        "spatial": functional.dropout1d,
        "alpha": lambda x, rate: functional.alpha_dropout(x, rate, training=True),
        "Gaussian": _gaussian_dropout,
    }.get(work.variant, drop)
    forward = prepare(lambda x: member(x, work.rate))

    def step(i):
        x, g = inputs[i % work.inputs]
        y = forward(x.requires_grad_())
        return [y.detach(), *torch.autograd.grad(y, x, g)]

    return step


def block(work, prepare=lambda function: function):
    inputs = _tensors(work.arrays(*[work.shape] * 3, work.shape[1:]))
    forward = prepare(lambda x, b, r: drop(gelu(x + b), work.rate) + r)

    def step(i):
        x, r, g, b = inputs[i % work.inputs]
        y = forward(x.requires_grad_(), b.requires_grad_(), r)
        return [y.detach(), *torch.autograd.grad(y, [x, b], g)]

    return step


def parameters_of(work):
    """`work.weights()`, with each linear layer's transposed as PyTorch stores it."""

    def parameter(array, is_linear):
        return torch.as_tensor(array.T.copy() if is_linear else array).requires_grad_()

    return {
        name: [parameter(array, array.ndim == len(layer) == 2) for array in layer]
        for name, layer in work.weights().items()
    }


def loss_of(work, weights, x, labels):
    logits = work.model.logits(sys.modules[__name__], weights, x, work.rate)
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def training(work, prepare=lambda function: function):
    weights, batches = parameters_of(work), _tensors(work.batches())
    every = [tensor for layer in weights.values() for tensor in layer]
    optimizer = torch.optim.Adam(every, LEARNING_RATE, fused=True)
    forward = prepare(lambda x, labels: loss_of(work, weights, x, labels))

    def step(i):
        optimizer.zero_grad()
        loss = forward(*batches[i % work.inputs])
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step

"""The workloads in PyTorch, eager or through `torch.compile`, with fused Adam."""

import torch
from torch.nn import functional

from benchmarks.workloads import INPUTS, LEARNING_RATE


def _tensors(inputs):
    return [[torch.as_tensor(array) for array in arrays] for arrays in inputs]


def dropout(work, prepare=lambda function: function):
    inputs = _tensors(work.arrays(work.sizes, work.sizes))
    forward = prepare(lambda x: functional.dropout(x, work.rate))

    def step(i):
        x, g = inputs[i % INPUTS]
        y = forward(x.requires_grad_())
        return [y.detach(), *torch.autograd.grad(y, x, g)]

    return step


def block(work, prepare=lambda function: function):
    inputs = _tensors(work.arrays(*[work.sizes] * 3, work.sizes[1:]))
    forward = prepare(lambda x, b, r: functional.dropout(functional.gelu(x + b), work.rate) + r)

    def step(i):
        x, r, g, b = inputs[i % INPUTS]
        y = forward(x.requires_grad_(), b.requires_grad_(), r)
        return [y.detach(), *torch.autograd.grad(y, [x, b], g)]

    return step


def mlp(work, prepare=lambda function: function):
    weights = _tensors((w.T.copy(), b) for w, b in work.weights())
    parameters = [tensor.requires_grad_() for layer in weights for tensor in layer]
    optimizer, batches = (
        torch.optim.Adam(parameters, LEARNING_RATE, fused=True),
        _tensors(work.batches()),
    )

    @prepare
    def forward(h, labels):
        for i, layer in enumerate(weights):
            h = functional.linear(functional.dropout(h.relu(), work.rate) if i else h, *layer)
        return functional.cross_entropy(h, labels)

    def step(i):
        optimizer.zero_grad()
        loss = forward(*batches[i % INPUTS])
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step


COMPILED = {"prepare": torch.compile}

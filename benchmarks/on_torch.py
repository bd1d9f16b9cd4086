"""The workloads in PyTorch, eager or through `torch.compile`, with fused Adam."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.models import Lstm
from benchmarks.workloads import FINETUNING_RATE, FIT_BATCH, LEARNING_RATE, SAMPLES


def _compiled_afresh(function):
    """After an earlier row, Dynamo would take this one's sizes to vary."""
    torch.compiler.reset()
    return torch.compile(function)


COMPILED = {"prepare": _compiled_afresh}
CHANNELS_LAST = {"order": torch.channels_last}
_FOLDER = tempfile.TemporaryDirectory()

relu, gelu, conv = functional.relu, functional.gelu, functional.conv2d
drop, linear, embed = functional.dropout, functional.linear, functional.embedding


def attend(q, k, v, heads, rate, causal=False):
    split = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    seen = functional.scaled_dot_product_attention(*split, dropout_p=rate, is_causal=causal)
    return seen.transpose(1, 2).flatten(2)


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


def last_of_lstm(x, weights, rate):
    """What `nn.LSTM` calls. It has no recurrent dropout."""
    flat = [weights[f"{side}_l{i}"][j] for i in (0, 1) for j in (0, 1) for side in ("ih", "hh")]
    zeros = x.new_zeros(2, len(x), flat[1].shape[1])
    return torch.lstm(x, (zeros, zeros), flat, True, 2, 0.0, True, False, True)[1][-1]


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
        return torch.nn.Parameter(torch.as_tensor(array.T.copy() if is_linear else array))

    return {
        name: [parameter(array, array.ndim == len(layer) == 2) for array in layer]
        for name, layer in work.weights().items()
    }


def loss_of(work, weights, x, labels):
    logits = work.model.logits(sys.modules[__name__], weights, x, work.rate)
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _lay_out_for_cudnn(model, weights):
    """Move the weights into one buffer, as `nn.LSTM` does. Otherwise each call copies them."""
    layer = torch.nn.LSTM(model.features, model.width, num_layers=2)
    for name in weights.keys() - {"out"}:
        setattr(layer, f"weight_{name}", weights[name][0])
        setattr(layer, f"bias_{name}", weights[name][1])
    layer.flatten_parameters()


def _trainer(work, prepare=lambda function: function):
    weights = parameters_of(work)
    if isinstance(work.model, Lstm):
        _lay_out_for_cudnn(work.model, weights)
    every = [tensor for layer in weights.values() for tensor in layer]
    optimizer = torch.optim.Adam(every, LEARNING_RATE, fused=True)
    forward = prepare(lambda x, labels: loss_of(work, weights, x, labels))

    def train(x, labels):
        optimizer.zero_grad()
        loss = forward(x, labels)
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return train


def training(work, **options):
    train, batches = _trainer(work, **options), _tensors(work.batches())
    return lambda i: train(*batches[i % work.inputs])


def _real(work, order):
    """The module and its batches, with images in this memory format."""
    from benchmarks.torch_modules import Classifier

    batches = _tensors(work.examples())
    batches = [(x.to(memory_format=order) if x.ndim == 4 else x, y) for x, y in batches]
    return Classifier(work).to(memory_format=order), batches


def finetuning(work, order=torch.contiguous_format):
    module, batches = _real(work, order)
    optimizer = torch.optim.AdamW(module.parameters(), FINETUNING_RATE, fused=True)

    def step(i):
        optimizer.zero_grad()
        loss, _ = module(*batches[i % work.inputs])
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return step


def evaluating(work, order=torch.contiguous_format):
    module, batches = _real(work, order)
    return torch.no_grad()(lambda i: module.eval()(*batches[i % work.inputs]))


def sampling(work):
    """The samples are a batch of copies of the row."""
    module, batches = _real(work, torch.contiguous_format)
    rows = [x.expand(SAMPLES, -1) for x, _ in batches]
    return torch.no_grad()(lambda i: [module.model(rows[i % work.inputs]).logits.mean(0)])


def monte_carlo(work):
    weights, this = parameters_of(work), sys.modules[__name__]
    rows = [x[:1].expand_as(x) for x, _ in _tensors(work.batches())]
    return torch.no_grad()(
        lambda i: [work.model.logits(this, weights, rows[i % work.inputs], work.rate).mean(0)]
    )


def attention(work):
    ((*qkv, g),) = _tensors(work.arrays(*[work.shape] * 4))

    def step(i):
        y = attend(*(x.requires_grad_() for x in qkv), heads=4, rate=0.0, causal=True)
        return [y.detach(), *torch.autograd.grad(y, qkv, g)]

    return step


def fitting(work):
    train, (x, labels) = _trainer(work), _tensors(work.batches())[0]

    def step(i):
        for rows in torch.randperm(len(x)).split(FIT_BATCH):
            train(x[rows], labels[rows])
        return []

    return step


def saving(work):
    weights = parameters_of(work)

    def step(i):
        with open(Path(_FOLDER.name, "model"), "wb") as file:
            torch.save(weights, file)
            file.flush()
            os.fsync(file.fileno())  # As graphdrop does.
        return []

    return step


def loading(work):
    saving(work)(0)
    return lambda i: [torch.load(Path(_FOLDER.name, "model"))["fc0"][1].detach()]

"""A loaded program beside its module."""

import copy

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphdrop as gd

EXECUTOR = gd.Executor(jit=False)
DROPOUTS = ("dropout", "alpha_dropout")


class Function(torch.nn.Module):
    """`function(self, *inputs)`, as a module that has these parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *x):
        return self.function(self, *x)


def feed_of(program, tensors):
    return dict(zip((x.name for x in program.inputs), tensors, strict=True))


def results_of(module, inputs):
    """`inputs` is a dict of keyword arguments, or a tuple of positional ones."""
    results = module(**inputs) if isinstance(inputs, dict) else module(*inputs)
    return [y for y in tree_leaves(results) if torch.is_tensor(y)]


def tensors_of(inputs):
    return [x for x in tree_leaves(inputs) if torch.is_tensor(x)]


def assert_close(actual, expected, tolerance=1e-4, size=None, what=""):
    expected = expected.detach().numpy()
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0) if size is None else size
    assert actual.shape == expected.shape, what
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * size, err_msg=what)


def assert_same_function(program, module, inputs, executor=EXECUTOR, tolerance=1e-4):
    """The outputs, and the gradients of the weights and inputs, in the modes that both are in."""
    program, feed = program.clone(), feed_of(program, [x.clone() for x in tensors_of(inputs)])
    sources = {name: w for name, w in module.named_parameters() if w.requires_grad}
    assert [w.name for w in program.parameters()] == list(sources)
    for name, x in feed_of(program, tensors_of(inputs)).items():
        sources |= {name: x.requires_grad_()} if x.is_floating_point() else {}
    expected = results_of(module, inputs)
    assert len(program.outputs) == len(expected)
    pairs = [pair for pair in zip(program.outputs, expected, strict=True) if pair[1].requires_grad]
    weights = [torch.randn_like(y) for _, y in pairs]
    slopes, found = {}, []
    if pairs:
        theirs = torch.autograd.grad(
            [y for _, y in pairs], list(sources.values()), weights, materialize_grads=True
        )
        slopes = dict(zip(sources, theirs, strict=True))
        with gd.program_guard(program):
            constants = [gd.constant(weight.numpy()) for weight in weights]
            found = gd.gradients([y for y, _ in pairs], program.fetches(sources), constants)
    actual = executor.run(program, feed, [*program.outputs, *found])
    for y, value, wanted in zip(program.outputs, actual, expected, strict=False):
        assert_close(value, wanted, tolerance, what=y.name)
    # A gradient that is 0 in theory, such as that of the keys' bias, is rounding noise in both.
    sizes = [float(slope.abs().max()) for slope in slopes.values() if slope.numel()]
    for (name, slope), value in zip(slopes.items(), actual[len(expected) :], strict=True):
        size = max(float(slope.abs().max()), 1e-2 * max(sizes))
        assert_close(value, slope, tolerance, size, f"the gradient of {name}")


class Draws(TorchDispatchMode):
    """Notes the number of elements in each mask that PyTorch draws, and its rate if it is told."""

    def __init__(self):
        super().__init__()
        self.masks = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in function.tags and torch.is_tensor(result):
            is_told = function is torch.ops.aten.bernoulli_.float
            self.masks.append((result.numel(), round(1 - [*args, 0.5][1], 6) if is_told else None))
        return result


def dropouts_of(program):
    return [op for op in program.ops if op.type in DROPOUTS]


def assert_same_masks(program, module, inputs):
    """As many dropouts as PyTorch runs in training, in order, with their sizes and rates."""
    with Draws() as draws:
        results_of(copy.deepcopy(module).train(), inputs)
    ours = dropouts_of(program)
    assert len(ours) == len(draws.masks) > 0
    feed, test = feed_of(program, tensors_of(inputs)), program.clone(for_test=True)
    values = EXECUTOR.run(test, feed, [op.outputs[0] for op in ours])
    for op, value, (count, rate) in zip(ours, values, draws.masks, strict=True):
        axes = range(value.ndim) if op.attrs["axis"] is None else op.attrs["axis"]
        assert np.prod([value.shape[axis] for axis in axes]) == count, op
        assert rate in (None, round(op.attrs["dropout_prob"], 6)), op


def assert_same_spread(program, module, inputs, samples=600):
    """Monte Carlo beside PyTorch's own sampling, where each row of a tall batch is a sample."""
    module = copy.deepcopy(module).train()
    for part in module.modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
            part.eval()
    rows = {name: x[:1] for name, x in inputs.items()}
    with torch.no_grad():
        tall = {name: x.expand(samples, *x.shape[1:]) for name, x in rows.items()}
        theirs = results_of(module, tall)[0].numpy()
    ours = gd.mc_predict(EXECUTOR, program, rows, program.outputs[0], samples)
    spread = np.sqrt(theirs.var(axis=0).mean())
    assert spread > 0
    assert abs(np.sqrt(np.mean(ours.std**2)) / spread - 1) < 0.1
    # Two means of n samples differ by about sqrt(2 / n) of the spread.
    assert np.sqrt(np.mean((ours.mean[0] - theirs.mean(axis=0)) ** 2)) < 4 * spread / samples**0.5


def assert_goes_back(program, module):
    """Weights that have changed reach a copy of the module, under every key."""
    for weight in program.parameters():
        program.state[weight.name] = program.state[weight.name] + 1
    twin, saved = copy.deepcopy(module), gd.torch.state_dict(program)
    assert list(saved) == list(module.state_dict())
    twin.load_state_dict(saved, strict=True)
    for key, old in module.state_dict(keep_vars=True).items():
        torch.testing.assert_close(twin.state_dict()[key], old + 1 if old.requires_grad else old)

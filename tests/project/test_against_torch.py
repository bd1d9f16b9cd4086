"""Training curves and single layers beside PyTorch's."""

import itertools

import numpy as np
import pytest
from support import UPSCALE

import graphdrop as gd
from graphdrop import layers, ops

pytestmark = pytest.mark.peers

STEPS = 20
# The largest relative difference in the loss at any step: some ten roundings.
DRIFT = {"float32": 2e-6, "float64": 1e-13}
WORDS, WIDTH, HEADS, LONGEST = 23, 32, 4, 16


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def drop(x, p):
    return layers.dropout(x, p, dropout_implementation=UPSCALE)


def weights_of(name, module):
    """A module's weight and bias, under graphdrop's names and in its layout."""
    is_linear = type(module).__name__.endswith("Linear")
    weights = {f"{name}.w": module.weight.T if is_linear else module.weight}
    return weights | ({f"{name}.b": module.bias} if hasattr(module, "bias") else {})


class Mlp:
    def __init__(self, torch):
        nn = torch.nn
        self.torch = torch
        self.modules = nn.Sequential(
            *(nn.Dropout(0.2), nn.Linear(20, 64), nn.ReLU()),
            *(nn.Dropout(0.3), nn.Linear(64, 48), nn.GELU()),
            *(nn.Dropout(0.4), nn.Linear(48, 5)),
        )

    def weights(self):
        named = {"one": self.modules[1], "two": self.modules[4], "out": self.modules[7]}
        return {k: v for name, module in named.items() for k, v in weights_of(name, module).items()}

    def loss(self, x, y):
        return self.torch.nn.functional.cross_entropy(self.modules(x), y, label_smoothing=0.1)

    def build(self, dtype):
        h = layers.fc(drop(gd.data("x", [None, 20], dtype), 0.2), 64, act="relu", name="one")
        h = layers.fc(drop(h, 0.3), 48, act="gelu", name="two")
        logits, y = layers.fc(drop(h, 0.4), 5, name="out"), gd.data("y", [None], "int64")
        return layers.mean(layers.softmax_with_cross_entropy(logits, y, label_smoothing=0.1))

    def batch(self, rng, dtype):
        x = rng.standard_normal((rng.integers(20, 40), 20)).astype(dtype)
        return {"x": x, "y": x[:, :5].argmax(1)}


class Cnn(Mlp):
    def __init__(self, torch):
        nn = torch.nn
        self.torch = torch
        self.modules = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 12, 3, padding=1, groups=2), nn.ReLU(), nn.AvgPool2d(2)),
            *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(12 * 3 * 3, 32), nn.ReLU()),
            *(nn.Dropout(0.4), nn.Linear(32, 3)),
        )

    def weights(self):
        named = {"one": 0, "norm": 1, "two": 4, "hidden": 9, "out": 12}.items()
        return {k: v for name, i in named for k, v in weights_of(name, self.modules[i]).items()}

    def loss(self, x, y):
        return self.torch.nn.functional.cross_entropy(self.modules(x), y)

    def build(self, dtype):
        h = layers.conv2d(gd.data("x", [None, 3, 12, 12], dtype), 8, 3, padding=1, name="one")
        h = layers.pool2d(layers.batch_norm(h, "relu", name="norm"), 2, "max", 2)
        h = layers.conv2d(h, 12, 3, padding=1, groups=2, act="relu", name="two")
        h = layers.fc(drop(layers.pool2d(h, 2, "avg", 2), 0.25), 32, act="relu", name="hidden")
        logits, y = layers.fc(drop(h, 0.4), 3, name="out"), gd.data("y", [None], "int64")
        return layers.mean(layers.softmax_with_cross_entropy(logits, y))

    def batch(self, rng, dtype):
        y = rng.integers(0, 3, rng.integers(10, 20))
        x = rng.standard_normal((len(y), 3, 12, 12)) + np.eye(3)[y][..., None, None]
        return {"x": x.astype(dtype), "y": y}


class Transformer:
    """Two causal blocks that learn the highest word so far. Word 0 is padding."""

    def __init__(self, torch):
        nn = torch.nn
        self.torch = torch
        parts = {
            "words": nn.Embedding(WORDS, WIDTH, padding_idx=0),
            "places": nn.Embedding(LONGEST, WIDTH),
            "out": nn.Linear(WIDTH, WORDS),
        }
        for i in range(2):
            parts[f"attention{i}"] = nn.MultiheadAttention(WIDTH, HEADS, 0.1, batch_first=True)
            parts[f"first{i}"], parts[f"second{i}"] = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            parts[f"up{i}"], parts[f"down{i}"] = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.modules = nn.ModuleDict(parts)

    def weights(self):
        weights = {}
        for name, module in self.modules.items():
            if not name.startswith("attention"):
                weights |= weights_of(name, module)
                continue
            weights |= weights_of(f"{name}.output", module.out_proj)
            packed = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
            for part, w, b in zip(("query", "key", "value"), *packed, strict=True):
                weights |= {f"{name}.{part}.w": w.T, f"{name}.{part}.b": b}
        return weights

    def loss(self, x, y):
        torch, functional, part = self.torch, self.torch.nn.functional, self.modules
        h = part["words"](x) + part["places"](torch.arange(x.shape[1]))
        is_future = torch.ones(x.shape[1], x.shape[1], dtype=bool).triu(1)
        for i in range(2):
            seen, _ = part[f"attention{i}"](h, h, h, key_padding_mask=x == 0, attn_mask=is_future)
            h = part[f"first{i}"](h + functional.dropout(seen, 0.1))
            inner = functional.dropout(functional.gelu(part[f"up{i}"](h)), 0.2)
            h = part[f"second{i}"](h + part[f"down{i}"](inner))
        return functional.cross_entropy(part["out"](h).flatten(0, 1), y.flatten())

    def build(self, dtype):
        x, y = gd.data("x", [None, None], "int64"), gd.data("y", [None, None], "int64")
        h = layers.embedding(x, [WORDS, WIDTH], padding_idx=0, dtype=dtype, name="words")
        places = layers.arange(x.shape[1])
        h += layers.embedding(places, [LONGEST, WIDTH], dtype=dtype, name="places")
        for i in range(2):
            seen = layers.multi_head_attention(
                h, h, h, HEADS, 0.1, causal=True, key_padding_mask=x == 0, name=f"attention{i}"
            )
            h = layers.layer_norm(h + drop(seen, 0.1), begin_norm_axis=-1, name=f"first{i}")
            inner = drop(layers.fc(h, 64, 2, act="gelu", name=f"up{i}"), 0.2)
            h += layers.fc(inner, WIDTH, 2, name=f"down{i}")
            h = layers.layer_norm(h, begin_norm_axis=-1, name=f"second{i}")
        losses = layers.softmax_with_cross_entropy(layers.fc(h, WORDS, 2, name="out"), y)
        return layers.reduce_sum(losses) / layers.reduce_sum(y != -100).astype(dtype)

    def batch(self, rng, dtype):
        length = rng.integers(6, LONGEST + 1)
        x = rng.integers(1, WORDS, (rng.integers(8, 12), length))
        x[np.arange(length) >= rng.integers(3, length + 1, (len(x), 1))] = 0
        return {"x": x, "y": np.where(x == 0, -100, np.maximum.accumulate(x, 1))}


@pytest.mark.parametrize("dtype", DRIFT)
@pytest.mark.parametrize("optimizer", ["Adam", "Momentum"])
@pytest.mark.parametrize("kind", [Mlp, Cnn, Transformer])
def test_the_loss_follows_pytorch(kind, optimizer, dtype, exe, program, torch, monkeypatch):
    model = kind(torch)
    model.modules.to(getattr(torch, dtype))
    loss = model.build(dtype)
    masks = [layers.dropout_mask(op.outputs[0]) for op in program.ops if op.type == "dropout"]
    weights = {name: value.detach().numpy() for name, value in model.weights().items()}
    assert weights.keys() == {weight.name for weight in program.parameters()}
    program.state.update(weights)
    if optimizer == "Adam":
        gd.optimizer.Adam(0.003).minimize(loss)
        theirs = torch.optim.Adam(model.modules.parameters(), 0.003)
    else:
        gd.optimizer.Momentum(0.05, 0.9).minimize(loss)
        theirs = torch.optim.SGD(model.modules.parameters(), 0.05, 0.9)

    def replayed_dropout(x, p, *_, **__):
        return x * torch.tensor(drawn.pop(0)).reshape(x.shape) / (1 - p)

    monkeypatch.setattr(torch.nn.functional, "dropout", replayed_dropout)
    # The data must bring no unit within a rounding of its kink, where the two could part ways.
    rng, curves = np.random.default_rng(1), []
    for _ in range(STEPS):
        feed = model.batch(rng, dtype)
        actual, *drawn = exe.run(program, feed, [loss, *masks])
        expected = model.loss(*map(torch.tensor, feed.values()))
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        assert not drawn
        curves.append((actual, expected.item()))
    actual, expected = np.transpose(curves)
    print(f"largest relative difference: {np.abs(actual / expected - 1).max():.1e}")
    np.testing.assert_allclose(actual, expected, rtol=DRIFT[dtype])
    assert actual[-5:].mean() < actual[:5].mean()


def assert_agrees(torch, exe, ours, theirs, *arrays):
    """The same result and gradients, where the first input's sizes are given at run time."""
    with gd.program_guard(gd.Program()) as program:
        shapes = [[None] * arrays[0].ndim, *(array.shape for array in arrays[1:])]
        inputs = [gd.data(f"x{i}", shape, "float64") for i, shape in enumerate(shapes)]
        y = ours(*inputs)
        fetches = [y, *gd.gradients(layers.sin(y), inputs)]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*tensors)
    expected = [result, *torch.autograd.grad(result.sin().sum(), tensors)]
    feed = {x.name: array for x, array in zip(inputs, arrays, strict=True)}
    for actual, value in zip(exe.run(program, feed, fetches), expected, strict=True):
        np.testing.assert_allclose(actual, value.detach(), 1e-10, 1e-11, strict=True)


@pytest.mark.parametrize(("groups", "filters"), [(1, 5), (2, 6), (4, 4), (4, 8)])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [
        ((3, 3), 1, 1, 1),
        ((1, 1), 2, 0, 1),
        ((2, 5), (3, 2), (0, 3), (2, 1)),
        ((4, 3), 1, "same", (1, 2)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv2d(size, stride, padding, dilation, groups, filters, exe, torch):
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    shapes = (2, 4, 9, 8), (filters, 4 // groups, *size), filters
    assert_agrees(
        torch,
        exe,
        lambda *inputs: ops.conv2d(*inputs, **attrs),
        lambda *inputs: torch.conv2d(*inputs, **attrs),
        *map(np.random.default_rng(0).standard_normal, shapes),
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (2, 3, 1), (1, 2, 0), ((4, 3), (3, 1), 1)]
)
def test_pool2d(size, stride, padding, ceil_mode, exe, torch):
    functional, window = torch.nn.functional, (size, stride, padding)
    # Few distinct values, so that most windows hold a tie.
    x = np.random.default_rng(0).integers(-3, 1, (2, 3, 10, 11)).astype(float)
    for option in (False, True):
        assert_agrees(
            torch,
            exe,
            lambda x, apart=1 + option: layers.pool2d(
                x, size, "max", stride, padding, ceil_mode=ceil_mode, dilation=apart
            ),
            lambda x, apart=1 + option: functional.max_pool2d(x, *window, apart, ceil_mode),
            x,
        )
        assert_agrees(
            torch,
            exe,
            lambda x, counts=option: layers.pool2d(
                x, size, "avg", stride, padding, ceil_mode=ceil_mode, exclusive=not counts
            ),
            lambda x, counts=option: functional.avg_pool2d(x, *window, ceil_mode, counts),
            x,
        )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((name, name) for name in ("relu6", "elu", "selu", "silu", "mish", "softsign")),
        *(("logsigmoid", "logsigmoid"), ("hard_swish", "hardswish")),
    ],
)
def test_activations_at_their_kinks_and_far_out(ours, theirs, exe, torch):
    x = np.array([-700, -30, -6, -1e-9, 0, 1e-9, 0.5, 6, 30, 700])
    assert_agrees(torch, exe, getattr(layers, ours), getattr(torch.nn.functional, theirs), x)


def test_binary_losses(exe, torch):
    functional = torch.nn.functional
    logits, labels = np.array(list(itertools.product([-800, -3, 0, 2, 800], [0, 0.3, 1]))).T
    assert_agrees(
        torch,
        exe,
        layers.sigmoid_cross_entropy_with_logits,
        lambda x, y: functional.binary_cross_entropy_with_logits(x, y, reduction="none"),
        logits,
        labels,
    )
    assert_agrees(
        torch,
        exe,
        lambda x: layers.binary_cross_entropy(layers.sigmoid(x), gd.constant(labels)),
        lambda x: functional.binary_cross_entropy(x.sigmoid(), x.new(labels), reduction="none"),
        logits,
    )

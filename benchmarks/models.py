"""The networks, written once over `f`: a library's module, with its own best form of each layer.

A weight is [inputs, outputs], or [filters, channels, height, width]. `terms` counts the
multiply-adds of a forward pass for one example, as (first layer, others), leaving out those with
a factor that ReLU or dropout has made 0.
"""

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Mlp:
    sizes: tuple[int, ...]

    def shapes(self):
        return _layers({f"fc{i}": shape for i, shape in enumerate(pairwise(self.sizes))})

    def batch(self, rng, size, turn):
        x = rng.standard_normal((size, self.sizes[0]), "float32")
        return x, rng.integers(0, self.sizes[-1], size)

    def logits(self, f, w, h, rate):
        for i in range(len(self.sizes) - 1):
            h = f.linear(f.drop(f.relu(h), rate) if i else h, *w[f"fc{i}"])
        return h

    def terms(self, rate):
        first, *others = (m * n for m, n in pairwise(self.sizes))
        return first, sum(others) * (1 - rate) / 2


@dataclass(frozen=True)
class Transformer:
    """Post-norm encoder layers with GELU, between an embedding and a classifier of each token."""

    lengths: tuple[int, ...] = (128,)
    layers: int = 2
    width: int = 128
    heads: int = 4
    hidden: int = 512
    vocabulary: int = 96

    def shapes(self):
        d = self.width
        layer = {**dict.fromkeys("qkvo", (d, d)), "up": (d, self.hidden), "down": (self.hidden, d)}
        layer |= {"norm1": (d,), "norm2": (d,)}
        stack = {f"{name}{i}": shape for i in range(self.layers) for name, shape in layer.items()}
        return {"table": [(self.vocabulary, d)], **_layers({**stack, "out": (d, self.vocabulary)})}

    def batch(self, rng, size, turn):
        return rng.integers(0, self.vocabulary, (2, size, self.lengths[turn % len(self.lengths)]))

    def logits(self, f, w, ids, rate):
        h = f.embed(ids, *w["table"])
        for i in range(self.layers):
            seen = f.attend(*(f.linear(h, *w[f"{part}{i}"]) for part in "qkv"), self.heads, rate)
            h = f.layer_norm(h + f.drop(f.linear(seen, *w[f"o{i}"]), rate), *w[f"norm1{i}"])
            inner = f.drop(f.gelu(f.linear(h, *w[f"up{i}"])), rate)
            h = f.layer_norm(h + f.drop(f.linear(inner, *w[f"down{i}"]), rate), *w[f"norm2{i}"])
        return f.linear(h, *w["out"])

    def terms(self, rate):
        d, length = self.width, sum(self.lengths) / len(self.lengths)
        layer = 4 * d * d + (2 - rate) * d * (self.hidden + length)
        return 0, length * (self.layers * layer + d * self.vocabulary)


@dataclass(frozen=True)
class Cnn:
    def shapes(self):
        convolutions = {"conv1": (32, 1, 3, 3), "conv2": (64, 32, 3, 3)}
        return _layers({**convolutions, "hidden": (64 * 12 * 12, 128), "out": (128, 10)})

    def batch(self, rng, size, turn):
        return rng.standard_normal((size, 1, 28, 28), "float32"), rng.integers(0, 10, size)

    def logits(self, f, w, x, rate):
        h = f.relu(f.conv(f.relu(f.conv(f.images(x), *w["conv1"])), *w["conv2"]))
        h = f.flatten(f.drop(f.pool(h), rate / 2))
        return f.linear(f.drop(f.relu(f.linear(h, *w["hidden"])), rate), *w["out"])

    def terms(self, rate):
        return 26 * 26 * 9 * 32, 24 * 24 * 288 * 64 / 2 + self.terms_after_dropout(rate)

    def terms_after_dropout(self, rate):
        return 9216 * 128 * (1 - rate / 2) / 2


@dataclass(frozen=True)
class Lstm:
    """Two layers, and a classifier of the last step. Each library uses its own LSTM layer."""

    steps: int
    features: int
    width: int

    def shapes(self):
        gates, inputs = 4 * self.width, (self.features, self.width)
        matrices = {f"ih_l{i}": (n, gates) for i, n in enumerate(inputs)}
        matrices |= {f"hh_l{i}": (self.width, gates) for i in range(2)}
        return _layers({**matrices, "out": (self.width, 10)})

    def batch(self, rng, size, turn):
        x = rng.standard_normal((size, self.steps, self.features), "float32")
        return x, rng.integers(0, 10, size)

    def logits(self, f, w, x, rate):
        layer = {name: arrays for name, arrays in w.items() if name != "out"}
        return f.linear(f.last_of_lstm(x, layer, rate), *w["out"])

    def terms(self, rate):
        per_input = self.steps * 4 * self.width
        return per_input * self.features, per_input * 3 * self.width


def _layers(weights):
    """Each weight's shape, with its bias's."""
    return {name: [s, s[:1] if len(s) == 4 else s[-1:]] for name, s in weights.items()}

"""Networks to split among ranks. Each comes with what makes a batch of n rows for it."""

import numpy as np

import graphdrop as gd
from graphdrop import layers, schedules
from graphdrop.optimizer import SGD, AdamW, Momentum


def classified(h, optimizer):
    y = gd.data("y", [None], "int64")
    logits = layers.fc(h, 5, name="logits")
    layers.accuracy(logits, y, name="accuracy")
    optimizer.minimize(layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss"))


def labelled(*shape):
    return lambda rng, n: {"x": rng.normal(size=(n, *shape)), "y": rng.integers(0, 5, n)}


def cnn(dtype):
    h = layers.conv2d(gd.data("x", [None, 2, 6, 6], dtype), 3, 3, bias_attr=False)
    h = layers.pool2d(layers.batch_norm(h, act="relu"), 2, pool_stride=2)
    rate = schedules.Exponential("iteration", 0.1, 0.9)
    classified(layers.dropout(h, 0.3), Momentum(rate, 0.9, grad_clip=1.0, max_norm=1.5))
    return labelled(2, 6, 6)


def noisy(dtype):
    """Every kind of mask, and a weight that is used twice."""
    h = layers.spatial_dropout(gd.data("x", [None, 3, 5], dtype), 0.2)
    h = layers.fc(layers.gaussian_noise(h, 0.3), 7, act="tanh")
    shared = layers.create_parameter([7, 7], dtype)
    for noise in (layers.alpha_dropout, layers.gaussian_dropout, layers.drop_path):
        h = noise(h, 0.3) @ shared + h
    h = layers.dropout(layers.concrete_dropout(h), 0.3, axis=1) @ layers.drop_connect(shared, 0.2)
    classified(h, SGD(0.02, weight_decay=0.1))
    return labelled(3, 5)


def transformer(dtype):
    """Its loss is a mean over the tokens that are not padding, so ranks count unequally."""
    x, y = gd.data("x", [None, None], "int64"), gd.data("y", [None], "int64")
    h = layers.embedding(x, [9, 8], dtype=dtype)
    h += layers.embedding(layers.arange(x.shape[1]), [6, 8], dtype=dtype)
    options = {"num_heads": 2, "dropout_prob": 0.2, "causal": True, "key_padding_mask": x == 0}
    h += layers.multi_head_attention(layers.layer_norm(h, begin_norm_axis=-1), **options)
    logits = layers.fc(layers.dropout(layers.reshape(h, [-1, 8]), 0.1), 9)
    total = layers.reduce_sum(layers.softmax_with_cross_entropy(logits, y, ignore_index=0))
    loss = layers.divide(total, layers.reduce_sum((y != 0).astype(dtype)), name="loss")
    AdamW(0.01, epsilon=1e-4).minimize(loss)

    def batch(rng, n):
        ids = rng.integers(0, 9, (2, n, 3 + n % 3))
        return {"x": ids[0], "y": ids[1]}

    return batch


def extremes(dtype):
    """Reductions over the batch that are not sums, one of them by the rows' positions."""
    h = layers.fc(gd.data("x", [None, 4], dtype), 6)
    layers.argmax(h, axis=0, name="winners")
    layers.reduce_any(h > 2, dim=0, name="any")
    span = layers.reduce_max(h, dim=0) - layers.reduce_min(h)
    classified(h / (span + 1), SGD(0.1))
    return labelled(4)


def penalized(dtype):
    """A gradient is part of its forward pass, and so has a test mode."""
    x = gd.data("x", [None, 4], dtype)
    h = layers.dropout(layers.batch_norm(layers.fc(x, 4), act="tanh", epsilon=0.1), 0.2)
    classified(h + gd.gradients(layers.reduce_sum(h * h), x)[0] ** 2, SGD(0.01))
    return labelled(4)


@gd.op
def shifted_block(x, *, offset):
    h = layers.dropout(layers.batch_norm(layers.fc(x, 4), epsilon=0.1), 0.3) + offset
    return layers.tanh(h @ layers.drop_connect(layers.create_parameter([4, 4], x.dtype), 0.2))


def composed(dtype):
    """Its layers are inside a user's op, whose `offset` is no mask's."""
    h = shifted_block(gd.data("x", [None, 4], dtype), offset=0.5)
    classified(shifted_block(h, offset=1), SGD(0.05))
    return labelled(4)


def recurrent(dtype):
    """All five dropouts, and a loop of one's own with masks and weights inside."""
    x = gd.data("x", [None, None, 3], dtype)
    rates = {"dropout_prob": 0.1, "input_dropout": 0.2, "recurrent_dropout": 0.3}
    rates |= {"weight_dropout": 0.2, "zoneout": 0.1}
    lengths = layers.argmax(x[..., 0], axis=1)
    y, (hidden, cell) = layers.lstm(x, 4, num_layers=2, sequence_length=lengths, **rates)

    def turn(h, row):
        h = layers.fc(layers.dropout(h, 0.2), 4) + layers.gaussian_dropout(row, 0.3)
        w = layers.drop_connect(layers.create_parameter([4, 4], dtype), 0.3)
        h += row @ (layers.softmax(w) @ layers.relu(w) / layers.sqrt(1 + w * w))
        return layers.tanh(h), None

    classified(layers.scan(turn, hidden[-1] + cell[0], layers.transpose(y, [1, 0, 2]))[0], SGD(0.1))
    return labelled(5, 3)


MODELS = {
    model.__name__: model
    for model in (cnn, noisy, transformer, extremes, penalized, composed, recurrent)
}


def built(name, dtype="float32", seed=1):
    """The program, and a function from (rows, seed) to a batch."""
    with gd.program_guard(gd.Program(seed=seed)) as program:
        draw = MODELS[name](dtype)
    return program, lambda rows, seed=0: draw(np.random.default_rng(seed), rows)

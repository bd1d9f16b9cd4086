"""Convolution, pooling, normalization and attention, against formulas that loop over positions."""

import itertools

import numpy as np

import graphdrop as gd
from graphdrop import layers, ops
from samples.arithmetic import X
from samples.sample import SIZES, Sample, boolean, positive, real, whole

# Here m is a length that windows slide along.
IMAGES = [{"n": 0, "m": 5}, {"n": 1, "m": 6}, {"n": 3, "m": 19}]
MEAN, VARIANCE = np.array([0.5, -1, 0]), np.array([1, 2, 0.25])


def taps(x, window, stride, dilation):
    """For each position in the window: it, and what it sees of `x` from each place."""
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    for tap in itertools.product(*map(range, window)):
        cuts = [
            slice(at * apart, at * apart + length - span + 1, step)
            for at, apart, length, span, step in zip(
                tap, dilation, x.shape[2:], spans, stride, strict=True
            )
        ]
        yield tap, x[(..., *cuts)]


def convolved(x, w, b=None, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    x = np.pad(x, [(0, 0), (0, 0), *padding])
    dense = np.zeros((len(w), x.shape[1], *w.shape[2:]))
    for f in range(len(w)):
        first = f // (len(w) // groups) * w.shape[1]
        dense[f, first : first + w.shape[1]] = w[f]
    seen = taps(x, w.shape[2:], stride, dilation)
    y = sum(np.einsum("nc...,fc->n...f", view, dense[(..., *tap)]) for tap, view in seen)
    return np.moveaxis(y if b is None else y + b, -1, 1)


def pooled(reduce, x, window, stride, padding, dilation=None):
    """`reduce` must pass over NaN, which marks the padding."""
    x = np.pad(x, [(0, 0), (0, 0), *padding], constant_values=np.nan)
    return reduce([view for _, view in taps(x, window, stride, dilation or [1] * len(window))], 0)


def same(length, span, stride):
    total = max((-(-length // stride) - 1) * stride + span - length, 0)
    return total // 2, total - total // 2


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def batch_norm_in_training(x, scale, bias, **attrs):
    running = [
        gd.parameter(name, value.astype(x.dtype), trainable=False)
        for name, value in (("mean", MEAN), ("variance", VARIANCE))
    ]
    return ops.batch_norm(x, scale, bias, *running, momentum=0.75, **attrs)


def attended(x, mask):
    weights = np.exp(x) * mask * np.tri(*x.shape[-2:])
    return np.nan_to_num(weights / weights.sum(-1, keepdims=True))


def locally_normalized(x):
    energy = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    return x / (2 + 0.1 * energy) ** 0.75


def sliding(op, attrs, formula, *inputs, label=""):
    def build(*variables):
        return getattr(ops, op)(*variables, **attrs)

    return Sample(op, build, formula, *inputs, label=label, sizes=IMAGES)


def padding(mode, **options):
    return Sample(
        "pad",
        lambda x: layers.pad(x, [0, 0, 4, 1], options.get("constant_values", 0), mode=mode),
        lambda x: np.pad(x, [(0, 0), (4, 1)], mode, **options),
        X,
        label=mode,
    )


SAMPLES = [
    sliding(
        "conv2d",
        {"stride": (2, 1), "padding": (1, 0, 2, 1), "dilation": (1, 2)},
        lambda x, w, b: convolved(x, w, b, (2, 1), [(1, 0), (2, 1)], (1, 2)),
        real("n", 3, 6, "m"),
        real(4, 3, 3, 2),
        real(4),
    ),
    sliding(
        "conv2d",
        {"stride": 2, "padding": "SAME", "groups": 3, "data_format": "NHWC"},
        lambda x, w: convolved(
            x.transpose(0, 3, 1, 2), w, None, (2, 2), [same(x.shape[1], 3, 2), (0, 1)], groups=3
        ).transpose(0, 2, 3, 1),
        real("n", "m", 4, 3),
        real(3, 1, 3, 3),
        label="depthwise",
    ),
    sliding(
        "conv1d",
        {"groups": 2},
        lambda x, w: convolved(x, w, None, [1], [(0, 0)], [1], groups=2),
        real("n", 4, "m"),
        real(6, 2, 3),
    ),
    sliding(
        "conv3d",
        {},
        lambda x, w: convolved(x, w, None, [1] * 3, [(0, 0)] * 3, [1] * 3),
        real("n", 2, 3, 2, "m"),
        real(3, 2, 2, 1, 2),
    ),
    sliding(
        "pool2d",
        {"pool_size": 3, "pool_stride": 2, "pool_padding": 1},
        lambda x: pooled(np.nanmax, x, (3, 3), (2, 2), [(1, 1)] * 2),
        real("n", 2, 6, "m"),
    ),
    sliding(
        "pool2d",
        {"pool_size": 2, "pool_stride": 2, "pool_type": "avg", "ceil_mode": True},
        lambda x: pooled(np.nanmean, x, (2, 2), (2, 2), [(0, 1)] * 2),
        real("n", 2, 5, "m"),
        label="average",
    ),
    sliding(
        "pool2d",
        {"pool_size": (2, 3), "pool_stride": (2, 3), "pool_padding": (0, 1)},
        lambda x: pooled(np.nanmax, x, (2, 3), (2, 3), [(0, 0), (1, 1)]),
        real("n", "m", 5, 7),
        label="tiles",
    ),
    sliding(
        "pool1d",
        {"pool_size": 2, "dilation": 3},
        lambda x: np.maximum(x[..., :-3], x[..., 3:]),
        real("n", 2, "m"),
    ),
    sliding(
        "pool3d",
        {"global_pooling": True, "pool_type": "avg", "data_format": "NDHWC"},
        lambda x: x.mean((1, 2, 3), keepdims=True),
        real("n", 2, "m", 2, 3),
    ),
    Sample("reduce_first_max", lambda x: ops.reduce_first_max(x, dim=1), lambda x: x.max(1), X),
    padding("constant", constant_values=1.5),
    padding("reflect"),
    Sample(
        "split",
        lambda x: layers.concat(layers.split(x, [1, -1])[::-1], 1),
        lambda x: np.roll(x, -1, 1),
        X,
    ),
    Sample(
        "embedding",
        lambda table, ids: ops.embedding(table, ids, padding_idx=2),
        lambda table, ids: table[ids] * (ids != 2)[..., None],
        real(6, 5),
        whole(0, 6, "n", "m"),
    ),
    Sample(
        "masked_softmax",
        lambda x, mask: ops.masked_softmax(x, mask, causal=True),
        attended,
        real("n", 3, "m"),
        boolean("n", 1, "m"),
    ),
    Sample(
        "standardize",
        lambda x: ops.standardize(x, dim=0),
        lambda x: standardized(x, 0),
        real(9, "n"),
    ),
    Sample(
        "layer_norm",
        ops.layer_norm,
        lambda x, scale, bias: standardized(x, (1, 2)) * scale + bias,
        real("n", 7, "m"),
        real(7, "m"),
        real("m"),
    ),
    Sample(
        "batch_norm",
        batch_norm_in_training,
        lambda x, scale, bias: standardized(x, (0, 2)) * scale[:, None] + bias[:, None],
        real("n", 3, 7),
        real(3),
        real(3),
        label="training",
        updates=lambda x, *_: {
            "mean": 0.75 * MEAN + 0.25 * x.mean((0, 2)),
            "variance": 0.75 * VARIANCE + 0.25 * x.var((0, 2)),
        },
        sizes=SIZES[1:],
    ),
    Sample(
        "batch_norm",
        lambda *inputs: batch_norm_in_training(*inputs, unbiased=True),
        lambda x, scale, bias: standardized(x, (0, 2)) * scale[:, None] + bias[:, None],
        real("n", 3, 7),
        real(3),
        real(3),
        label="unbiased",
        updates=lambda x, *_: {
            "mean": 0.75 * MEAN + 0.25 * x.mean((0, 2)),
            "variance": 0.75 * VARIANCE + 0.25 * x.var((0, 2), ddof=1),
        },
        sizes=SIZES[1:],
    ),
    Sample(
        "batch_norm",
        lambda *inputs: ops.batch_norm(*inputs, is_test=True, data_layout="NHWC"),
        lambda x, scale, bias, mean, var: (x - mean) / np.sqrt(var + 1e-5) * scale + bias,
        real("n", 2, "m"),
        *[real("m")] * 3,
        positive("m"),
        label="test",
    ),
    Sample(
        "batch_norm_gradient",
        lambda *inputs: ops.batch_norm_gradient.apply(*inputs, is_test=True)[1],
        lambda g, x, scale, mean, var: (g * (x - mean) / np.sqrt(var + 1e-5)).sum(0),
        *[real("n", 3)] * 2,
        *[real(3)] * 2,
        positive(3),
    ),
    Sample("lrn", lambda x: layers.lrn(x, 4, 2, 0.1), locally_normalized, real("n", 5, "m")),
]

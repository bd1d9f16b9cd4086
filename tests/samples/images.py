"""Transposed convolution, resizing, einsum, tiling and the norms of one example."""

import itertools

import numpy as np

from graphdrop import layers, ops
from samples.arithmetic import X
from samples.networks import sliding, standardized
from samples.sample import Sample, real


def spread_out(x, w, b=0, *, stride, crops, dilation=None, groups=1):
    """Each tap adds the whole input, at strides, into the result. A negative crop adds zeros."""
    window, places, dilation = w.shape[2:], x.shape[2:], dilation or [1] * len(stride)
    steps = list(zip(places, stride, dilation, strict=True))
    lengths = [(n - 1) * s + (k - 1) * d + 1 for k, (n, s, d) in zip(window, steps, strict=True)]
    y = np.zeros((len(x), groups * w.shape[1], *lengths))
    for c, tap in itertools.product(range(len(w)), np.ndindex(window)):
        first = c // (len(w) // groups) * w.shape[1]
        at = [
            slice(t * d, t * d + n * s - s + 1, s) for t, (n, s, d) in zip(tap, steps, strict=True)
        ]
        y[:, first : first + w.shape[1], *at] += np.einsum("n...,f->nf...", x[:, c], w[c, :, *tap])
    y = np.pad(y, [(0, 0), (0, 0), *((0, max(-after, 0)) for _, after in crops)])
    y = y[:, :, *(slice(a, n - b) for (a, b), n in zip(crops, lengths, strict=True))]
    return np.moveaxis(np.moveaxis(y, 1, -1) + b, -1, 1)


def interpolated(x, axis, sources):
    old = np.arange(x.shape[axis])
    matrix = np.array([np.interp(sources, old, row) for row in np.eye(len(old))])
    return np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)


def centres(old, new):
    return (np.arange(new) + 0.5) * old / new - 0.5


def bilinear(x):
    height, width = x.shape[2:]
    return interpolated(interpolated(x, 2, centres(height, 7)), 3, centres(width, width // 2))


def halved_by_cubics(x):
    """Halfway between two points, Keys's cubic with a = -0.75 weighs four by these."""
    x = np.pad(x, [(0, 0), (1, 2)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(x, 4, axis=1)
    return windows[:, :-1:2][:, : (x.shape[1] - 3) // 2] @ (np.array([-3, 19, 19, -3]) / 32)


def grouped(x, scale, bias):
    parts = [standardized(part, (1, 2)) for part in np.split(x, 3, axis=-1)]
    return np.concatenate(parts, -1) * scale + bias


def contraction(equation, *inputs):
    return Sample(
        "einsum",
        lambda *operands: layers.einsum(equation, *operands),
        lambda *operands: np.einsum(equation, *operands),
        *inputs,
        label=equation,
    )


SAMPLES = [
    sliding(
        "conv2d_transpose",
        {"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2), "output_padding": (1, 2)},
        lambda *x: spread_out(*x, stride=(2, 3), crops=[(1, 0), (0, -2)], dilation=(1, 2)),
        real("n", 3, 2, "m"),
        real(3, 2, 3, 2),
        real(2),
    ),
    sliding(
        "conv2d_transpose",
        {"stride": (2, 1), "padding": "SAME", "groups": 2, "data_format": "NHWC"},
        lambda x, w: spread_out(
            x.transpose(0, 3, 1, 2), w, stride=(2, 1), crops=[(1, 1), (0, 1)], groups=2
        ).transpose(0, 2, 3, 1),
        real("n", "m", 3, 4),
        real(4, 3, 4, 2),
        label="phases",
    ),
    sliding(
        "conv1d_transpose",
        {"stride": 2, "groups": 2},
        lambda x, w: spread_out(x, w, stride=[2], crops=[(0, 0)], groups=2),
        real("n", 4, "m"),
        real(4, 3, 3),
    ),
    sliding(
        "conv3d_transpose",
        {"stride": 2},
        lambda x, w: spread_out(x, w, stride=[2] * 3, crops=[(0, 0)] * 3),
        real("n", 2, 1, 2, "m"),
        real(2, 3, 2, 2, 2),
    ),
    sliding(
        "resize",
        {"scales": (2, 3), "coordinates": "asymmetric", "rounding": "floor"},
        lambda x: x.repeat(2, 2).repeat(3, 3),
        real("n", 2, 3, "m"),
    ),
    Sample(
        "resize",
        lambda x: layers.resize(x, sizes=[7, x.shape[3] // 2], mode="linear"),
        bilinear,
        real("n", 2, 4, "m"),
        label="linear",
        sizes=[{"n": 0, "m": 4}, {"n": 1, "m": 2}, {"n": 3, "m": 7}],
    ),
    sliding(
        "resize",
        {"scales": 0.5, "axes": [1], "mode": "cubic"},
        halved_by_cubics,
        real("n", "m"),
        label="cubic",
    ),
    contraction("nij,jk,k->ni", real("n", 3, "m"), real("m", 4), real(4)),
    contraction("...iji,j->...i", real("n", "m", 2, "m"), real(1)),
    Sample("tile", lambda x: layers.tile(x, [3]), lambda x: np.tile(x, 3), X),
    Sample(
        "pad",
        lambda x, value: ops.pad(x, value, paddings=[0, 0, 1, 2]),
        lambda x, value: np.pad(x, [(0, 0), (1, 2)], constant_values=value),
        X,
        real(),
        label="fed",
    ),
    sliding(
        "instance_norm",
        {},
        lambda x, scale, bias: standardized(x, 2) * scale[:, None] + bias[:, None],
        real("n", 3, "m"),
        real(3),
        real(3),
    ),
    sliding(
        "group_norm",
        {"groups": 3, "data_layout": "NHWC"},
        grouped,
        real("n", "m", 6),
        real(6),
        real(6),
    ),
    sliding(
        "rms_norm",
        {},
        lambda x, scale: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale,
        real("n", 3, "m"),
        real("m"),
    ),
]

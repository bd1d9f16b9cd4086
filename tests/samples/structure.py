import operator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphdrop import layers, ops
from samples.arithmetic import INTS, X, on_both
from samples.sample import SIZES, Sample, between, boolean, real, whole

CUBE = real("n", 4, "m")


def reduction(op, formula, x, dim, keep_dim=False, **options):
    return Sample(
        op,
        lambda x: getattr(layers, op)(x, dim, keep_dim),
        lambda x: formula(x, axis=dim, keepdims=keep_dim),
        x,
        label=f"{len(x.shape)}d-{dim}-{x.dtype or 'float'}",
        **options,
    )


def spread_out(x):
    out = np.zeros((len(x) * 2 + 1, x.shape[1] + 3))
    out[1::2, -2:1:-1] = x
    return out


def added_by_index(x, index):
    return np.einsum("nim,ik->nkm", x, np.eye(3)[index])


def overlapped(x):
    return sum(np.pad(x[..., k], [(k, 2 - k), (0, 0)]) for k in range(3))


SAMPLES = [
    reduction("reduce_sum", np.sum, X, None),
    reduction("reduce_sum", np.sum, X, 0),
    reduction("reduce_sum", np.sum, CUBE, (0, 2), True),
    reduction("reduce_sum", np.sum, INTS, -1),
    reduction("reduce_max", np.max, CUBE, 1),
    reduction("reduce_max", np.max, X, 0, sizes=SIZES[1:]),
    reduction("reduce_min", np.min, X, -1, True),
    reduction("reduce_min", np.min, INTS, None, sizes=SIZES[1:]),
    *(
        Sample(
            "reduce_norm",
            lambda x, p=p: ops.reduce_norm(x, p=p, dim=-1),
            lambda x, p=p: np.linalg.norm(x, p, axis=-1),
            CUBE,
            label=str(p),
        )
        for p in (2, 3)
    ),
    Sample(
        "finite_if_unused",
        lambda x, is_used: ops.finite_if_unused(
            layers.where(is_used, x, np.nan), is_used.astype(x.dtype)
        ),
        lambda x, is_used: np.where(is_used, x, 0),
        real("n", "m"),
        boolean("n", 1),
    ),
    reduction("reduce_mean", np.mean, CUBE, (1, 2)),
    reduction("reduce_any", np.any, boolean("n", 2), 1),
    reduction("reduce_all", np.all, boolean("n", "m"), 0),
    Sample("mean", layers.mean, np.mean, X, sizes=SIZES[1:]),
    Sample("argmax", lambda x: layers.argmax(x, -1), lambda x: x.argmax(-1), X),
    Sample(
        "argmin", lambda x: layers.argmin(x, 1), lambda x: x.argmin(1), whole(0, 3, "n", 4, "m")
    ),
    Sample(
        "squeeze_all",
        ops.squeeze_all,
        np.squeeze,
        real("n", 1, 4, 1),
        sizes=[{"n": 0}, {"n": 2}, {"n": 67}],
    ),
    Sample(
        "reshape",
        lambda x: layers.reshape(x, [0, 2, -1]),
        lambda x: x.reshape(len(x), 2, 2 * x.shape[2]),
        CUBE,
    ),
    Sample(
        "reshape",
        lambda x: layers.flatten(x.T, 2),
        lambda x: x.T.reshape(4 * x.shape[2], len(x)),
        CUBE,
        label="of-a-view",
    ),
    Sample(
        "transpose", lambda x: layers.transpose(x, [1, 2, 0]), lambda x: x.transpose(1, 2, 0), CUBE
    ),
    Sample(
        "broadcast_to",
        lambda x: layers.broadcast_to(x, [2, x.shape[0], 5]),
        lambda x: np.broadcast_to(x, (2, len(x), 5)),
        real("n", 1),
    ),
    on_both("slice", lambda x: x[1:, :-2], X),
    on_both("slice", lambda x: x[::-1, 1::3], X, label="strided"),
    on_both("slice", lambda x: x[-5:40, ..., 30:-9:-2], CUBE, label="clamped"),
    on_both("slice", lambda x: x[:, -1, None, 0], CUBE, label="positions"),
    Sample(
        "unslice",
        lambda x: ops.unslice(
            x,
            shape=[x.shape[0] * 2 + 1, x.shape[1] + 3],
            axes=[0, 1],
            starts=[1, -2],
            ends=[None, 1],
            strides=[2, -1],
        ),
        spread_out,
        X,
    ),
    Sample(
        "concat",
        lambda *xs: layers.concat(xs, 1),
        lambda *xs: np.concatenate(xs, 1),
        X,
        real("n", 2),
        real("n", "n"),
    ),
    Sample(
        "windows",
        lambda x: ops.windows(x, axis=1, size=2, stride=3, dilation=2),
        lambda x: sliding_window_view(x, 3, 1)[:, ::3, :, ::2],
        real("n", 9, "m"),
    ),
    Sample(
        "overlap_add",
        lambda x: ops.overlap_add(x, axis=0, length=x.shape[0] + 2),
        overlapped,
        real("m", "n", 3),
    ),
    Sample("gather", layers.gather, operator.getitem, real(6, "m"), whole(0, 6, "n", 2)),
    on_both("gather", lambda x, index: x[:, index], real("n", 6), whole(-6, 6, "m"), label="last"),
    Sample(
        "scatter_add",
        lambda x, index: ops.scatter_add(x, index, axis=1, length=3),
        added_by_index,
        real(2, "n", "m"),
        whole(0, 3, "n"),
    ),
    Sample(
        "check_range",
        lambda x: ops.check_range(x, low=0, high=1, what="share"),
        lambda x: x,
        between(0.1, 0.9, "n"),
    ),
    on_both("matmul", operator.matmul, X, real("m", 70)),
    on_both("matmul", operator.matmul, real("m", "n"), real("n", 3), label="any-depth"),
    on_both("matmul", operator.matmul, real(2, 1, "n", "m"), real(3, "m", 18), label="stacks"),
    on_both("matmul", operator.matmul, real("m"), real(2, "m", "n"), label="vector"),
    on_both("matmul", operator.matmul, INTS, whole(-3, 4, "m"), label="integers"),
    Sample(
        "matmul",
        lambda a, b: layers.matmul(a, b, True, True, 0.5),
        lambda a, b: 0.5 * a.T @ b.T,
        real("m", "n"),
        real(21, "m"),
        label="transposed",
    ),
    Sample("dot", ops.dot, np.matmul, real(2, "n", "m"), real("m", 9)),
    Sample(
        "fc",
        ops.fc,
        lambda x, w, b: x.reshape(len(x), 12) @ w + b,
        real("n", 3, 4),
        real(12, "m"),
        real("m"),
    ),
]

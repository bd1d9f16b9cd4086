"""Running sums, gathers, scatters and top-k. The formulas visit one element at a time."""

import functools

import numpy as np

from graphdrop import layers, ops
from graphdrop.ir.sizes import minimum
from samples.arithmetic import X
from samples.sample import Input, Sample, between, real, whole

FOLDS = {"add": sum, "mul": np.prod, "max": max, "min": min, "mean": np.mean}
FOLDS["last"] = FOLDS["none"] = lambda values: values[-1]


def scattered(x, places, updates, reduction):
    """`places` gives the position in `x` of each position in `updates`."""
    met = {}
    for position in np.ndindex(updates.shape):
        place = tuple(int(i) % size for i, size in zip(places(position), x.shape, strict=True))
        met.setdefault(place, [x[place]]).append(updates[position])
    y = x.copy()
    for place, values in met.items():
        y[place] = FOLDS[reduction](values)
    return y


def scattered_elements(x, index, updates, axis, reduction):
    return scattered(x, lambda at: (*at[:axis], index[at], *at[axis + 1 :]), updates, reduction)


def scattered_points(x, index, updates, reduction):
    rank = index.ndim - 1
    return scattered(x, lambda at: (*index[at[:rank]], *at[rank:]), updates, reduction)


def ranking(x, k, largest=True):
    """Along the last axis."""

    def key(value):
        return (-np.isnan(value).item(), -np.nan_to_num(value, posinf=np.inf, neginf=-np.inf))

    rows = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
    order = [
        sorted(range(len(row)), key=lambda i: key(row[i]), reverse=not largest)[:k] for row in rows
    ]
    return np.array(order, "int64").reshape(*x.shape[:-1], k)


def along_rows(reduction):
    options = {"axis": 1, "reduction": reduction}
    return Sample(
        "scatter_elements",
        functools.partial(ops.scatter_elements, **options),
        functools.partial(scattered_elements, **options),
        real("n", 3),
        whole(-3, 3, "n", 5),
        between(-1.5, 1.5, "n", 5),
        label=reduction,
    )


def at_points(reduction):
    return Sample(
        "scatter_nd",
        functools.partial(ops.scatter_nd, reduction=reduction),
        functools.partial(scattered_points, reduction=reduction),
        real(4, 5, 3),
        whole(-4, 4, "n", 2),
        real("n", 3),
        label=reduction,
    )


SAMPLES = [
    Sample("cumsum", layers.cumsum, lambda x: x @ np.tri(x.shape[1]).T, X),
    Sample(
        "cumsum",
        lambda x: layers.cumsum(x, 1, exclusive=True, reverse=True),
        lambda x: np.tri(x.shape[1], k=-1).T @ x,
        real("n", "m", 3),
        label="of-the-later-ones",
    ),
    Sample(
        "topk",
        lambda x: layers.topk(x, minimum(x.shape[1], 5))[0],
        lambda x: -np.sort(-x)[:, :5],
        X,
    ),
    Sample(
        "arg_topk",
        lambda x: ops.arg_topk(x, k=4, axis=1, largest=False),
        lambda x: ranking(x.swapaxes(1, 2), 4, largest=False).swapaxes(1, 2),
        whole(0, 4, "n", 7, 2),
    ),
    Sample(
        "gather_elements",
        lambda x, index: layers.take_along_axis(x, index, 1),
        lambda x, index: np.take_along_axis(x, index, 1),
        real("n", 4, 3),
        whole(-4, 4, "n", "m", 1),
    ),
    Sample(
        "gather_nd",
        layers.gather_nd,
        lambda x, index: x[index[:, 0], index[:, 1]],
        real(4, 5, "m"),
        whole(-4, 4, "n", 2, dtype="int32"),
    ),
    Sample(
        "gather_nd",
        lambda x, index: ops.gather_nd(x, index, batch_dims=1),
        lambda x, index: x[np.arange(len(x))[:, None], index[..., 0]],
        real("n", 4, 3),
        whole(0, 4, "n", 2, 1),
        label="batched",
    ),
    *map(along_rows, ["mul", "min"]),
    *map(at_points, ["add", "max", "last"]),
    Sample(
        "scatter",
        lambda x, index, updates: ops.scatter(x, index, updates, reduction="mean"),
        lambda x, index, updates: scattered_points(x, index[:, None], updates, "mean"),
        real(4, 3),
        whole(0, 4, "n"),
        real("n", 3),
    ),
    Sample(
        "segment_reduce",
        lambda x, index: ops.segment_reduce(x, index, length=3, axis=1, reduction="max"),
        lambda x, index: np.stack([x[:, index == i].max(1) for i in range(3)], 1),
        real("n", 7),
        Input((7,), lambda rng, size: rng.permutation(7) % 3, "int64"),
    ),
]

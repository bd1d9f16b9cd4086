"""The training steps on Paddle's static executor."""

import os
import sys

os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))  # Its default is one thread.

import paddle
from paddle.nn import functional

from benchmarks.workloads import LEARNING_RATE

relu, gelu, conv = functional.relu, functional.gelu, functional.conv2d
drop, linear, embed = functional.dropout, functional.linear, functional.embedding


def attend(q, k, v, heads, rate):
    width = q.shape[-1]
    q, k, v = (x.reshape([0, 0, heads, width // heads]).transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = paddle.matmul(q * (width // heads) ** -0.5, k, transpose_y=True)
    return (
        (drop(functional.softmax(scores), rate) @ v).transpose([0, 2, 1, 3]).reshape([0, 0, width])
    )


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


def images(x):
    return x


def pool(x):
    return functional.max_pool2d(x, 2)


def flatten(x):
    return x.flatten(1)


def training(work):
    def parameter(array):
        initial = paddle.nn.initializer.Assign(array)
        return paddle.create_parameter(array.shape, work.dtype, default_initializer=initial)

    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        feeds = [{"x": x, "y": y.reshape(-1)} for x, y in work.batches()]
        x = feeds[0]["x"]
        x = paddle.static.data(
            "x", [None] * x.ndim if x.dtype.kind == "i" else x.shape, x.dtype.name
        )
        weights = {name: list(map(parameter, layer)) for name, layer in work.weights().items()}
        logits = work.model.logits(sys.modules[__name__], weights, x, work.rate)
        loss = functional.cross_entropy(
            logits.flatten(0, -2), paddle.static.data("y", [None], "int64")
        )
        paddle.optimizer.Adam(LEARNING_RATE).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(startup)
    return lambda i: executor.run(main, feed=feeds[i % work.inputs], fetch_list=[loss])

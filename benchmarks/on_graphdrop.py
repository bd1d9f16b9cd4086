"""The workloads as a user would write them: NumPy arrays in and out, default options."""

import graphdrop as gd
from benchmarks.workloads import INPUTS, LEARNING_RATE
from graphdrop import layers, ops


def _dropout(x, rate):
    return layers.dropout(x, rate, dropout_implementation="upscale_in_train")


def _runner(program, fetch_list, inputs):
    executor, names = gd.Executor(), [x.name for x in program.inputs]
    feeds = [dict(zip(names, arrays, strict=True)) for arrays in inputs]
    return lambda i: executor.run(program, feeds[i % INPUTS], fetch_list)


def dropout(work, runner=_runner):
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, g = gd.data("x", [None]), gd.data("g", [None])
        y = _dropout(x, work.rate)
        fetches = [y, *gd.gradients(y, x, g)]
    return runner(program, fetches, work.arrays(work.sizes, work.sizes))


def block(work, runner=_runner):
    shape = work.sizes
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, r, g = (gd.data(name, [None, shape[1]]) for name in "xrg")
        b = gd.data("b", shape[1:])
        y = _dropout(layers.gelu(x + b), work.rate) + r
        fetches = [y, *gd.gradients(y, [x, b], g)]
    return runner(program, fetches, work.arrays(shape, shape, shape, shape[1:]))


def _logits(work):
    h = gd.data("x", [None, work.sizes[0]])
    for i, (w, b) in enumerate(work.weights()):
        h = _dropout(layers.relu(h), work.rate) if i else h
        h = ops.fc(h, gd.parameter(f"w{i}", w), gd.parameter(f"b{i}", b))
    return h


def mlp(work, runner=_runner):
    with gd.program_guard(gd.Program(seed=0)) as program:
        logits = _logits(work)
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, gd.data("y", [None], "int64")))
        gd.optimizer.Adam(LEARNING_RATE).minimize(loss)
    return runner(program, [loss], work.batches())


def inference_model(work):
    with gd.program_guard(gd.Program(seed=0)) as program:
        return gd.optimize_for_inference(program, [_logits(work)])


def inference(work):
    predict, batches = gd.Executor().compile(inference_model(work)), work.batches()
    return lambda i: predict(batches[i % INPUTS][0])

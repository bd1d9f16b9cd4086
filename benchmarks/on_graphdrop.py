"""The workloads as a user would write them: NumPy arrays in and out, default options."""

import sys
import tempfile
from pathlib import Path

import graphdrop as gd
from benchmarks.workloads import FINETUNING_RATE, FIT_BATCH, LEARNING_RATE, SAMPLES
from graphdrop import layers, ops

_FOLDER = tempfile.TemporaryDirectory()

relu, gelu, conv = layers.relu, layers.gelu, ops.conv2d


def drop(x, rate):
    return layers.dropout(x, rate, dropout_implementation="upscale_in_train")


def linear(x, w, b):
    return ops.fc(x, w, b, num_flatten_dims=x.ndim - 1)


def embed(ids, table):
    return ops.embedding(table, ids)


def attend(q, k, v, heads, rate):
    return layers.scaled_dot_product_attention(q, k, v, heads, rate)


def layer_norm(x, scale, bias):
    return ops.layer_norm(x, scale, bias, begin_norm_axis=-1)


def last_of_lstm(x, weights, rate):
    """The layer makes its own weights, which then take the values of those given."""
    state, size = x.program.state, weights["hh_l0"][0].shape[0]
    _, (hidden, _) = layers.lstm(x, size, num_layers=2, recurrent_dropout=rate, name="lstm")
    for name, (w, b) in weights.items():
        state[f"lstm.weight_{name}"], state[f"lstm.bias_{name}"] = state[w.name].T, state[b.name]
    return hidden[-1]


def images(x):
    return x


def pool(x):
    return layers.pool2d(x, 2, "max", 2)


def flatten(x):
    return layers.flatten(x, 1)


def _runner(program, fetch_list, inputs):
    executor, names = gd.Executor(), [x.name for x in program.inputs]
    feeds = [dict(zip(names, arrays, strict=True)) for arrays in inputs]
    return lambda i: executor.run(program, feeds[i % len(feeds)], fetch_list)


def dropout(work, runner=_runner):
    inputs = work.arrays(work.shape, work.shape)
    if work.variant == "DL4J":
        layer = gd.dl4j.Dropout(1 - work.rate)
        steps = layer.apply_dropout, layer.backprop
        return lambda i: [f(x) for f, x in zip(steps, inputs[i % work.inputs], strict=True)]
    members = {
        "spatial": "spatial_dropout",
        "alpha": "alpha_dropout",
        "Gaussian": "gaussian_dropout",
    }
    member = getattr(layers, members[work.variant]) if work.variant in members else drop
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, g = (gd.data(name, [None, *work.shape[1:]], work.dtype) for name in "xg")
        y = member(x, work.rate)
        fetches = [y, *gd.gradients(y, x, g)]
    return runner(program, fetches, inputs)


def block(work, runner=_runner):
    shape = work.shape
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, r, g = (gd.data(name, [None, shape[1]]) for name in "xrg")
        b = gd.data("b", shape[1:])
        y = drop(gelu(x + b), work.rate) + r
        fetches = [y, *gd.gradients(y, [x, b], g)]
    return runner(program, fetches, work.arrays(shape, shape, shape, shape[1:]))


def _logits(work):
    x, _ = work.batches()[0]
    shape = [None] * x.ndim if x.dtype.kind == "i" else [None, *x.shape[1:]]
    weights = {
        name: [gd.parameter(f"{name}.{i}", array) for i, array in enumerate(arrays)]
        for name, arrays in work.weights().items()
    }
    return work.model.logits(
        sys.modules[__name__], weights, gd.data("x", shape, x.dtype), work.rate
    )


def training_program(work):
    with gd.program_guard(gd.Program(seed=0)) as program:
        logits = _logits(work)
        labels = gd.data("y", [None] * (logits.ndim - 1), "int64")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, labels), name="loss")
        gd.optimizer.Adam(LEARNING_RATE).minimize(loss)
    return program


def training(work, runner=_runner):
    return runner(training_program(work), ["loss"], work.batches())


def inference_model(work):
    with gd.program_guard(gd.Program(seed=0)) as program:
        return gd.optimize_for_inference(program, [_logits(work)])


def inference(work):
    predict, batches = gd.Executor().compile(inference_model(work)), work.batches()
    return lambda i: predict(batches[i % work.inputs][0])


def monte_carlo(work):
    with gd.program_guard(gd.Program(seed=0)) as program:
        logits = _logits(work)
    executor, feeds = gd.Executor(), [{"x": x[:1]} for x, _ in work.batches()]

    def step(i):
        found = gd.mc_predict(executor, program, feeds[i % work.inputs], logits, *work.shape)
        return [found.mean]

    return step


def imported(work):
    path, feed = work.onnx_file()
    model, executor = gd.optimize_for_inference(gd.onnx.load(path)), gd.Executor()
    return lambda i: executor.run(model, feed)


def finetuning(work):
    program = gd.load(work.program_file())
    gd.optimizer.AdamW(FINETUNING_RATE).minimize(program.outputs[0])
    return _runner(program, program.outputs[:1], work.examples())


def evaluating(work):
    return _runner(gd.load(work.program_file()).clone(for_test=True), None, work.examples())


def sampling(work):
    program, executor = gd.load(work.program_file()), gd.Executor()
    feeds, logits = [{"x": x} for x, _ in work.examples()], program.outputs[1]
    return lambda i: [
        gd.mc_predict(executor, program, feeds[i % work.inputs], logits, SAMPLES).mean
    ]


def attention(work):
    with gd.program_guard(gd.Program(seed=0)) as program:
        *qkv, g = (gd.data(name, [None, None, work.shape[2]]) for name in "qkvg")
        y = layers.scaled_dot_product_attention(*qkv, 4, work.rate, causal=True)
        fetches = [y, *gd.gradients(y, qkv, g)]
    return _runner(program, fetches, work.arrays(*[work.shape] * 4))


def fitting(work):
    program, (x, y) = training_program(work), work.batches()[0]

    def step(i):
        options = {"epochs": program.state.epoch + 1, "batch_size": FIT_BATCH, "progress": False}
        gd.fit(gd.Executor(), program, {"x": x, "y": y}, **options)
        return []

    return step


def saving(work):
    model, path = inference_model(work), Path(_FOLDER.name, "model")
    return lambda i: gd.save(model, path) or []


def loading(work):
    saving(work)(0)
    return lambda i: [gd.load(Path(_FOLDER.name, "model")).state["fc0.1"]]

"""Small files from real exporters, with seeded weights.

`MODELS[name](folder)` writes `name.onnx` there, and returns its path and a feed. Run as a script
with a folder and any names, it also writes each feed as `name.npz`.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

IMAGES, SEQUENCES = (2, 3, 16, 16), (2, 5, 8)


def _normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def _unsettle(norm_arrays):
    """New values for a batch norm's arrays. The initial ones make any fold look right."""
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 1.5, tuple(array.shape)).astype("float32") for array in norm_arrays]


def _input_name(path):
    return onnx.load(path).graph.input[0].name


# PyTorch. Each returns a module, its feed, and the axes that are sized at run time.


def _cnn():
    from torch import nn

    stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.1)]
    up = [nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2), nn.BatchNorm2d(4), nn.ReLU()]
    hidden = [nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU()]
    module = nn.Sequential(*stem, *up, *hidden, nn.Dropout(0.5), nn.Linear(16, 10))
    return module, {"x": _normal(IMAGES)}, {"x": {0: "batch"}}


def _cnn_float16():
    module, feed, axes = _cnn()
    return module.half(), {"x": feed["x"].astype("float16")}, axes


def _stochastic_depth():
    import torch
    from torch import nn

    def floored(x, keep):  # As in transformers.
        return x / keep * torch.floor(keep + torch.rand(x.shape[0], 1, 1))

    def drawn(x, keep):  # As in timm and torchvision.
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(keep).div_(keep)

    class Residual(nn.Module):
        def __init__(self, drop):
            super().__init__()
            self.drop, self.branch = drop, nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))

        def forward(self, x):
            return x + (self.drop(self.branch(x), 0.8) if self.training else self.branch(x))

    module = nn.Sequential(Residual(floored), Residual(drawn))
    return module, {"x": _normal(SEQUENCES)}, {"x": {0: "batch", 1: "length"}}


def _lstm():
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 12, 2, batch_first=True, dropout=0.2, bidirectional=True)
            self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(24, 4))

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    return Tagger(), {"x": _normal(SEQUENCES)}, {"x": {0: "batch"}}


def _packed_gru():
    from torch import nn

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.drop = nn.GRU(8, 12, 2, bidirectional=True), nn.Dropout(0.3)

        def forward(self, x, lengths):
            rows = nn.utils.rnn.pack_padded_sequence(self.drop(x), lengths, True, False)
            y, last = self.gru(rows)
            return nn.utils.rnn.pad_packed_sequence(y, True)[0], last

    feed = {"x": _normal(SEQUENCES), "lengths": np.array([2, SEQUENCES[1]])}
    return Reader(), feed, {"x": {0: "batch", 1: "length"}, "lengths": {0: "batch"}}


def _scripted_cell():
    import torch
    from torch import nn

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.drop = nn.Linear(8, 8), nn.Dropout(0.3)

        def forward(self, x):
            hidden = torch.zeros(x.size(0), 8)
            for step in range(x.size(1)):
                hidden = torch.tanh(x[:, step] + self.mix(self.drop(hidden)))
            return hidden

    return torch.jit.script(Cell()), {"x": _normal(SEQUENCES)}, {"x": {0: "batch", 1: "length"}}


def _encoder():
    from torch import nn

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", batch_first=True)
    module = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return module, {"x": _normal(SEQUENCES)}, {"x": {0: "batch"}}


def _gpt2_with_cache():
    from torch import nn
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 50, "n_positions": 256, "n_embd": 16, "n_layer": 2, "n_head": 2}
            tokens = {"bos_token_id": 0, "eos_token_id": 0}
            self.model = GPT2LMHeadModel(GPT2Config(**sizes, **tokens, attn_implementation="eager"))

        def forward(self, input_ids, attention_mask, key_0, value_0, key_1, value_1):
            cache = DynamicCache()
            cache.update(key_0, value_0, 0)
            cache.update(key_1, value_1, 1)
            found = self.model(input_ids, past_key_values=cache, attention_mask=attention_mask)
            return found.logits, *(x for kept in cache.layers for x in (kept.keys, kept.values))

    past = ["key_0", "value_0", "key_1", "value_1"]
    feed = {
        "input_ids": np.random.default_rng(0).integers(0, 50, (2, 3)),
        "attention_mask": np.ones((2, 7), "int64"),
    } | {name: _normal((2, 2, 4, 8), seed) for seed, name in enumerate(past)}
    axes = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    return Step(), feed, axes | {name: {0: "batch", 2: "past"} for name in past}


def _control_flow():
    import torch
    from torch import nn

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.dropout = nn.Linear(8, 8), nn.Dropout(0.25)

        def forward(self, x):
            state = x[:, 0]
            for i in range(x.size(1)):
                state = self.dropout(torch.tanh(self.step(state) + x[:, i]))
            return self.dropout(state) if bool(x.sum() > 0) else -state

    x = np.abs(_normal(SEQUENCES))  # Takes the branch with the dropout.
    return torch.jit.script(Branching()), {"x": x}, {"x": {0: "batch", 1: "length"}}


def _blocks():
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.2))

        def forward(self, x):
            return x + self.layers(x)

    return nn.Sequential(Block(), Block()), {"x": _normal(SEQUENCES)}, {"x": {0: "batch"}}


def _from_torch(build, path, *, dynamo, training, functions=False):
    import torch

    torch.manual_seed(0)
    module, feed, axes = build()
    module.train(training)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            arrays = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
            for array, values in zip(arrays, _unsettle(arrays), strict=True):
                array.detach().copy_(torch.from_numpy(values))
    if dynamo:
        shapes = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in feed]
        # A training graph is left as it was traced.
        options = {"dynamic_shapes": shapes, "external_data": False, "optimize": not training}
    else:
        for part in module.modules():  # This exporter refuses these two dropouts when live.
            if isinstance(part, torch.nn.Dropout2d | torch.nn.LSTM):
                part.eval()
        options = {
            "dynamic_axes": axes,
            "opset_version": 17,
            "training": torch.onnx.TrainingMode.PRESERVE,
            "do_constant_folding": not training,
            "export_modules_as_functions": functions and {type(module[0])},
        }
    inputs = tuple(map(torch.from_numpy, feed.values()))
    options |= {"input_names": list(feed), "dynamo": dynamo, "verbose": False}
    torch.onnx.export(module, inputs, path, **options)
    return feed


def _torch_writers():
    modes = {"eval": False, "train": True}
    for mode, training in modes.items():
        legacy = partial(_from_torch, dynamo=False, training=training)
        dynamo = partial(_from_torch, dynamo=True, training=training)
        for build in (_cnn, _cnn_float16, _stochastic_depth, _lstm, _encoder, _gpt2_with_cache):
            yield f"torch_legacy{build.__name__}_{mode}", partial(legacy, build)
            yield f"torch_dynamo{build.__name__}_{mode}", partial(dynamo, build)
        # Only the legacy exporter takes scripts and packed sequences, or keeps functions.
        for build in (_control_flow, _scripted_cell, _packed_gru):
            yield f"torch_legacy{build.__name__}_{mode}", partial(legacy, build)
        yield f"torch_legacy_functions_{mode}", partial(legacy, _blocks, functions=True)


# Keras


def _keras_cnn(layers):
    stem = [layers.Conv2D(8, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    pooled = [layers.MaxPooling2D(), layers.SpatialDropout2D(0.1), layers.Flatten()]
    hidden = [layers.Dense(16), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    return (2, 16, 16, 3), [*stem, *pooled, *hidden, layers.Dense(10, activation="softmax")]


def _keras_lstm(layers):
    return SEQUENCES, [layers.LSTM(12, dropout=0.2), layers.Dropout(0.3), layers.Dense(4)]


def _from_keras(build, path):
    os.environ.setdefault("KERAS_BACKEND", "torch")
    import keras

    keras.utils.set_random_seed(0)
    shape, layers = build(keras.layers)
    model, x = keras.Sequential([keras.Input(shape[1:]), *layers]), _normal(shape)
    for norm in layers:
        if isinstance(norm, keras.layers.BatchNormalization):
            norm.set_weights(_unsettle(norm.get_weights()))
    model(x)
    model.export(str(path), format="onnx", verbose=False)
    return {_input_name(path): x}


# Paddle


def _paddle_fc(nn):
    return SEQUENCES, [nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)]


def _paddle_cnn(nn):
    stem = [nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(4)]
    return IMAGES, [*stem, nn.Flatten(), nn.Linear(128, 10)]


def _paddle_dropout(nn):
    first = [nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.5, mode="downscale_in_infer")]
    return (2, 8), [*first, nn.Linear(16, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4)]


def _from_paddle(build, path):
    """paddle2onnx pins an older onnx than graphdrop's, so install it with `--no-deps`."""
    import paddle
    import paddle2onnx

    paddle.seed(0)
    shape, layers = build(paddle.nn)
    for norm in layers:
        if isinstance(norm, paddle.nn.BatchNorm2D):
            for array, values in zip(norm.parameters(), _unsettle(norm.parameters()), strict=True):
                array.set_value(values)
    model = paddle.nn.Sequential(*layers)
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/model"
        paddle.jit.save(model, saved, [paddle.static.InputSpec([None, *shape[1:]], name="x")])
        files = f"{saved}.json", f"{saved}.pdiparams", str(path)
        # At its default opset it writes integer constants, which are not valid there.
        paddle2onnx.export(*files, opset_version=13, optimize_tool=None)
    return {"x": _normal(shape)}


# ONNX Runtime's quantizer


def _float_cnn():
    node, float32 = helper.make_node, onnx.TensorProto.FLOAT
    nodes = [
        node("Conv", ["x", "filters", "shifts"], ["convolved"], pads=[1, 1, 1, 1]),
        node("Relu", ["convolved"], ["active"]),
        node("MaxPool", ["active"], ["pooled"], kernel_shape=[4, 4], strides=[4, 4]),
        node("Flatten", ["pooled"], ["flat"]),
        node("Dropout", ["flat", "rate"], ["dropped"]),
        node("MatMul", ["dropped", "w"], ["product"]),
        node("Add", ["product", "b"], ["y"]),
    ]
    shapes = {"filters": (8, 3, 3, 3), "shifts": (8,), "w": (128, 10), "b": (10,)}
    stored = {name: _normal(shapes[name], seed) / 8 for seed, name in enumerate(shapes)}
    stored["rate"] = np.array(0.5, "float32")
    x = helper.make_tensor_value_info("x", float32, ["batch", *IMAGES[1:]])
    y = helper.make_tensor_value_info("y", float32, ["batch", 10])
    weights = [numpy_helper.from_array(value, name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "cnn", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _quantized_dynamically(path):
    from onnxruntime import quantization

    quantization.quantize_dynamic(_float_cnn(), path, weight_type=quantization.QuantType.QUInt8)
    return {"x": _normal(IMAGES)}


def _quantized_statically(form, path):
    from onnxruntime import quantization

    feeds = ({"x": _normal(IMAGES, seed)} for seed in range(8))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(_float_cnn(), path, Reader(), quantization.QuantFormat[form])
    return {"x": _normal(IMAGES)}


def _written(name, write, folder):
    path = Path(folder, f"{name}.onnx")
    return path, write(path)


_WRITERS = {
    **dict(_torch_writers()),
    "keras_cnn": partial(_from_keras, _keras_cnn),
    "keras_lstm": partial(_from_keras, _keras_lstm),
    "paddle_fc": partial(_from_paddle, _paddle_fc),
    "paddle_cnn": partial(_from_paddle, _paddle_cnn),
    "paddle_dropout": partial(_from_paddle, _paddle_dropout),
    "quantized_dynamic": _quantized_dynamically,
    "quantized_qdq": partial(_quantized_statically, "QDQ"),
    "quantized_qoperator": partial(_quantized_statically, "QOperator"),
}
MODELS = {name: partial(_written, name, write) for name, write in _WRITERS.items()}

if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    for name in names or MODELS:
        path, feed = MODELS[name](folder)
        np.savez(path.with_suffix(".npz"), **feed)

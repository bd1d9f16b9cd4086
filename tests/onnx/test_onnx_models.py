"""Real models load, match ONNX Runtime, and still do after `graphdrop optimize`."""

import re
import warnings

import onnx
import pytest
from onnx_support import assert_agree, normal, operators, session
from support import op_types, run_example, run_python

import graphdrop as gd
from benchmarks.onnx_models import image_feed, light_model, minilm, minilm_feed

TOLERANCE = 1e-4


def assert_deploys(path, folder, feeds, expected):
    """Returns the loaded program. Its test clone and the command's result give `expected`."""
    optimized, executor = folder / "optimized.onnx", gd.Executor()
    run_python("from graphdrop.cli import main; main()", "optimize", path, "-o", optimized)
    assert not any(kind.startswith(("Dropout", "Random")) for kind in operators(optimized))
    program, runtime = gd.onnx.load(path), session(optimized)
    copies = program.clone(for_test=True), gd.onnx.load(optimized)
    for feed, wanted in zip(feeds, expected, strict=True):
        assert_agree(runtime.run(None, feed), wanted, TOLERANCE)
        for copy in copies:
            assert_agree(executor.run(copy, feed), wanted, TOLERANCE)
    return program


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dropouts"),
    [("bvlc_alexnet", 2), ("vgg19", 2), ("squeezenet", 1), ("inception_v1", 1), ("resnet50", 0)],
)
def test_the_light_models(tmp_path, name, dropouts):
    path = light_model(name, tmp_path)
    feeds = [image_feed(path)]
    expected = [session(path).run(None, feed) for feed in feeds]
    assert 0.002 < expected[0][0].max() < 0.9  # A flat or saturated softmax would hide any fault.
    program = assert_deploys(path, tmp_path, feeds, expected)
    assert op_types(program).count("dropout") == dropouts


@pytest.mark.slow
def test_minilm(tmp_path):
    feeds = [minilm_feed(*sizes) for sizes in [(1, 1), (1, 9), (3, 40), (8, 128), (2, 512)]]
    original = session(minilm())
    program = assert_deploys(minilm(), tmp_path, feeds, [original.run(None, f) for f in feeds])
    counts = [op_types(program).count(kind) for kind in ("fc", "layer_norm", "gelu", "softmax")]
    assert counts == [36, 13, 6, 6]
    noisy = gd.passes.insert_dropout(program, "gelu", 0.1)
    assert gd.mc_predict(gd.Executor(), noisy, feeds[1], "last_hidden_state", 4).std.min() > 0


def torch_model(kind):
    """A model with every weight different, its input's shape, and how many dropouts it exports."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    if kind == "transformer":
        model, shape, dropouts = (
            nn.TransformerEncoderLayer(16, 2, 32, 0.2, batch_first=True),
            (7, 16),
            3,
        )
    else:
        first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.3)
        second = nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(2)
        head = nn.Flatten(), nn.Dropout(0.4), nn.Linear(32, 5)
        model, shape, dropouts = nn.Sequential(*first, *second, *head), (3, 12, 12), 2
    for tensor in model.state_dict().values():
        tensor += (0.1 * torch.rand(tensor.shape)).to(tensor.dtype)
    return model, shape, dropouts


@pytest.mark.peers
@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("kind", ["cnn", "transformer"])
def test_pytorch_exports(tmp_path, kind, is_training, opset):
    import torch

    (model, shape, dropouts), path = torch_model(kind), tmp_path / "model.onnx"
    feeds = [{"x": normal(batch, *shape)} for batch in (1, 2, 9)]
    expected = [[model.eval()(torch.tensor(feed["x"])).detach().numpy()] for feed in feeds]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.train(is_training),
            (torch.tensor(feeds[1]["x"]),),
            path,
            input_names=["x"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=opset,
            verbose=False,
        )
    if not is_training:
        assert_agree(session(path).run(None, feeds[2]), expected[2], TOLERANCE)
    program = assert_deploys(path, tmp_path, feeds, expected)
    live = [op for op in program.ops if op.is_random]
    assert [op.type for op in live] == ["dropout"] * (len(live) if is_training else 0)
    assert len(live) >= dropouts * is_training
    assert str(program.outputs[0].shape[0]) == "batch"
    saved = onnx.load(tmp_path / "optimized.onnx")
    assert saved.graph.input[0].type == onnx.load(path).graph.input[0].type


def test_the_finetune_example(tmp_path):
    output = run_example("finetune.py", "--epochs", "1", folder=tmp_path)
    assert "insert_dropout" in output
    known, unseen = map(float, re.findall(r"Spread of .*: ([\d.]+)", output))
    assert unseen > 1.3 * known
    assert float(re.search(r"test error ([\d.]+)%", output)[1]) < 15

import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from executors import on_every_device
from samples import all_samples
from support import UPSCALE, assert_same_state, batch, classifier, onnx_runner, run_example

import graphdrop as gd
from graphdrop import layers, mc_predict, ops
from graphdrop.schedules import Linear
from graphdrop.training.rows import Cut
from graphdrop.uncertainty import monte_carlo


def one_by_one(exe, program, feed, fetch, count):
    clone = program.clone(for_test=True, keep_dropout=True)
    return np.stack([exe.run(clone, feed, [fetch])[0] for _ in range(count)])


def assert_samples_are_the_runs(exe, program, feed, fetch, count=5, chunk_sizes=(None, 2)):
    expected = one_by_one(gd.Executor(jit=False), program, feed, fetch, count)
    for size in chunk_sizes:
        samples = mc_predict(exe, program, feed, fetch, count, chunk_size=size).samples
        np.testing.assert_allclose(samples, expected, rtol=1e-11, atol=1e-12, strict=True)


@on_every_device
def test_sample_s_is_run_s_whatever_the_chunking(exe):
    program = classifier(gd.optimizer.Adam(), dtype="float64")
    exe.run(program, batch())
    before, text = program.state.snapshot(), str(program)
    for rows in (1, 3, 0):
        feed = {"x": batch(rows)["x"]}
        assert_samples_are_the_runs(exe, program, feed, "logits", 7, (None, 1, 3, 7, 100))
    assert_same_state(program.state.snapshot(), before)
    assert (str(program), program.draws) == (text, 0)


def _indices(x):
    return (layers.dropout(layers.ones_like(x), 0.5) * 2).astype("int64")


GRAPHS = {
    "shared-mask": lambda x: layers.dropout(x, 0.5, axis=1),
    "drop-path": lambda x: x + layers.drop_path(layers.fc(x, 3), 0.5),
    "drop-connect": lambda x: x @ layers.drop_connect(gd.parameter("w", np.eye(3) + 1), 0.5),
    "across-the-batch": lambda x: layers.softmax(layers.dropout(x, 0.5) @ x.T, axis=0),
    "scalar": lambda x: layers.mean(layers.gaussian_noise(x, 0.5)),
    "frozen-and-live": lambda x: layers.alpha_dropout(layers.dropout(x, 0.5, seed=3), 0.5),
    "offset": lambda x: ops.gaussian_dropout(x, dropout_prob=0.5, offset=x.shape[0] + 253),
    "scheduled": lambda x: layers.dropout(x, Linear("iteration", 0.3, 0.9, 5)),
    "random-rate": lambda x: layers.dropout(x, layers.mean(_indices(x).astype("float64")) / 2),
    "random-index": lambda x: x[:, _indices(x)],
    "random-index-and-table": lambda x: layers.dropout(x, 0.5)[:, _indices(x)],
    "random-index-gradient": lambda x: gd.gradients(x[:, _indices(x)], x)[0],
    "joined-to-shared": lambda x: layers.concat([x, layers.dropout(x, 0.5)], axis=-1),
    "split-at-a-computed-size": lambda x: layers.dropout(layers.exp(x[1::2]), 0.5),
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_graphs_that_tiling_the_batch_would_get_wrong(exe, program, build):
    y = build(gd.data("x", [None, 3], "float64"))
    assert_samples_are_the_runs(exe, program, {"x": batch(5)["x"][:, :3]}, y)


@pytest.mark.parametrize(
    "sample",
    [s for s in all_samples() if not s.updates and any(x.dtype is None for x in s.inputs)],
    ids=lambda sample: sample.id,
)
def test_every_op_and_its_gradient_batch(sample):
    with gd.program_guard(gd.Program(seed=1)) as program:
        inputs = [
            gd.data(f"x{i}", x.shape, x.dtype or "float64") for i, x in enumerate(sample.inputs)
        ]
        first = next(i for i, x in enumerate(sample.inputs) if x.dtype is None)
        source = inputs[first] = layers.gaussian_dropout(inputs[first], 1e-8)
        program.outputs = sample.build(*inputs)
        (y,) = program.outputs
        parts = [y, source, *(gd.gradients(y * y, source) if y.dtype.kind == "f" else [])]
        joined = layers.concat([layers.reshape(part.astype("float64"), [-1]) for part in parts])
    *_, feed = sample.feeds("float64")
    assert_samples_are_the_runs(gd.Executor(jit=False), program, feed, joined, 2, [None])


def test_mean_and_spread_are_those_of_the_mask(program):
    y = layers.dropout(gd.data("x", [None], "float16"), 0.2, dropout_implementation=UPSCALE)
    prediction = mc_predict(gd.Executor(), program, {"x": [400, -8]}, [y], 100_000)
    assert prediction.samples.shape == (100_000, 2)
    np.testing.assert_allclose(prediction.mean, np.float16([400, -8]), rtol=0.01, strict=True)
    np.testing.assert_allclose(prediction.std, np.float16([200, 4]), rtol=0.015, strict=True)
    kept = mc_predict(gd.Executor(), program, {"x": [1]}, layers.dropout_mask(y), 100_000)
    assert kept.mean == pytest.approx([0.8], abs=0.01)


def test_batch_norm_stays_frozen(exe, program):
    normalized = layers.batch_norm(gd.data("x", [None, 20]))
    y, feed = layers.dropout(normalized, 0.5), {"x": batch()["x"] + 5}
    exe.run(program, feed)
    before = program.state.snapshot()
    (frozen,) = exe.run(program.clone(for_test=True), feed, [normalized])
    samples = mc_predict(exe, program, feed, y, 100).samples
    np.testing.assert_allclose(samples, frozen * (samples != 0), rtol=1e-6)
    assert (samples != 0).mean() == pytest.approx(0.5, abs=0.015)
    assert_same_state(program.state.snapshot(), before)


def test_what_comes_before_the_first_dropout_runs_once(program, monkeypatch):
    h = layers.fc(gd.data("x", [None, 20]), 33, act="relu")
    y = layers.fc(layers.dropout(h, 0.5), 5)
    shapes, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b: shapes.append(a.shape) or matmul(a, b))
    mc_predict(gd.Executor(jit=False), program, {"x": batch(2)["x"]}, y, 10, chunk_size=4)
    assert shapes == [(2, 20), (4, 2, 33), (4, 2, 33), (2, 2, 33)]


def test_memory_does_not_grow_with_the_samples(exe, program, monkeypatch):
    monkeypatch.setattr(monte_carlo, "CHUNK_BYTES", 1 << 16)
    y = layers.mean(layers.gaussian_noise(gd.data("x", [None]), 1.0))
    mc_predict(exe, program, {"x": [1]}, y, 1)
    tracemalloc.start()
    mc_predict(exe, program, {"x": np.ones(1 << 12)}, y, 1 << 8)  # 4 MB a value, all at once.
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20


@pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)
def test_a_feed_that_is_too_large_for_one_run_gives_the_same_samples(program, build, monkeypatch):
    monkeypatch.setattr(monte_carlo, "CHUNK_BYTES", 100)
    y, feed = build(gd.data("x", [None, 3], "float64")), {"x": batch(11)["x"][:, :3]}
    assert_samples_are_the_runs(gd.Executor(jit=False), program, feed, y, 3, [None])


@on_every_device
@pytest.mark.parametrize("is_transposed_first", [False, True])
def test_rows_keep_their_masks_on_any_axis(exe, program, is_transposed_first, monkeypatch):
    monkeypatch.setattr(monte_carlo, "CHUNK_BYTES", 400)
    h = layers.concrete_dropout(layers.fc(gd.data("x", [None, 20], "float64"), 7), 0.3)
    y = layers.dropout(h.T, 0.5) if is_transposed_first else layers.dropout(h, 0.5).T
    assert_samples_are_the_runs(exe, program, {"x": batch(17)["x"]}, y, 3)


def test_attention_and_batch_norm_run_by_rows_too(program, monkeypatch):
    monkeypatch.setattr(monte_carlo, "CHUNK_BYTES", 4000)
    h = layers.batch_norm(gd.data("x", [None, 5, 4], "float64"))
    y = gd.nets.scaled_dot_product_attention(h, h, h, num_heads=2, dropout_rate=0.3)
    feed = {"x": batch(23)["x"].reshape(23, 5, 4)}
    assert Cut.of(program.clone(keep_dropout=True), [y.name], None)
    assert_samples_are_the_runs(gd.Executor(), program, feed, y, 2, [None])


def test_memory_does_not_grow_with_the_rows(exe, program, monkeypatch, capsys):
    monkeypatch.setattr(monte_carlo, "CHUNK_BYTES", 1 << 17)
    y = layers.fc(layers.dropout(layers.fc(gd.data("x", [None, 1]), 1024), 0.5), 1)
    feed = {"x": np.ones((2000, 1))}  # 8 MB in the hidden layer.
    mc_predict(exe, program, {"x": feed["x"][:100]}, y, 1)
    monkeypatch.setitem(monte_carlo._BAR, "delay", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tracemalloc.start()
    mc_predict(exe, program, feed, y, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 << 20
    assert "sampling: 100%" in capsys.readouterr().err
    mc_predict(exe, program, {"x": feed["x"][:100]}, y, 1, progress=False)
    assert not capsys.readouterr().err


def test_it_follows_new_weights_and_a_new_seed(exe):
    program, feed = classifier(gd.optimizer.SGD(0.5), dtype="float64"), batch()
    for seed in (1, 1, 2):
        program.seed = seed
        assert_samples_are_the_runs(exe, program, feed, "loss")
        exe.run(program, feed)


def test_an_optimized_and_saved_model_gives_the_same_samples(tmp_path):
    program, exe = classifier(), gd.Executor()
    gd.save(gd.optimize_for_inference(program, ["logits"], keep_dropout=True), tmp_path / "model")
    loaded, feed = gd.load(tmp_path / "model"), {"x": batch()["x"]}
    runs = [exe.run(loaded, feed)[0] for _ in range(3)]
    for source in (program, loaded):
        samples = mc_predict(exe, source, feed, "logits", 3).samples
        np.testing.assert_allclose(samples, runs, atol=1e-5)


def test_threads_get_the_same_samples():
    program, exe = classifier(), gd.Executor()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: mc_predict(exe, program, batch(), "logits", 9), range(8)))
    assert len({result.samples.tobytes() for result in results}) == 1


def test_no_spread_is_an_error(program):
    x, feed, exe = gd.data("x", [None]), {"x": [1.0]}, gd.Executor()
    y = layers.dropout(x, 0.5)
    for source, fetch in [(program, x * 2), (gd.optimize_for_inference(program, [y]), y)]:
        with pytest.raises(ValueError, match="no dropout comes before.*keep_dropout=True"):
            mc_predict(exe, source, feed, fetch, 5)
    with pytest.raises(ValueError, match="has its own seed="):
        mc_predict(exe, program, feed, layers.dropout(x, 0.5, seed=1), 5)


def test_wrong_arguments_name_the_cause(exe):
    program, feed = classifier(), batch()
    for arguments, error, message in [
        ((program, exe, feed, "loss", 5), TypeError, "an Executor and then a Program"),
        ((exe, program, feed, "loss", 0), ValueError, "samples must be at least 1"),
        ((exe, program, feed, "loss", 5.0), TypeError, "samples must be an integer"),
        ((exe, program, feed, ["loss", "logits"], 5), ValueError, "samples one value"),
        ((exe, program, {"x": feed["x"]}, "loss", 5), ValueError, "the input 'y'"),
        ((exe, program, feed | {"y": [1]}, "loss", 5), ValueError, "16 and 1|1 and 16"),
        ((exe, program, feed | {"y": feed["y"] + 9}, "loss", 5), ValueError, "out of range"),
    ]:
        with pytest.raises(error, match=message):
            mc_predict(*arguments)


def test_the_export_has_the_same_mean_and_spread_in_onnx_runtime(tmp_path):
    model = gd.optimize_for_inference(classifier(), ["logits"], keep_dropout=True)
    run, feed = onnx_runner(model, tmp_path / "model.onnx"), batch(1)
    theirs = np.array([run(feed)[0] for _ in range(2000)])
    ours = mc_predict(gd.Executor(), model, feed, "logits", 50_000)
    assert (np.abs(theirs.mean(axis=0) - ours.mean) < 5.5 * ours.std / 2000**0.5).all()
    np.testing.assert_allclose(theirs.std(axis=0), ours.std, rtol=0.12)
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert "seed" not in {attribute.name for node in nodes for attribute in node.attribute}


def test_exported_masks_are_independent_between_ops_and_runs(program, tmp_path):
    """ONNX Runtime's own Dropout operator fails this."""
    x = gd.data("x", [16])
    layers.dropout(x, 0.5), layers.dropout(x, 0.5)
    run = onnx_runner(program.clone(keep_dropout=True), tmp_path / "model.onnx")
    pairs_of_runs = np.reshape([run({"x": np.ones(16, "float32")}) for _ in range(4000)], (-1, 64))
    np.testing.assert_allclose(pairs_of_runs.mean(axis=0), 0.5, atol=0.07)
    np.testing.assert_allclose(np.corrcoef(pairs_of_runs.T), np.eye(64), atol=0.15)


def test_the_example_ends_with_calibrated_intervals(tmp_path):
    output = run_example("uncertainty.py", folder=tmp_path)
    _, error, bare, calibrated, quiet, noisy = map(float, re.findall(r"\d+\.\d+", output))
    assert error < 0.06
    assert bare < 75 < 87 < calibrated < 93
    assert noisy > 2 * quiet
    assert (tmp_path / "out" / "uncertainty.png").read_bytes().startswith(b"\x89PNG")


def test_all_samples_come_from_one_steps_weights(program, monkeypatch):
    w = gd.parameter("w", 1.0)
    y = gd.layers.dropout(gd.data("x", [None]), 0.0) * w
    gd.optimizer.SGD(1.0).minimize(-w)
    exe, chunks = gd.Executor(), gd.uncertainty.monte_carlo._Sampler.chunks

    def with_a_step_between(*arguments):
        for chunk in chunks(*arguments):
            yield chunk
            if program.state.iteration == 0:  # As another thread might.
                exe.run(program, fetch_list=[])

    monkeypatch.setattr(gd.uncertainty.monte_carlo._Sampler, "chunks", with_a_step_between)
    assert gd.mc_predict(exe, program, {"x": [1]}, y, 3, chunk_size=1).samples.tolist() == [[2]] * 3

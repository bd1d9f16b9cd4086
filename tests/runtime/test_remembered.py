"""What the disk cache gives back is what would have been worked out, and weights are held once."""

import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from support import run_python

import graphdrop as gd
from graphdrop import layers, storage
from graphdrop.base.errors import OutOfRangeError
from graphdrop.devices import compiled, memo
from graphdrop.devices.cpu.device import CpuPlan
from graphdrop.onnx import loading
from graphdrop.runtime import recall

FEED = {"ids": np.arange(12).reshape(3, 4)}


@pytest.fixture(autouse=True)
def keeps_small_plans(monkeypatch):
    monkeypatch.setattr(recall, "_FEWEST_PRIMITIVES", 0)
    monkeypatch.setattr(memo, "_release", lambda: "one that no edit ends")


@pytest.fixture
def no_more_work(monkeypatch):
    def forbid():
        for owner, name in [
            (storage, "read_program"),
            (loading, "_imported"),
            (recall, "lower"),
            (compiled, "make_plan"),
            (CpuPlan, "call"),
        ]:
            monkeypatch.setattr(owner, name, None)

    return forbid


def model(shift=1.0, activation=layers.tanh, seed=0):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        h = layers.embedding(gd.data("ids", ["n", "t"], "int64"), [12, 200])
        h = layers.dropout(layers.multi_head_attention(h, num_heads=2, name="seen"), 0.5)
        h = activation(layers.fc(h, 99, 2) + gd.constant(np.arange(99, dtype="float32") * shift))
        program.outputs = layers.mean(h * h, name="loss")
    return program


def plain(program, feed=FEED):
    return gd.Executor(jit=False).run(program, feed)


def test_a_saved_model_runs_again_with_no_parsing_or_planning(tmp_path, no_more_work):
    gd.save(program := model(0.01), tmp_path / "model")
    first = gd.load(tmp_path / "model")
    losses = [gd.Executor().run(first, FEED) for _ in range(3)]
    no_more_work()
    second = gd.load(tmp_path / "model")
    assert [gd.Executor().run(second, FEED) for _ in range(3)] == losses
    assert str(second) == str(program)
    with pytest.raises(OutOfRangeError, match="index 12 .*\n.*line .* of .*model"):
        gd.Executor().run(second, {"ids": FEED["ids"] + 1})


def test_a_remembered_plan_takes_other_sizes_seeds_and_weights():
    for seed, feed in enumerate([FEED, FEED, {"ids": [[3] * 9]}]):
        ours, reference = (model(0.02, seed=seed) for _ in range(2))
        np.testing.assert_allclose(gd.Executor().run(ours, feed), plain(reference, feed), 1e-5)


def test_a_constant_and_a_users_formula_are_part_of_the_key():
    def defined(function):
        @gd.op
        def bend(x):
            return function(x)

        return bend

    for shift, function in [(0, None), (1, None), (0, layers.relu), (0, layers.exp)]:
        program = model(shift, defined(function) if function else layers.tanh).clone(for_test=True)
        np.testing.assert_allclose(gd.Executor().run(program, FEED), plain(program), 1e-5)


@pytest.mark.parametrize("is_external", [False, True])
def test_an_onnx_file_is_imported_once_for_the_same_contents(tmp_path, is_external, no_more_work):
    def written(program):
        gd.onnx.save(gd.optimize_for_inference(program), path)
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=is_external, location="data")
        return plain(program.clone(for_test=True))

    path = tmp_path / "model.onnx"
    for seed in (0, 1):
        expected, first = written(model(0.01, seed=seed)), gd.onnx.load(path)
        np.testing.assert_allclose(gd.Executor().run(first, FEED), expected, 1e-5)
    gd.onnx.save(first, tmp_path / "first.onnx")
    no_more_work()
    second = gd.onnx.load(path)
    path.write_bytes(b"")
    np.testing.assert_allclose(gd.Executor().run(second, FEED), expected, 1e-5)
    assert second.seed != first.seed
    gd.onnx.save(second, tmp_path / "second.onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()


def test_a_new_process_needs_no_onnx_for_a_file_that_it_knows(tmp_path):
    gd.onnx.save(model(), tmp_path / "model.onnx")
    code = f"""
import sys, graphdrop as gd
print(len(gd.onnx.load({str(tmp_path / "model.onnx")!r}).ops), "onnx" in sys.modules)"""
    (count, cold), (again, warm) = (run_python(code).split() for _ in range(2))
    assert (again, cold, warm) == (count, "True", "False")


@pytest.mark.parametrize("flipped", [False, True])
def test_a_loaded_model_holds_its_weights_once_and_still_gives_them_back(tmp_path, flipped):
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((301, 301), "float32") / 17 for i in range(12)}
    with gd.program_guard(gd.Program(is_test=True)) as program:
        h = gd.data("x", [None, 301])
        for name, value in weights.items():
            h = layers.matmul(h, gd.parameter(name, value), transpose_y=flipped)
    gd.save(program, path := tmp_path / "model")
    feed, executor, size = {"x": np.ones((2, 301))}, gd.Executor(), path.stat().st_size
    expected = executor.run(program, feed)
    tracemalloc.start()
    loaded = gd.load(path)
    path.write_bytes(b"")
    found = executor.run(loaded, feed)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.6 * size
    np.testing.assert_array_equal(found, expected)
    gd.save(loaded, path)
    for name, value in weights.items():
        np.testing.assert_array_equal([loaded.state[name], gd.load(path).state[name]], [value] * 2)
    loaded.state["w0"] = 2 * weights["w0"]
    np.testing.assert_array_equal(executor.run(loaded, feed)[0], 2 * expected[0])
    np.testing.assert_allclose(plain(loaded, feed)[0], 2 * expected[0], atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_weights_packed_into_one_block_are_never_all_held_twice(tmp_path):
    with gd.program_guard(gd.Program(is_test=True)) as program:
        h = gd.data("x", [None, 512])
        for i in range(64):
            h = layers.matmul(h, gd.parameter(f"w{i}", np.roll(np.eye(512, dtype="f4"), 1, 1)))
    gd.save(program, path := tmp_path / "model")
    code = f"""
import numpy as np, graphdrop as gd
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
model, x = gd.load({str(path)!r}), np.arange(1024.0).reshape(2, 512)
before, (y,) = peak(), gd.Executor().run(model, {{"x": x}})
print(np.array_equal(y, np.roll(x, 64, 1)), peak() - before)
"""
    run_python(code)  # Compiling takes memory too.
    is_right, growth = run_python(code).split()
    assert is_right == "True"
    assert int(growth) < 0.5 * path.stat().st_size

import os
import threading
import time

import numpy as np
import pytest
from support import assert_same_state, batch, classifier, run_python

import graphdrop as gd
from graphdrop import layers
from graphdrop.devices.cpu import jit


def trained(executor, steps=3, size=16):
    program = classifier(gd.optimizer.Adam(0.01))
    for seed in range(steps):
        executor.run(program, batch(size, seed))
    return program


@pytest.mark.parametrize("label", [5, -1, 2**40])
def test_a_label_out_of_range_is_named_and_changes_nothing(exe, label):
    program, feed = trained(exe), batch()
    before = program.state.snapshot()
    feed["y"][3] = label
    with pytest.raises(ValueError, match=rf"label {label} at \[3\] in 'y'.*0 to 4\n.*support.py:"):
        exe.run(program, feed)
    assert_same_state(program.state.snapshot(), before)


def test_an_index_out_of_range_is_never_read(exe, program):
    layers.gather(gd.data("table", [None, 4]), gd.data("i", [None], "int64"))
    for rows, index in [(3, 2**45), (0, 0)]:
        with pytest.raises(ValueError, match=f"index {index} at"):
            exe.run(program, {"table": np.ones((rows, 4)), "i": [index]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(20)}, r"'x'.* is f32\[n0,20\], but was fed f32\[20\]"),
        ({"x": np.ones((16, 21))}, r"'x'.* is f32\[n0,20\], but was fed f32\[16,21\]"),
        ({"x": [[1], [1, 2]]}, "'x'.*is no array"),
        ({"x": np.full((16, 20), 1e300)}, "'x'.*too large for float32"),
        ({"y": np.full(16, 0.5)}, r"'y'.* is i64\[n1\], but was fed f64\[16\]"),
        ({"y": np.zeros(15, int)}, "labels do not match the predictions: 15 and 16"),
        ({"y": None}, r"'y'.*the feed has only \['x'\]"),
        ({"y": None, "why": 1}, r"no input named 'why'; expected one of \['x', 'y'\]"),
    ],
)
def test_a_bad_feed_is_refused_by_name(exe, change, message):
    program = classifier(gd.optimizer.SGD(0.1))
    feed = {name: value for name, value in (batch() | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        exe.run(program, feed)
    assert program.state.iteration == 0


def test_feeds_of_any_layout_give_the_same_result(exe):
    program, feed = classifier().clone(for_test=True), batch()
    x, y = feed["x"], feed["y"]
    unaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for same in (
        x.tolist(),
        x.astype(">f4"),
        x.astype("float64"),
        x.T.copy().T,
        unaligned,
        strided,
    ):
        assert exe.run(program, {"x": same, "y": y[:, None].astype("uint8")}) == exe.run(
            program, feed
        )


def test_a_run_asks_only_for_the_feeds_it_needs(exe):
    program = classifier(gd.optimizer.SGD(0.1))
    assert exe.run(program.clone(for_test=True), {"x": batch()["x"]}, ["logits"])[0].shape == (
        16,
        5,
    )
    with pytest.raises(ValueError, match="'y'"):
        exe.run(program, {"x": batch()["x"]}, ["logits"])


def test_compile_takes_feeds_in_order_or_by_name(exe):
    program, feed = classifier().clone(for_test=True), batch()
    loss = exe.compile(program)
    assert (
        loss(feed["x"], feed["y"])
        == loss(**feed)
        == loss(feed["x"], y=feed["y"])
        == exe.run(program, feed)
    )
    with pytest.raises(TypeError, match="expected one feed for each of"):
        loss(feed["x"], x=feed["x"])


def test_fetches_see_the_state_before_the_update(exe):
    program = classifier(gd.optimizer.SGD(0.1))
    before = program.state["logits.b"]
    np.testing.assert_array_equal(exe.run(program, batch(), ["logits.b"])[0], before)
    assert not np.array_equal(program.state["logits.b"], before)


@pytest.mark.parametrize("size", [3, 100_000])
def test_results_alias_nothing(exe, program, size):
    x = gd.data("x", [None])
    fetches = [x, layers.identity(x), doubled := x * 2, doubled, gd.parameter("w", np.ones(size))]
    feed = np.ones(size, "float32")
    first = exe.run(program, {"x": feed}, fetches)
    kept = first[2][1:]
    for i, result in enumerate(first):
        assert not any(np.shares_memory(result, other) for other in [feed, *first[:i]])
    first[-1][:] = 5
    del first, result
    for _ in range(5):
        *_, weight = exe.run(program, {"x": feed * 7}, fetches)
    assert (set(kept), set(weight)) == ({2}, {1})


def test_a_program_can_grow_after_it_has_run(exe):
    program = classifier()
    exe.run(program, batch())
    gd.optimizer.Adam(0.01).minimize(program.var("loss"))
    losses = [exe.run(program, batch(64, seed))[0] for seed in range(60)]
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])


def test_setting_the_iteration_back_replays_the_masks(exe):
    program = classifier()
    losses = [exe.run(program, batch()) for _ in range(3)]
    program.state.iteration = 1
    assert exe.run(program, batch()) == losses[1] != losses[2]


def test_the_thread_count_changes_no_bit():
    one, *others = (trained(gd.Executor(threads=n), size=9001).state.snapshot() for n in (1, 2, 5))
    for other in others:
        assert_same_state(other, one)


def test_many_batch_sizes_compile_a_handful_of_kernels(monkeypatch):
    program, sources, load = classifier(gd.optimizer.Adam()), set(), jit.load
    gd.Executor().run(program, batch())
    monkeypatch.setattr(
        jit, "load", lambda source, target: sources.add(source) or load(source, target)
    )
    for size in range(1, 300):
        gd.Executor().run(program, batch(size))
    assert len(sources) <= 3


def test_threads_can_share_a_test_program():
    predict = gd.Executor().compile(classifier().clone(for_test=True), ["logits"])
    inputs = [batch(4000 + i)["x"] for i in range(4)]
    expected, matches = [predict(x)[0] for x in inputs], []

    def work(i):
        matches.extend(np.array_equal(predict(inputs[i])[0], expected[i]) for _ in range(30))

    threads = [threading.Thread(target=work, args=[i]) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert matches == [True] * 120


def test_helper_threads_go_to_sleep():
    trained(gd.Executor(threads=4), size=9001)
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


def test_a_damaged_kernel_cache_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GRAPHDROP_CACHE_DIR", str(tmp_path))
    code = """
import graphdrop as gd
from graphdrop.devices.cpu import jit
compile_object, compiled = jit.compile_object, []
jit.compile_object = lambda *arguments: compiled.append(1) or compile_object(*arguments)
program = gd.parse("input %x: f32[n]\\n%y = abs(%x)")
print(*gd.Executor().run(program, {"x": [-2]})[0], len(compiled))
"""
    assert [run_python(code), run_python(code)] == ["2.0 2\n", "2.0 0\n"]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-99] + bytes(range(99)))
    assert run_python(code) == "2.0 2\n"


def test_wrong_executor_arguments():
    with pytest.raises(ValueError, match="'tpu'"):
        gd.Executor("tpu")
    with pytest.raises(ValueError, match="threads must be at least 1"):
        gd.Executor(threads=0)

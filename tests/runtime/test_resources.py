"""How many threads and how much memory an executor takes."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
from support import batch, classifier, run_python

import graphdrop as gd
from graphdrop import layers
from graphdrop.devices import compiled
from graphdrop.runtime import feeds

THREADS = "import graphdrop as gd; print(gd.Executor().device.threads)"


@pytest.mark.parametrize(("limit", "most"), [("1", 1), ("1,4", 1), ("4096", 4096), ("", 4096)])
def test_threads_follow_omp_num_threads(monkeypatch, limit, most):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert gd.Executor().device.threads == min(most, len(os.sched_getaffinity(0)))


def test_threads_follow_the_cpu_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert run_python(pin + THREADS) == "1\n"


def growth(work, turns):
    """The bytes that stay allocated after `work(turn)` for each of `turns`."""
    tracemalloc.start()
    try:
        for turn in turns:
            work(turn)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_long_training_run_does_not_grow():
    program, executor, feed = classifier(gd.optimizer.Adam()), gd.Executor(), batch()
    executor.run(program, feed)
    assert growth(lambda _: executor.run(program, feed), range(3000)) < 10_000


def test_ever_new_sizes_and_fetches_keep_a_bounded_number_of_plans(program, monkeypatch):
    # Tracing is slow, so the limits, the sizes tried and the bytes allowed all shrink alike.
    monkeypatch.setattr(feeds, "_SHAPES_KEPT", feeds._SHAPES_KEPT // 8)
    monkeypatch.setattr(compiled, "_BINDINGS_KEPT", compiled._BINDINGS_KEPT // 8)
    x = gd.data("x", [None])
    fetches, executor = [layers.relu(x) for _ in range(100)], gd.Executor()
    for y in fetches:
        executor.run(program, {"x": [1]}, [y])
    assert len(program.plans) <= 32
    run = executor.compile(program, fetches[:1])
    # Each size that is remembered takes a kilobyte, and its table of arguments several more.
    assert growth(lambda n: run(np.ones(n)), range(6000 // 8)) < 3_000_000 // 8


def test_threads_with_small_stacks_can_run_kernels():
    code = """
import threading, numpy as np, graphdrop as gd
program = gd.parse("input %a: f64[m,k]\\n%b = matmul(%a, %a, transpose_x=True)\\n%c = softmax(%b)")
run, a = gd.Executor(threads=1).compile(program), np.ones((600, 500))
run(a)
threading.stack_size(128 << 10)
threading.Thread(target=lambda: print(run(a)[0][0, 0])).start()
"""
    assert run_python(code) == "0.002\n"


def test_kernels_load_in_a_fragmented_address_space():
    code = """
import mmap, graphdrop as gd
run = gd.Executor(threads=1).compile(gd.parse("input %x: f32[n]\\n%y = exp(%x)\\n%z = sin(%y)"))
kept, holes = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(20_000)], []
for _ in range(40):  # Leave single free pages, 3 GiB apart.
    kept.append(mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0))
    holes.append(mmap.mmap(-1, mmap.PAGESIZE))
    kept += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(600)]
for hole in holes:
    hole.close()
print(run([0])[0].round(3))
"""
    assert run_python(code) == "[0.841]\n"


MEGABYTE = 1 << 20


@pytest.fixture
def held():
    """Gives the megabytes allocated so far, with the garbage collector switched off."""
    gc.collect()
    gc.disable()
    gd.Executor().run(classifier(), batch())  # This thread's scratch memory is there for good.
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] / MEGABYTE
    tracemalloc.stop()
    gc.enable()


def wide(dtype="float32", optimizer=gd.optimizer.Adam, width=1024):
    """By default, two weights of a million elements, and a constant of as many."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = layers.fc(gd.data("x", [None, 1024], dtype), width, act="relu", name="hidden")
        h = layers.dropout(h @ gd.constant(np.eye(width), dtype), 0.5)
        y = layers.fc(h, width, name="y")
        loss = layers.mean(y * y, name="loss")
        if optimizer:
            optimizer().minimize(loss)
    return program


ROWS = {"x": np.ones((4, 1024), "float32")}


def through_onnx(program, folder):
    gd.onnx.save(gd.optimize_for_inference(program, ["y"]), folder / "model.onnx")
    return gd.onnx.load(folder / "model.onnx")


def through_a_file(program, folder):
    gd.save(program, folder / "model")
    return gd.load(folder / "model")


USES = {
    "run": lambda exe, p, _: exe.run(p, ROWS),
    "compile": lambda exe, p, _: exe.compile(p)(**ROWS),
    "fit": lambda exe, p, _: gd.fit(exe, p, ROWS, validation=ROWS, patience=1),
    "sample": lambda exe, p, _: gd.mc_predict(exe, p, ROWS, "y", 3),
    "optimize": lambda exe, p, _: exe.run(gd.optimize_for_inference(p), ROWS),
    "onnx": lambda exe, p, folder: exe.run(through_onnx(p, folder), ROWS),
    "load": lambda exe, p, folder: exe.run(through_a_file(p, folder), ROWS),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("exe", ["jit", "nodes"], indirect=True)  # `held` sees host memory.
def test_a_dropped_program_frees_its_arrays_at_once(use, exe, request, tmp_path):
    def trial():
        program = wide()
        loss = program.var("loss")  # As in most scripts, a value outlasts its program.
        USES[use](exe, program, tmp_path)
        assert held() - before > 28
        del program
        return loss.name

    USES[use](exe, wide(), tmp_path)  # Imports and compiled code stay.
    held = request.getfixturevalue("held")
    before = held()
    trial()
    assert held() - before < 1


def test_a_value_keeps_its_whole_program(exe):
    loss, twin = wide(width=16).var("loss"), wide(width=16)
    op = loss.producer
    assert loss.program.var("loss") is loss
    assert op in loss.program.ops
    assert str(loss.program) == str(twin)
    gd.verify(loss.program)
    for _ in range(2):
        np.testing.assert_equal(exe.run(loss.program, ROWS, [loss]), exe.run(twin, ROWS))


def test_an_op_or_a_compiled_callable_keeps_its_program(exe):
    op, step = wide(width=16).ops[0], exe.compile(wide(width=16))
    assert op.outputs[0].producer is op
    assert step(**ROWS)[0] > step(**ROWS)[0]


def test_programs_that_only_their_values_hold_do_not_pile_up(held):
    for _ in range(6):
        assert len(wide().var("loss").program.state) == 13
    assert held() < 40


def chain(depth=12):
    """Its activations take 4 KiB a row each, and it has next to no weights."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        h, taps = gd.data("x", [None, 1024]) * gd.parameter("w", np.ones(1024, "float32")), []
        for _ in range(depth):
            h = layers.tanh(h[:, ::-1])
            taps.append(layers.mean(h))
        gd.optimizer.SGD(0.1).minimize(taps[-1])
    return program, taps


def test_fetch_lists_share_their_scratch_memory(held):
    (program, taps), exe, feed = chain(), gd.Executor(), {"x": np.ones((256, 1024), "float32")}
    for _ in range(2):
        exe.run(program, feed, taps[:1])
    one = held()
    assert one > 12
    for tap in taps[:6] * 2:
        exe.run(program, feed, [tap])
    assert held() < 1.5 * one


@pytest.mark.parametrize(("large_runs", "small_runs"), [(1, 0), (3, 16)])
def test_a_large_batchs_memory_is_given_back(large_runs, small_runs, held):
    (program, taps), exe = chain(), gd.Executor()
    fetches = [taps[0].producer.inputs[0]]
    for _ in range(20):
        exe.run(program, ROWS, fetches)
    before = held()
    for _ in range(large_runs):
        exe.run(program, {"x": np.ones((4096, 1024), "float32")}, fetches)
    for _ in range(small_runs):
        exe.run(program, ROWS, fetches)
    assert held() - before < 1


def test_plans_keep_no_weights_of_their_own(held):
    """Neither the float32 copies of float16 ones, nor any that were assigned over."""
    program, exe = wide("float16", optimizer=None).clone(for_test=True), gd.Executor()
    outputs = [program.var("y") + i for i in range(6)]
    exe.run(program, ROWS, outputs[:1])
    one = held()
    for assigns in (False, True):
        for y in outputs:
            program.state.update(dict(program.state) if assigns else {})
            exe.run(program, ROWS, [y])
        assert held() - one < 3


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: y[::2][1:], memoryview, np.from_dlpack, lambda y: y.flat]
)
def test_no_run_writes_over_a_result_that_is_still_held(keep, program):
    gd.data("x", [None]) * 2
    run = gd.Executor().compile(program)
    kept = [keep(run(np.full(10_000, i, "float32"))[0]) for i in range(40)]
    assert [set(np.asarray(y).tolist()) for y in kept] == [{2.0 * i} for i in range(40)]


def test_a_result_that_was_let_go_is_used_again(program):
    gd.data("x", [None]) * 2
    run, x = gd.Executor().compile(program), np.ones(100_000, "float32")
    others = []
    for _ in range(20):
        others.append((run(x)[0].ctypes.data, np.empty_like(x)))
    assert len({address for address, _ in others[1:]}) <= 3

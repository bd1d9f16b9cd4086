"""Threads, signals, `fork`, `spawn` and exit, in real processes."""

import copy
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers
from graphdrop.devices.cpu import device as cpu

# Each step adds one to both halves, so at a whole step every element equals the iteration.
PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import graphdrop as gd

def counter(size):
    with gd.program_guard(gd.Program(seed=0)) as program:
        a, b = gd.parameter("a", np.zeros(size)), gd.parameter("b", np.zeros(size + 1))
        gd.optimizer.SGD(1.0).minimize(-gd.layers.reduce_sum(a) - gd.layers.reduce_sum(b))
    return program

def is_whole(state):
    return all((state[name] == state.iteration).all() for name in "ab")

def train_for_ever(step):
    while True:
        step()
"""


def run_script(folder, code, *arguments):
    (path := folder / "script.py").write_text(PRELUDE + code)
    command = [sys.executable, path, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def counter():
    exec(PRELUDE, names := {})
    return names["counter"]


def test_training_threads_take_turns(exe):
    shared, alone, feed = classifier(gd.optimizer.Adam()), classifier(gd.optimizer.Adam()), batch()
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda _: exe.run(shared, feed)[0].item(), range(60)))
    assert sorted(losses) == sorted(exe.run(alone, feed)[0].item() for _ in range(60))
    assert_same_state(shared.state.snapshot(), alone.state.snapshot())


def test_threads_can_be_the_first_to_run_a_program(exe):
    reference, shared = (classifier().clone(for_test=True) for _ in range(2))
    feeds = [batch(1 + 97 * (i % 7), i) for i in range(80)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: exe.run(shared, feed, ["logits"]), feeds))
    np.testing.assert_equal(results, [exe.run(reference, feed, ["logits"]) for feed in feeds])


@pytest.mark.parametrize("jit", [True, False])
def test_a_test_clone_never_reads_half_a_step(counter, jit):
    program, done = counter(200_000), threading.Event()
    step = gd.Executor(threads=1).compile(program)
    read = gd.Executor(jit=jit, threads=1).compile(program.clone(for_test=True), ["a", "b"])

    def train():
        while not done.is_set():
            step()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(train)
        try:
            while program.state.iteration < 300:
                values = np.concatenate(read())
                assert values.min() == values.max()
        finally:
            done.set()


def test_a_signal_finds_the_state_at_a_whole_step(tmp_path):
    code = """
signal.signal(signal.SIGALRM, signal.default_int_handler)  # Ctrl-C, at a time of our choosing.
rng = np.random.default_rng(0)
for jit, size in [(True, 1), (True, 1_000_000), (False, 1)]:
    program, whole = counter(size), 0
    step = gd.Executor(jit=jit, threads=2).compile(program)
    step()
    gc.collect()  # Python swallows an interrupt that lands in a finalizer of the last program.
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            train_for_ever(step)
        except KeyboardInterrupt:
            whole += is_whole(program.state)
    print(whole)
"""
    assert run_script(tmp_path, code) == ["200"] * 3


def test_a_child_forked_while_threads_train_and_compile_can_train(tmp_path):
    code = """
program, executor = counter(1_000_000), gd.Executor(threads=2)
step = executor.compile(program)
step()

def compile_for_ever():
    for i in range(10**9):
        fresh = gd.parse(f"input %x: f32[]\\n%y = scale(%x, scale={i + 2})")
        executor.run(fresh, {"x": 1})

threading.Thread(target=train_for_ever, args=[step], daemon=True).start()
threading.Thread(target=compile_for_ever, daemon=True).start()
for i in range(6):
    if not (child := os.fork()):
        signal.alarm(20)  # A child that hangs must not outlive the test.
        step()
        executor.run(new := counter(i + 1))
        os._exit(not (is_whole(program.state) and is_whole(new.state)))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run_script(tmp_path, code) == ["0"] * 6


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_program_can_be_sent_to_another_process_and_back(tmp_path, method):
    code = """
import multiprocessing

def trained(executor, program, fetch):
    return program, executor.run(program, fetch_list=[fetch])[0]

if __name__ == "__main__":
    program, executor = counter(3), gd.Executor()
    executor.run(program)
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        returned, before = pool.apply(trained, (executor, program, program.var("a")))
    print(program.state.iteration, returned.state.iteration, is_whole(returned.state), *before)
"""
    assert run_script(tmp_path, code, method) == ["1", "2", "True", "1.0", "1.0", "1.0"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_program_trains_alike_and_apart(duplicate):
    program, executor = classifier(gd.optimizer.Adam()), gd.Executor(jit=False)
    executor.run(program, batch())
    twin = duplicate(program)
    loss = executor.run(twin, batch())
    assert program.state.iteration == 1
    assert executor.run(program, batch()) == loss
    assert_same_state(twin.state.snapshot(), program.state.snapshot())


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("threading.Thread(target=train_for_ever, args=[step], daemon=True).start(); step()", 0),
        ("threading.Timer(0.05, os.kill, [os.getpid(), 2]).start(); train_for_ever(step)", -2),
    ],
    ids=["idle", "busy", "ctrl-c"],
)
def test_the_interpreter_exits_by_itself(ending, status):
    code = f"""{PRELUDE}
signal.signal(signal.SIGINT, signal.default_int_handler)
step = gd.Executor(threads=4).compile(counter(1_000_000))
step()
signal.alarm(20)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == status != -signal.SIGALRM, done.stderr


@pytest.mark.parametrize("length", [1500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_chain_deeper_than_the_stack_builds_differentiates_prints_and_runs(length, program, exe):
    y = x = gd.data("x", [None], "float64")
    expected = start = np.array([0.5, 1, 2])
    slope = np.ones(3)
    for _ in range(length // 2):
        y = layers.sin(layers.scale(y, 1.001))
        expected, slope = np.sin(expected * 1.001), slope * np.cos(expected * 1.001) * 1.001
    program.outputs = [y, *gd.gradients(y, x)]
    parsed = gd.parse(str(program))
    assert len(parsed.ops) == len(program.ops) > 2 * length
    np.testing.assert_allclose(exe.run(parsed, {"x": start}), [expected, slope], rtol=1e-8)


@pytest.fixture
def long_step(monkeypatch):
    """A step that pauses after each kernel, and a way to act at its third pause."""
    monkeypatch.setattr(cpu, "_WORK_BETWEEN_PAUSES", 1)
    run, actions = cpu._Table.run, []

    def run_and_act(table, *then):
        passed = run(table, *then)
        if actions:
            actions.pop()()
        return passed

    monkeypatch.setattr(cpu._Table, "run", run_and_act)
    return lambda action: actions.extend([action, int, int])


def regression():
    """It has no range check, which would hold back the first write."""
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = layers.fc(layers.fc(gd.data("x", [None, 20]), 30, act="tanh", name="first"), 30)
        gd.optimizer.Adam().minimize(layers.mean(layers.fc(layers.dropout(h, 0.5), 3) ** 2))
    return program


def test_ctrl_c_stops_a_long_step_between_kernels_and_nothing_changes(long_step):
    program, twin, exe, feed = regression(), regression(), gd.Executor(), {"x": batch()["x"]}
    long_step(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        exe.run(program, feed)
    assert_same_state(program.state.snapshot(), twin.state.snapshot())
    assert exe.run(program, feed) == exe.run(twin, feed)


def test_a_handler_may_run_programs_and_assign_weights_in_the_middle_of_a_step(long_step):
    program, twin, exe, feed = regression(), regression(), gd.Executor(), {"x": batch()["x"]}
    halves = {"first.w": np.full((20, 30), 0.5, "float32")}
    for action, alike in [
        (lambda: exe.run(program.clone(for_test=True), {"x": batch(9, 1)["x"]}), int),
        (lambda: program.state.update(halves), lambda: twin.state.update(halves)),
    ]:
        alike()
        expected = exe.run(twin, feed)
        long_step(action)
        assert exe.run(program, feed) == expected
        assert_same_state(program.state.snapshot(), twin.state.snapshot())

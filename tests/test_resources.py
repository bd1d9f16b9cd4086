"""How many threads and how much memory an executor takes."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
from support import batch, classifier, run_python

import graphdrop as gd
from graphdrop import layers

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


def test_ever_new_sizes_and_fetches_keep_a_bounded_number_of_plans(program):
    x = gd.data("x", [None])
    fetches, executor = [layers.relu(x) for _ in range(100)], gd.Executor()
    for y in fetches:
        executor.run(program, {"x": [1]}, [y])
    assert len(program.cache) <= 32
    run = executor.compile(program, fetches[:1])
    # Each size that is remembered takes a kilobyte, and its table of arguments several more.
    assert growth(lambda n: run(np.ones(n)), range(6000)) < 3_000_000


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

import gc
import os
import shutil
import sys
import tempfile

import pytest
import threadpoolctl
from executors import ON_CPU, ON_GPU

import graphdrop as gd
from graphdrop.ir.registry import REGISTRY

# It needs PyTorch, so it runs only when named. As "torch" it would shadow a missing package.
collect_ignore = ["pytorch"]

# Tests neither read nor fill the user's kernel cache. Workers and subprocesses inherit this one.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="graphdrop-tests-")
    os.environ["GRAPHDROP_CACHE_DIR"] = _cache.name

# At the default of 700, the collector walks the same live graphs again and again.
gc.set_threshold(50_000)
# No test cuts the power, so none waits for the disk. A closed descriptor is still an error.
os.fsync = os.fstat
# There are more ranks than idle cores, so one that waits should sleep rather than spin.
os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-gpu", action="store_true", help="run the tests marked gpu on the emulator"
    )
    parser.addoption(
        "--require-gpu", action="store_true", help="stop without a GPU, and fail a test that skips"
    )


def pytest_sessionstart(session):
    if session.config.getoption("--require-gpu") and not session.config.getoption("--emulate-gpu"):
        try:
            gd.Executor("gpu")
        except (ImportError, RuntimeError) as error:
            pytest.exit(f"no GPU: {error}", pytest.ExitCode.TESTS_FAILED)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (
        report.skipped
        and not hasattr(report, "wasxfail")
        and item.config.getoption("--require-gpu")
    ):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


def pytest_collection_finish():
    # Workers already fill the cores, where BLAS's threads would only spin, waiting for each other.
    threadpoolctl.threadpool_limits(1, "blas")


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """What has lasted until now, as modules, tests and caches do, no later collection need walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def own_op_names():
    """An op that a test defines takes the name of another file's op only until its file is done."""
    before = dict(REGISTRY)
    yield
    REGISTRY.update(before)


@pytest.fixture(autouse=True)
def program():
    """The default program, fresh and seeded for each test."""
    return gd.reset_default_program(seed=1)


@pytest.fixture(params=ON_CPU + ON_GPU)
def exe(request):
    place, _, mode = request.param.rpartition("-")
    if place:
        request.getfixturevalue(place)
    return gd.Executor("gpu" if place else "cpu", jit=mode == "jit")


@pytest.fixture
def emulated(monkeypatch):
    """The emulator's stand-in for CuPy, which `Executor("gpu")` then finds."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("emulating a GPU takes Linux and g++")
    from emulation import cupy

    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cupy.machine, "is_backward", False)
    cupy.machine.most_turns = 0
    return cupy


@pytest.fixture
def real(request):
    """CuPy, on a real GPU."""
    if request.config.getoption("--emulate-gpu"):
        return request.getfixturevalue("emulated")
    try:
        gd.Executor("gpu")
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"no GPU: {error}")
    return sys.modules["cupy"]


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    return request.getfixturevalue(request.param)

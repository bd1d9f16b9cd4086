import os
import tempfile

import pytest

import graphdrop as gd

# Tests neither read nor fill the user's kernel cache. Workers and subprocesses inherit this one.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="graphdrop-tests-")
    os.environ["GRAPHDROP_CACHE_DIR"] = _cache.name


@pytest.fixture(autouse=True)
def program():
    """The default program, fresh and seeded for each test."""
    return gd.reset_default_program(seed=1)


@pytest.fixture(params=[True, False], ids=["jit", "nodes"])
def exe(request):
    return gd.Executor(jit=request.param)

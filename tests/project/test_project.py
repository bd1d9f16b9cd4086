"""The package as it is installed, and the code in its examples and docstrings."""

import doctest
import importlib
import pkgutil
import re
import sys
import tomllib

import numpy as np
import pytest
from support import ROOT, run_example, run_python

import graphdrop


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [m.name for m in pkgutil.walk_packages(graphdrop.__path__, "graphdrop.") if m.ispkg]
    assert sorted(listed) == sorted(["graphdrop", *found])


def test_importing_loads_no_extra():
    loaded = run_python("import sys, graphdrop; print(*sys.modules)").split()
    extras = {"onnx", "networkx", "cupy", "llvmlite", "matplotlib", "torch", "sklearn"}
    assert extras.isdisjoint(loaded)


def test_a_missing_extra_names_its_install_command(monkeypatch, program):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[onnx\]"'):
        graphdrop.onnx.save(program, "model.onnx")


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(graphdrop.__path__, "graphdrop.")]
    sources = {name: importlib.util.find_spec(name).loader.get_source(name) for name in names}
    modules = [importlib.import_module(name) for name in names if ">>>" in sources[name]]
    results = [doctest.testmod(module, extraglobs={"__name__": "user"}) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0


def test_the_mnist_example_learns(tmp_path):
    output = run_example("mnist.py", "--epochs", "3", folder=tmp_path)
    before, after = output.split("After them")
    assert (before.count("= dropout("), after.count("= dropout("), after.count("= scale(")) == (
        3,
        0,
        0,
    )
    assert float(re.search(r"test error ([\d.]+)%", output)[1]) < 10
    assert output.count("agrees with the test clone") == 2


def test_the_mnist_example_takes_an_archive(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (130, 28, 28), "uint8")
    labels = np.arange(130, dtype="uint8") % 10
    np.savez(
        tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images[:7], y_test=labels[:7]
    )
    assert "on 7 digits" in run_example(
        "mnist.py", "--epochs=1", "--data=mnist.npz", folder=tmp_path
    )


def test_the_rate_example_shows_that_dropping_nearly_everything_hurts(tmp_path):
    output = run_example("choose_rate.py", "--epochs=1", "--seeds=1", folder=tmp_path)
    plain, *errors = map(float, re.findall(r"([\d.]+)%", output))
    assert len(errors) == 12
    assert plain < 20 < min(errors[-3:-1])

"""Every transform has a rule for every primitive, and says so if it has none."""

import importlib
import pkgutil

import numpy as np
import pytest
from executors import on_every_device
from support import onnx_runner

import graphdrop as gd
from graphdrop.ir.primitive import Kind, Rules, primitive
from graphdrop.ir.registry import REGISTRY

# A table exists once its module is imported. The PyTorch reader has none, and needs PyTorch.
for module in pkgutil.walk_packages(gd.__path__, "graphdrop."):
    if not module.name.startswith(("graphdrop.__main__", "graphdrop.torch.")):
        importlib.import_module(module.name)


@pytest.mark.parametrize("table", Rules.tables, ids=lambda table: table.purpose)
def test_no_primitive_lacks_a_rule(table):
    assert table.holes() == []


@pytest.fixture
def define():
    def defined(kind, **traits):
        def newcomer(x):
            return x.type

        return primitive(kind, **traits)(newcomer)

    yield defined
    REGISTRY.pop("newcomer", None)  # A test that lacks its GPU defines nothing.


@pytest.mark.parametrize(
    ("kind", "lacking"),
    [
        (Kind.ELEMENTWISE, {"the interpreter", "the CPU", "CUDA", "ONNX export"}),
        (Kind.OTHER, {"the interpreter", "the layout", "vmap", "data parallelism", "ONNX export"}),
    ],
)
def test_a_hole_is_found_and_nothing_is_guessed(kind, lacking, define, program, exe):
    newcomer = define(kind)
    assert {table.purpose for table in Rules.tables if table.holes() == [newcomer]} == lacking
    newcomer(gd.data("x", [3]))
    with pytest.raises(NotImplementedError, match="has no rule for newcomer"):
        exe.run(program, {"x": [1, 2, 3]})


@on_every_device
def test_traits_alone_make_an_elementwise_primitive_whole(define, program, exe, tmp_path):
    newcomer = define(
        Kind.ELEMENTWISE, libm="tanh", onnx="Tanh", reference=lambda xp, x: xp.tanh(x)
    )
    assert not any(table.holes() for table in Rules.tables)
    newcomer(gd.data("x", [None]))
    feed = {"x": np.linspace(-2, 2, 37, dtype="float32")}
    for (result,) in (exe.run(program, feed), onnx_runner(program, tmp_path / "model.onnx")(feed)):
        np.testing.assert_allclose(result, np.tanh(feed["x"]), atol=1e-6)

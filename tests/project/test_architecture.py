"""Dependencies run one way: up the table in the manual's page on the architecture."""

import ast
import functools
import graphlib
import re

import pytest
from support import ROOT

from graphdrop.ir.registry import REGISTRY

PACKAGE = ROOT / "graphdrop"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in {*PACKAGE.rglob("*.py"), *(PACKAGE / "passes").glob("*.py")}
}
PARTS = {name.split(".")[1] for name in MODULES if "." in name} - {"__main__"}


@functools.cache
def trees():
    return {name: ast.parse(path.read_text()) for name, path in MODULES.items()}


def ranks():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("| Parts of")[2]
    rows = re.findall(r"^\| (`[^|]+)\|", table.partition("\n\n")[0], re.MULTILINE)
    return {part: rank for rank, row in enumerate(rows) for part in re.findall(r"`(\w+)`", row)}


def nodes(tree, with_types=True):
    """All of them, also inside functions. Unless `with_types`, not what only type checkers see."""
    yield tree
    for child in ast.iter_child_nodes(tree):
        is_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if with_types or not is_for_types:
            yield from nodes(child, with_types)


def imported(tree, with_types=True):
    """The package's modules that `tree` imports, at any time, or names in a string."""
    for node in nodes(tree, with_types):
        match node:
            case ast.Import(names=names):
                found = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                inner = (f"{module}.{alias.name}" for alias in names)
                found = [name if name in MODULES else module for name in inner]
            case ast.Constant(value=str(text)):
                found = [text]
            case _:
                found = []
        yield from (name for name in found if name in MODULES and "." in name)


def ops_by_string(tree):
    """The ops that `tree` finds or recognises by their name, not by their definition."""
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(value=ast.Name(id="REGISTRY"), slice=key):
                places = [key]
            case ast.Compare(left=left, comparators=others) if any(
                map(is_op_name, [left, *others])
            ):
                places = [left, *others]
            case ast.Match(subject=subject, cases=cases) if is_op_name(subject):
                places = [case.pattern for case in cases]
            case ast.Call(func=function, args=places) if is_look_up(function, places):
                pass
            case _:
                places = []
        constants = (each for place in places for each in ast.walk(place))
        yield from (
            c.value for c in constants if isinstance(c, ast.Constant) and c.value in REGISTRY
        )


def is_op_name(node):
    return re.search(r"(\.type|definition\.name)$", ast.unparse(node)) is not None


def is_look_up(function, arguments):
    name = ast.unparse(function)
    is_getattr = name == "getattr" and ast.unparse(arguments[0]) in ("ops", "layers")
    return is_getattr or name in ("rule", "REGISTRY.get")


def test_the_table_lists_every_part():
    assert ranks().keys() == PARTS


def test_no_part_imports_one_below_it():
    rank = ranks()
    upward = {
        (name, other)
        for name, tree in trees().items()
        if name.count(".") and (part := name.split(".")[1]) in PARTS
        for other in imported(tree)
        if rank[other.split(".")[1]] > rank[part]
    }
    assert upward == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported(tree, with_types=False)) - {name} for name, tree in trees().items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_op_is_found_by_its_name():
    found = {name: list(ops_by_string(tree)) for name, tree in trees().items()}
    assert {name: ops for name, ops in found.items() if ops} == {}


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    from graphdrop.cli import reports",
        "if TYPE_CHECKING:\n    import graphdrop.cli.reports",
        "importlib.import_module('graphdrop.cli.reports')",
    ],
)
def test_hidden_imports_are_seen(source):
    assert list(imported(ast.parse(source))) == ["graphdrop.cli.reports"]


@pytest.mark.parametrize(
    "source",
    [
        "REGISTRY['cast'](x)",
        "x.producer.type == 'cast'",
        "op.definition.name in ('cast', 'no op')",
        "match op.type:\n    case 'cast': pass",
        "getattr(ops, 'cast')",
        "rule('cast')",
    ],
)
def test_look_ups_by_string_are_seen(source):
    assert list(ops_by_string(ast.parse(source))) == ["cast"]


def test_the_exporter_does_not_import_the_importer():
    exporter = [
        tree for name, tree in trees().items() if name.startswith("graphdrop.onnx.exporter")
    ]
    found = {name for tree in exporter for name in imported(tree)}
    assert "graphdrop.onnx.standard" in found
    assert not any(name.startswith("graphdrop.onnx.importer") for name in found)


def test_only_public_modules_lie_loose():
    manual = (ROOT / "docs" / "api.md").read_text()
    loose = {path.stem for path in PACKAGE.glob("[a-z]*.py")}
    # A pickled program names `storage`.
    assert {name for name in loose if f"`gd.{name}" not in manual} == {"storage"}


def test_the_tests_mirror_the_source():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("*/test_*.py")}
    folders = {f.with_name("torch") if f.name == "pytorch" else f for f in folders}
    assert {folder.name for folder in folders if not (PACKAGE / folder).is_dir()} == {"project"}
    loose = {path.stem.removeprefix("test_") for path in tests.glob("test_*.py")}
    assert loose <= {path.stem for path in PACKAGE.glob("*.py")}
    assert PARTS - loose - {folder.parts[0] for folder in folders} <= {"initializer"}

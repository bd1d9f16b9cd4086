"""Imports run one way: up the table in the manual's page on the architecture."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "graphdrop"
# Methods that users expect on a Program or a Variable, which import when they are called.
CONVENIENCES = {("ir", "inspection"), ("ir", "ops")}


def ranks():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("| Parts of")[2]
    rows = re.findall(r"^\| (`[^|]+)\|", table.partition("\n\n")[0], re.MULTILINE)
    return {part: rank for rank, row in enumerate(rows) for part in re.findall(r"`(\w+)`", row)}


def imports():
    """(importer, imported, whether it happens on loading) between the package's parts."""
    for path in {*PACKAGE.rglob("*.py"), *(PACKAGE / "passes").glob("*.py")}:
        part, tree = (
            path.relative_to(PACKAGE).parts[0].removesuffix(".py"),
            ast.parse(path.read_text()),
        )
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and not part.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *inner in ((prefix + alias.name).split(".") for alias in node.names):
                    if package == "graphdrop" and inner and not inner[0].startswith("__"):
                        yield part, inner[0], node in tree.body


def test_the_table_lists_every_part():
    found = {path.stem for path in PACKAGE.iterdir() if path.suffix in ("", ".py")}
    assert ranks().keys() == {name for name in found if not name.startswith("__")}


def test_no_part_imports_one_below_it():
    rank = ranks()
    upward = {(a, b, eager) for a, b, eager in imports() if rank[b] > rank[a]}
    assert {(a, b) for a, b, eager in upward if eager or (a, b) not in CONVENIENCES} == set()

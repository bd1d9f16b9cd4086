"""The README and docs/: their code runs, their links resolve, and the API page is true."""

import inspect
import re
import tomllib
from fnmatch import fnmatch

import pytest
from support import ROOT, assert_page_runs

import graphdrop as gd

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
# tests/pytorch runs the page that needs PyTorch.
WITH_CODE = [p for p in PAGES if "```python" in p.read_text() and p.stem != "pytorch"]
API = (DOCS / "api.md").read_text()


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def public_names(module):
    """Its `__all__`, or else what it defines or exports with `import x as x`."""
    if hasattr(module, "__all__"):
        return set(module.__all__)
    defined = {n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__}
    exported = re.findall(r"\b(\w+) as \1\b", inspect.getsource(module))
    return {name for name in (*defined, *exported) if not name.startswith("_")}


def plain_signature(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters)).replace("'", '"')


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda p: p.name)
def test_the_manuals_code_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert_page_runs(page, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_resolve(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    for path in re.findall(r"[` ]((?:examples|graphdrop|tests)/[\w/.*]*[\w/])", page.read_text()):
        assert any(ROOT.glob(path.rstrip("/").replace("NAME", "*"))), path


def test_the_readme_lists_every_page_and_extra():
    extras, pages = README.read_text().split("## Extras")[1].split("## Manual")
    assert set(re.findall(r"docs/(\S+\.md)", pages)) == {page.name for page in DOCS.glob("*.md")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = code_spans(" ".join(re.findall(r"(?m)^\| ([^|]+)", extras)))
    assert set(listed) == project["optional-dependencies"].keys()


def test_the_api_page_has_every_name_with_its_signature(program):
    x = gd.layers.relu(gd.data("x", [1]))
    owners = {"gd": gd, "executor": gd.Executor(), "program": program, "state": program.state}
    owners |= {"x": x, "op": x.producer}
    entries = code_spans(" ".join(re.findall(r"(?m)^\| ([^|]+)", API)))
    entries = [re.fullmatch(r"([\w.]+)(.*)", entry).groups() for entry in entries if "." in entry]
    for path, shown in entries:
        value = eval(path, owners)
        if shown:
            assert plain_signature(value).startswith(shown.removesuffix("...)")), path
    assert {f"gd.{name}" for name in public_names(gd)} <= {path for path, _ in entries}


def test_the_api_page_lists_what_each_module_holds():
    rows = dict(re.findall(r"(?m)^\| `gd\.(\w+)` \|([^|]+)\|[^|]+\|$", API))
    assert rows.keys() == {n for n in public_names(gd) if inspect.ismodule(getattr(gd, n))}
    for name in rows.keys() - {"layers", "ops"}:
        assert set(code_spans(rows[name])) == public_names(getattr(gd, name))


def test_every_layer_is_in_the_manual():
    spans = code_spans(prose(DOCS / "layers.md") + prose(DOCS / "dropout.md"))
    shown = {re.match(r"(?:\w+\*?)?", span)[0] for span in spans}
    assert [n for n in public_names(gd.layers) if not any(fnmatch(n, s) for s in shown)] == []

"""Four scripts that pass in Paddle 1.8.5 pass here too, with as many edits as the guide says."""

import re
import runpy

import pytest
from support import ROOT

FOLDER = ROOT / "tests" / "fluid"
NAMES = sorted(path.name for path in (FOLDER / "original").glob("*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_a_ported_script_learns(name, monkeypatch):
    """Each ends by asserting what its original does."""
    monkeypatch.syspath_prepend(FOLDER)
    runpy.run_path(str(FOLDER / "ported" / name))


@pytest.mark.parametrize("name", NAMES)
def test_the_guide_counts_the_edits(name):
    before, after = (
        [line for line in (FOLDER / version / name).read_text().splitlines()[1:] if line]
        for version in ("original", "ported")
    )
    counts = len(before), len(set(before) - set(after)), len(set(after) - set(before))
    row = re.search(
        rf"`{name}`.*?\| (\d+) \| (\d+) \| (\d+) \|", (ROOT / "docs/paddle.md").read_text()
    )
    assert tuple(map(int, row.groups())) == counts

"""The manual's page on PyTorch, the README's first example, and examples/distilbert.py."""

import re

import pytest
from support import ROOT, assert_page_runs, run_example

import graphdrop as gd


def test_the_pages_code_runs_and_prints_what_it_shows(capsys):
    assert_page_runs(ROOT / "docs" / "pytorch.md", capsys)


def test_the_readmes_first_example_samples_and_strips_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "README.md").read_text())
    exec(code, names := {})
    assert (names["prediction"].std > 0).all()
    assert [op.type for op in gd.onnx.load("model.onnx").ops] == ["fc", "relu", "fc"]


@pytest.mark.slow
def test_distilbert_is_sampled_learns_and_goes_back(tmp_path):
    output = run_example("distilbert.py", folder=tmp_path)
    assert "Loaded with 14 dropouts" in output
    clear, *_, unclear = map(float, re.findall(r"± ([\d.]+)", output))
    assert 10 * clear < unclear
    before, after = map(int, re.search(r"got (\d+) right, and now gets (\d+)", output).groups())
    assert before < 4 < 8 < after
    assert output.count(" agrees in ") == 2

"""The GPU benchmark, as far as it can go without a GPU."""

import re
import sys
from dataclasses import replace

import pytest

from benchmarks import gpu, measure


def test_without_a_gpu_it_skips_with_the_reason(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    gpu.main()
    assert capsys.readouterr().out.startswith("Skipped: this needs cupy; run `pip install")


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.parametrize("name", gpu.ROWS)
def test_each_row_agrees_on_the_emulator_with_pytorch_on_the_cpu(emulated, monkeypatch, name):
    work, targets = gpu.ROWS[name]
    work = replace(work, shape=(4096 if name == "dropout" else 2, *work.shape[1:]))
    targets = {group: target for group, target in targets.items() if gpu.COMPILED not in group}
    monkeypatch.setattr(gpu, "STEPS_PER_WAIT", 1)
    monkeypatch.setattr(measure, "WARM_UP_SECONDS", 0.01)
    monkeypatch.setattr(measure, "TIMED_SECONDS", 0)
    monkeypatch.setattr(measure, "SLICES", 1)
    row = gpu.row(work, targets or {(gpu.EAGER,): 1}, 1, lambda: None, peers=[gpu.EAGER])
    assert re.fullmatch(r"\| [^|]+ \| [^|]+ \| PyTorch [^|]+ \| \*\*[\d.]+x\*\* \(.+\) \|", row)

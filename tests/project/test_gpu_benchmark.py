"""The GPU commands, as far as they can go without a GPU."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support import ROOT

from benchmarks import gpu, measure


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_the_commands_fail_and_say_why(target, tmp_path):
    command = ["make", target, f"PYTHON={sys.executable}", f"OUT={tmp_path}"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=hidden, capture_output=True, text=True)
    assert done.returncode != 0
    for output in (done.stdout, (tmp_path / target / "log.txt").read_text()):
        assert re.search("needs cupy; run `pip install|NVIDIA driver", output)


def serve(name, rounds, folder, parent):
    if name == "crashes":
        os._exit(1)
    time.sleep(600 * (name == "hangs"))
    parent.send(None), parent.recv()
    parent.send({"graphdrop": [1.0] * rounds})


@pytest.mark.slow
def test_a_row_that_fails_or_hangs_leaves_the_others_measured(monkeypatch):
    monkeypatch.setattr(gpu, "COMPILED_BY", 20)
    assert dict(gpu.measured(["crashes", "hangs", "works"], 2, time.monotonic(), serve)) == {
        "crashes": "failed, with the error above",
        "hangs": "stopped 20 seconds after the start",
        "works": {"graphdrop": [1.0, 1.0]},
    }


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.parametrize("name", gpu.ROWS)
def test_each_row_agrees_on_the_emulator_with_pytorch_on_the_cpu(emulated, monkeypatch, name):
    work, targets = gpu.ROWS[name]
    work = replace(work, shape=(4096 if name == "dropout" else 2, *work.shape[1:]))
    monkeypatch.setattr(gpu, "STEPS_PER_WAIT", 1)
    monkeypatch.setattr(measure, "WARM_UP_SECONDS", 0.01)
    monkeypatch.setattr(measure, "TIMED_SECONDS", 0)
    monkeypatch.setattr(measure, "SLICES", 1)
    times = gpu.timed(gpu.compiled_steps(work, targets, "cpu"), 1, lambda: None)
    peers = r"PyTorch [^|]+, torch.compile [^|]+, reduce-overhead [^|]+"
    pattern = rf"\| [^|]+ \| [^|]+ \| {peers} \| \*\*[\d.]+x\*\* \(.+\) \|"
    assert re.fullmatch(pattern, gpu.row(work, targets, times))

"""The last commit, installed as users do it and used from outside the checkout."""

import re
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

USERS_CODE = """
import graphdrop as gd

model = gd.passes.simplify_dropout(gd.Program())
reveal_type(model)
gd.layers.dropout(gd.data("x", [None]), 0.5, seed="one")
"""


def run(*command, folder, status=0):
    # An empty PYTHONPATH keeps the checkout out of sight.
    words = ["env", "PYTHONPATH=", *map(str, command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_sdist(clone):
    run(sys.executable, "-m", "build", folder=clone)  # By default, it builds one from the other.
    (wheel,) = (clone / "dist").glob("*.whl")
    return wheel.as_uri()


def git_url(clone):
    return f"git+file://localhost{clone}"  # Older pips want a host.


@pytest.mark.parametrize("source", [wheel_from_the_sdist, git_url])
def test_an_installed_copy_does_the_main_job_and_has_types(source, tmp_path):
    home, scripts = tmp_path / "home", tmp_path / "venv" / "bin"
    python, command = scripts / "python", scripts / "graphdrop"
    home.mkdir()
    run("git", "clone", ROOT, "clone", folder=tmp_path)
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    requirement = f"graphdrop[onnx] @ {source(tmp_path / 'clone')}"
    run(python, "-m", "pip", "install", "--no-compile", requirement, folder=home)

    origin = run(python, "-c", "import graphdrop; print(graphdrop.passes.__file__)", folder=home)
    assert origin.startswith(str(tmp_path / "venv"))
    run(python, "-c", "import passes", folder=home, status=1)

    readme = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text()))
    run(python, "-c", f"{readme}\ngd.save(main, 'run.safetensors')", folder=home)
    run(command, "optimize", "run.safetensors", "--fetch=logits", "-o", "lean.onnx", folder=home)
    assert "= dropout(" in run(command, "show", "run.safetensors", folder=home)
    assert "= dropout(" not in run(command, "show", "lean.onnx", folder=home)

    (home / "user.py").write_text(USERS_CODE)
    mypy = sys.executable, "-m", "mypy", "--strict", f"--python-executable={python}"
    report = run(*mypy, "user.py", folder=home, status=1)
    assert 'Revealed type is "graphdrop.ir.program.Program"' in report
    assert 'Argument "seed" to "dropout" has incompatible type "str"' in report
    assert "Found 1 error" in report

import json
import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support import ROOT, batch, classifier

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.cli import commands as cli
from graphdrop.passes import inference
from graphdrop.testing import assert_same_outputs, op_counts

FORMATS = ["safetensors", "onnx"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def graphdrop(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds a checkpoint, its ONNX twin and feeds."""
    monkeypatch.chdir(tmp_path)
    gd.save(classifier(gd.optimizer.Adam()), "net.safetensors")
    gd.onnx.save(gd.passes.prune(classifier(), ["logits"]), "net.onnx")
    np.savez("batch.npz", **batch())
    np.save("x.npy", batch()["x"])

    def run(line):
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


def logits():
    return gd.Executor(jit=False).run(classifier().clone(for_test=True), batch(), ["logits"])[0]


def test_show(graphdrop):
    code, out, _ = graphdrop("show net.safetensors")
    assert code == 0
    assert "%logits: f32[n0,5] = fc(" in out
    assert "parameters   863 in 4 arrays" in out
    assert 'dropout, live, dropout_prob=0.3, dropout_implementation="downgrade_in_infer"' in out
    assert "= fc(" not in graphdrop("show --summary net.safetensors").out


@pytest.mark.parametrize("suffix", FORMATS)
def test_show_as_json(graphdrop, suffix):
    report = json.loads(graphdrop(f"show net.{suffix} --json").out)
    assert report["parameter_count"] == 20 * 33 + 33 + 33 * 5 + 5
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["n0", 20]}
    assert [dropout["is_live"] for dropout in report["dropouts"]] == [True, True]


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_optimize_then_run(graphdrop, source, target):
    code, out, err = graphdrop(f"optimize net.{source} --fetch logits -o small.{target}")
    assert (code, "switching off 2" in err) == (0, source == "onnx")
    assert "-2 dropout" in out
    assert "dropouts     none" in out
    assert graphdrop(f"run small.{target} x.npy -o y.npy").code == 0
    np.testing.assert_allclose(np.load("y.npy"), logits(), atol=1e-5)


def test_optimize_can_keep_dropout_and_warns_before_switching_it_off(graphdrop):
    line = "optimize net.safetensors --fetch loss -o mc.safetensors --keep-dropout --why dropout"
    report = json.loads(graphdrop(f"{line} --feed x=x.npy --json").out)
    assert "still draws a mask" in report["why"]["dropout"]
    assert report["check"]["outputs"] == ["loss"]
    assert "adam" in [op["type"] for op in report["passes"][0]["removed"]]
    assert op_counts(gd.load("mc.safetensors"))["dropout"] == 2
    assert_same_outputs(classifier().clone(keep_dropout=True), gd.load("mc.safetensors"))
    warning = graphdrop("optimize mc.safetensors -o plain.safetensors").err
    assert warning == "graphdrop: warning: switching off 2 live dropout ops; see --keep-dropout\n"


def test_optimize_writes_nothing_if_the_check_fails(graphdrop, monkeypatch, tmp_path):
    wrong = gd.rule(ops.dropout)(lambda op: layers.scale(op.inputs[0], op.attrs["dropout_prob"]))
    monkeypatch.setattr(inference, "SIMPLIFICATIONS", gd.Pipeline([wrong]))
    (tmp_path / "out.onnx").write_text("an earlier result")
    code, _, err = graphdrop("optimize net.safetensors --fetch loss -o out.onnx")
    assert (code, err.count("\n")) == (1, 1)
    assert "out.onnx was not written: after <lambda>, the output 'loss' differs" in err
    assert (tmp_path / "out.onnx").read_text() == "an earlier result"


@pytest.mark.parametrize("target", FORMATS)
def test_optimize_asks_what_to_compute_of_a_checkpoint(graphdrop, target, tmp_path, program):
    code, _, err = graphdrop(f"optimize net.safetensors -o out.{target}")
    assert (code, (tmp_path / f"out.{target}").exists()) == (2, False)
    assert "--fetch NAME. Likely values: logits (f32[n0,5]), hidden (" in err

    guess = layers.fc(gd.data("x", [None, 20]), 1)
    gd.optimizer.SGD(0.1).minimize(layers.mean(abs(guess - gd.data("y", [None, 1]))))
    gd.save(program, "own.safetensors")
    line = f"optimize own.safetensors -o out.{target}"
    assert f"Likely values: {guess.name} (f32[n0,1])\n" in graphdrop(line).err
    assert graphdrop(f"{line} --fetch {guess.name}").code == 0
    program.outputs = [guess]
    gd.save(program, "own.safetensors")
    assert graphdrop(line).code == 0


def test_diff(graphdrop):
    assert graphdrop("diff net.onnx net.onnx") == (0, "no change\n", "")
    reseeded = gd.load("net.safetensors")
    reseeded.seed = 2
    gd.save(reseeded, "reseeded")
    assert graphdrop("diff net.safetensors reseeded") == (1, "seed: 1, then 2\n", "")
    test = classifier().clone(for_test=True)
    gd.save(test, "a.safetensors")
    gd.save(gd.passes.simplify_dropout(test), "b.safetensors")
    code, out, _ = graphdrop("diff a.safetensors b.safetensors")
    assert (code, out.splitlines()[-1]) == (1, "ops: -2 dropout, +2 scale")
    test.state["logits.b"] = np.ones(5, "float32")
    gd.save(test, "c.safetensors")
    code, out, _ = graphdrop("diff a.safetensors c.safetensors --json")
    assert (code, json.loads(out)["weights"], json.loads(out)["removed"]) == (1, ["logits.b"], [])


def test_draw(graphdrop, tmp_path):
    assert graphdrop("draw net.onnx -o one.svg").code == 0
    assert graphdrop("draw net.onnx -o near.svg --around x --depth 1").code == 0
    assert (tmp_path / "near.svg").read_text().count('class="node"') == 3
    assert graphdrop("draw net.safetensors net.onnx -o two.svg").code == 0
    assert "adam" not in (tmp_path / "one.svg").read_text()
    assert "\N{MINUS SIGN} adam" in (tmp_path / "two.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("feed", ["batch.npz", "x.npy", "x=x.npy"])
def test_a_checkpoint_runs_in_test_mode(graphdrop, feed):
    report = json.loads(graphdrop(f"run net.safetensors {feed} --fetch logits --no-jit --json").out)
    np.testing.assert_allclose(report["logits"]["values"], logits(), atol=1e-6)


@pytest.mark.parametrize("model", ["net.safetensors --keep-dropout", "net.onnx"])
def test_run_draws_masks_from_a_seed(graphdrop, model):
    line = f"run {model} batch.npz --no-jit --seed"
    first, again, other = (graphdrop(f"{line} {seed}").out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("model", ["net.safetensors", "net.onnx"])
def test_run_draws_monte_carlo_samples(graphdrop, model):
    line = f"run {model} x.npy --fetch logits --samples 6 --seed 5"
    assert graphdrop(f"{line} -o all.npz").code == graphdrop(f"{line} -o all.npy").code == 0
    program = gd.onnx.load(model) if model.endswith("onnx") else gd.load(model)
    program.seed = 5
    live = program.clone(keep_dropout=True)
    runs = np.array(
        [gd.Executor(jit=False).run(live, {"x": batch()["x"]}, "logits")[0] for _ in range(6)]
    )
    expected = {"logits": runs, "logits.mean": runs.mean(axis=0), "logits.std": runs.std(axis=0)}
    written = dict(np.load("all.npz"))
    assert list(written) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(written[name], array, atol=1e-5)
    np.testing.assert_array_equal(np.load("all.npy"), written["logits"])
    assert "logits.std" in graphdrop(line).out
    assert graphdrop(f"run {model} x.npy --samples 0").code == 2


def test_run_keeps_any_name_and_any_value(graphdrop):
    gd.save(gd.parse('input %"a=b": f32[n]\n%file = log(%"a=b")\n%y/z = exp(%"a=b")'), "odd")
    np.save("v.npy", [0.0, -1])
    assert graphdrop("run odd a=b=v.npy --no-jit -o out.npz").out == "%file: f32[2]\n%y/z: f32[2]\n"
    assert list(np.load("out.npz")) == ["file", "y/z"]
    report = json.loads(graphdrop("run odd v.npy --no-jit --json").out)
    assert report["file"]["values"] == ["-inf", "nan"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show missing.onnx", "missing.onnx: No such file"),
        ("show x.npy", "x.npy is a NumPy file, not a safetensors file"),
        ("show pickle.onnx", "pickle.onnx"),
        ("show .", "Is a directory"),
        ("show", "Missing argument"),
        ("shew net.onnx", "No such command"),
        ("optimize net.onnx", "--output"),
        ("optimize net.onnx -o ./net.onnx", "net.onnx is also read"),
        ("optimize net.onnx -o nowhere/out.onnx", "there is no folder nowhere"),
        ("optimize net.onnx -o out.onnx --fetch logit", "no value named 'logit'"),
        ("draw net.onnx -o out.gif", "must end in .svg"),
        ("run net.onnx", "the input 'x'"),
        ("run net.onnx z=x.npy", "no input named 'z'"),
        ("run net.onnx x.npy x=x.npy", "given twice"),
        ("run net.onnx pickle.onnx", "is a Python pickle, not a NumPy file"),
        ("run net.onnx x.npy -o out.csv", "must end in .npy or .npz"),
        ("run net.onnx x.npy -o x.npy", "x.npy is also read"),
        ("run net.onnx x.npy --device tpu", "tpu"),
        ("run net.safetensors x.npy", "say which of ['x', 'y']"),
        ("run net.safetensors x=x.npy y=x.npy --no-jit", "but was fed f32[16,20]"),
        ("run net.safetensors batch.npz --fetch loss --fetch logits -o out.npy", "use .npz"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(graphdrop, tmp_path, line, message):
    (tmp_path / "pickle.onnx").write_bytes(pickle.dumps([1.0]))
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = graphdrop(line)
    assert (code, err.count("\n")) == (2, 1)
    assert err.startswith("graphdrop: error: ")
    assert message in err
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_help_lists_the_commands_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphdrop", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert all(
        f"\n  {name} " in done.stdout for name in ("show", "optimize", "diff", "draw", "run")
    )
    loaded = {line.rpartition("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert loaded.isdisjoint({"rich", "onnx", "llvmlite", "pygraphviz", "networkx", "pytest"})


def test_an_inference_model_in_onnx_is_the_same_as_its_saved_twin(graphdrop):
    for suffix in FORMATS:
        graphdrop(f"optimize net.safetensors --fetch logits -o small.{suffix}")
    assert graphdrop("diff small.safetensors small.onnx")[:2] == (0, "no change\n")
    assert "mode         training" in graphdrop("show net.onnx").out
    shown = graphdrop("show small.onnx").out
    assert "mode         inference" in shown
    assert "is_test" not in shown


@pytest.mark.parametrize("line", ["optimize {} -o mc.onnx", "run {} x.npy --no-jit"])
def test_keeping_dropout_that_is_not_there_is_pointed_out(graphdrop, line):
    graphdrop("optimize net.onnx -o small.onnx")
    assert "no dropout to keep" in graphdrop(line.format("small.onnx") + " --keep-dropout").err
    assert not graphdrop(line.format("net.onnx") + " --keep-dropout").err


def test_the_commands_see_into_loops(graphdrop):
    with gd.program_guard(gd.Program(seed=0)) as program:
        x, lengths = gd.data("x", ["n", 5, 3]), gd.data("lengths", ["n"], "int64")
        rows = layers.transpose(layers.gru(x, 4, sequence_length=lengths)[0], [1, 0, 2])
        program.outputs = layers.scan(
            lambda h, row: (layers.dropout(h, 0.25) + row, None), rows[0], rows, name="y"
        )[:1]
    gd.onnx.save(program, "loops.onnx")
    report = json.loads(graphdrop("show loops.onnx --json").out)
    (dropout,), (loop,) = report["dropouts"], [op for op in report["ops"] if op["type"] == "scan"]
    assert (dropout["inside"], dropout["attrs"]["dropout_prob"]) == ("scan", 0.25)
    assert [op["type"] for op in loop["attrs"]["body"]["ops"]].count("dropout") == 1
    outcome = graphdrop("optimize loops.onnx -o small.onnx")
    assert outcome.code == 0
    assert "switching off 1 live" in outcome.err
    assert "dropouts     none" in outcome.out
    feed = {"x": np.ones((2, 5, 3), "float32"), "lengths": np.array([5, 2])}
    np.savez("feed.npz", **feed)
    (y,) = json.loads(graphdrop("run small.onnx feed.npz --json").out).values()
    (expected,) = gd.Executor(jit=False).run(program.clone(for_test=True), feed)
    np.testing.assert_allclose(y["values"], expected, atol=1e-6)

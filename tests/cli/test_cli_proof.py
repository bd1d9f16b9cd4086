"""`graphdrop optimize` on ONNX files: what it proves, and what it says when it cannot."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import assert_agree, model_of, normal, operators, session

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.cli import commands as cli
from graphdrop.cli import file_proof
from graphdrop.onnx.exporter import files
from graphdrop.onnx.exporter import model as exporter
from graphdrop.passes import inference

W = normal(4, 4)
LIVE = {"rate": np.float32(0.3), "on": np.True_}
DROPPED = "h = MatMul(x, w)  d = Dropout(h, rate, on)"


def net(body, inputs="float[n,4] x", outputs="float[n,4] y", opset=18, after="", **tensors):
    tensors = {"w": W, **LIVE, **tensors}
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }} {after}", opset, **tensors)


@pytest.fixture
def graphdrop(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(model, line="optimize in.onnx -o out.onnx"):
        if model:
            onnx.save(model, "in.onnx")
        with pytest.raises(SystemExit) as exit:
            cli.main(line.split())
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def spoil_the_exporter(monkeypatch):
    """The programs stay right, so only a check of the file itself can tell."""
    to_model = exporter.to_model

    def wrong(program, opset):
        model, weights = to_model(program, opset)
        for node in model.graph.node:
            if node.op_type == "MatMul":
                node.input[1] = "other"
        model.graph.initializer.append(onnx.numpy_helper.from_array(W * 1.1, "other"))
        return model, weights

    return lambda: monkeypatch.setattr(exporter, "to_model", wrong)


CACHE = f"""{DROPPED}  all = Concat<axis=0>(past, d)  length = Shape<end=1>(all)
    end = Squeeze(length)  places = Range(zero, end, one)  seen = Gather(mask, places)
    y = Einsum<equation="t,tc->tc">(seen, all)"""
BRANCH = """h = MatMul(x, w)  y = If(flag) <
    then_branch = a () => (float[n,4] p) { p = Dropout(h, rate, on) },
    else_branch = b () => (float[n,4] q) { q = Neg(h) }>"""
MODELS = {
    "a live dropout": net(f"{DROPPED}  y = Relu(d)"),
    "a fed mode": net("h = MatMul(x, w)  y = Dropout(h, rate, go)", "float[n,4] x, bool go"),
    "a branch": net(BRANCH, "float[n,4] x, bool flag"),
    "a function": net(
        "h = MatMul(x, w)  y = local.drop(h, rate, on)",
        after='<domain: "local", opset_import: ["": 18]> drop (a, r, t) => (z) '
        "{ z = Dropout(a, r, t) }",
    ),
    "a batch norm in training": net(
        "h, m, v = BatchNormalization<training_mode=1>(x, s, s, s, s)  r = Relu(h)"
        "  y = MatMul(r, w)",
        s=np.float32([1, 2, 3, 4]),
    ),
    "a spelt-out dropout": net(
        """h = MatMul(x, w)  u = RandomUniformLike(h)  b = Less(u, rate)  k = Cast<to=1>(b)
        m = Div(k, rate)  y = Mul(h, m)"""
    ),
    "a cache": net(
        CACHE,
        "float[l,4] x, float[p,4] past, float[t] mask",
        "float[?,4] y",
        zero=np.int64(0),
        one=np.int64(1),
    ),
    "bytes": net(f"x = DequantizeLinear(q, rate)  {DROPPED}  y = Relu(d)", "uint8[n,4] q"),
    "bytes that are cast": net(f"x = Cast<to=1>(q)  {DROPPED}  y = Relu(d)", "uint8[n,4] q"),
    "strings": net(
        f"{DROPPED}  y = Relu(d)  z = StringConcat(s, s)",
        "float[n,4] x, string[n] s",
        "float[n,4] y, string[n] z",
        opset=20,
    ),
    "sequences": net(
        f"x = SequenceAt(s, at)  {DROPPED}  y = SequenceInsert(s, d)",
        "seq(float[n,4]) s",
        "seq(float[n,4]) y",
        at=np.int64(1),
    ),
    "an unknown rank": net(f"{DROPPED}  y = Relu(d)", "float[] x", "float[] y"),
    "lengths": net(
        f"{DROPPED}  y = ReverseSequence<batch_axis=0, time_axis=1>(d, lengths)",
        "float[n,4] x, int64[n] lengths",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_written_file_is_what_is_checked(graphdrop, spoil_the_exporter, name):
    code, out, err = graphdrop(MODELS[name])
    assert code == 0, err
    assert "The outputs match in ONNX Runtime" in out
    assert "Not proved" not in out
    os.remove("out.onnx")
    spoil_the_exporter()
    code, _, err = graphdrop(None)
    assert (code, os.listdir()) == (1, ["in.onnx"])
    assert "out.onnx was not written: the output 'y' differs" in err


def test_a_saved_program_is_checked_against_its_file(graphdrop, spoil_the_exporter):
    graphdrop(MODELS["a live dropout"], "optimize in.onnx -o net.safetensors")
    line = "optimize net.safetensors -o out.onnx"
    assert "match in ONNX Runtime and graphdrop" in graphdrop(None, line)[1]
    spoil_the_exporter()
    assert graphdrop(None, line)[0] == 1


def test_a_fetched_value_is_checked(graphdrop, spoil_the_exporter):
    line = "optimize in.onnx -o out.onnx --fetch h --json"
    report = json.loads(graphdrop(MODELS["a live dropout"], line)[1])
    assert (report["check"]["outputs"], report["check"]["feeds"]) == (["h"], 3)
    assert report["before"] == {"nodes": 3, "bytes": os.path.getsize("in.onnx")}
    assert report["after"] == {"nodes": 1, "bytes": os.path.getsize("out.onnx")}
    spoil_the_exporter()
    assert graphdrop(None, line)[0] == 1


def test_a_feed_is_asked_for_when_none_can_be_made_up(graphdrop):
    model = net(f"{DROPPED}  y = Reshape(d, shape)", "float[7,4] x, int64[3] shape", "float[] y")
    code, _, err = graphdrop(model)
    assert (code, os.listdir()) == (2, ["in.onnx"])
    assert err.endswith("cannot make up inputs that go together; pass --feed\n")
    np.save("shape.npy", np.int32([7, 2, 2]))
    assert graphdrop(None, "optimize in.onnx -o out.onnx --feed shape=shape.npy")[0] == 0


def test_outputs_that_are_all_nan_prove_nothing(graphdrop):
    model = net("d = Dropout(x, rate, on)  s = Sub(d, far)  y = Sqrt(s)", far=np.float32(99))
    code, _, err = graphdrop(model)
    assert (code, err.endswith("is NaN throughout on those tried; pass --feed\n")) == (2, True)
    np.save("x.npy", W + 99)
    assert graphdrop(None, "optimize in.onnx -o out.onnx --feed x.npy")[0] == 0


def test_a_loop_that_does_not_end_is_stopped(graphdrop, monkeypatch):
    monkeypatch.setattr(file_proof, "_SECONDS_FOR_A_LOOP", 0.05)
    loop = """y = Loop("", on, d) <body = g (int64 i, bool go, float[n,4] a) =>
        (bool more, float[n,4] b) { more = Identity(go)  b = Neg(a) }>"""
    code, _, err = graphdrop(net(f"{DROPPED} {loop}"))
    assert (code, "pass --feed" in err) == (2, True)


CUSTOM = net(f"{DROPPED}  c = local.Custom(d)  y = Dropout(c, rate, on)")
CUSTOM.graph.value_info.append(helper.make_tensor_value_info("c", 1, ["n", 4]))


@pytest.mark.parametrize("target", ["out.onnx", "out.safetensors"])
def test_the_parts_between_opaque_ops_are_checked(graphdrop, monkeypatch, target):
    code, out, _ = graphdrop(CUSTOM, f"optimize in.onnx -o {target}")
    assert code == 0
    assert "The parts between the opaque ops match" in out
    assert "Not proved: The opaque ops were not compared: local.Custom." in out
    for name in ("d", "y"):
        wrong = gd.rule(ops.dropout)(
            lambda op, name=name: layers.scale(op.inputs[0], 1 + (op.outputs[0].name == name))
        )
        monkeypatch.setattr(inference, "SIMPLIFICATIONS", gd.Pipeline([wrong]))
        assert graphdrop(None, f"optimize in.onnx -o {target} --fetch y")[0] == 1


def test_what_stays_random_is_named_and_the_rest_is_compared(graphdrop, spoil_the_exporter):
    model = net(f"{DROPPED}  y = Relu(d)  z = Multinomial(d)", outputs="float[n,4] y, int32[n,1] z")
    code, out, err = graphdrop(model)
    assert (code, "still random: its Multinomial node is opaque" in err) == (0, True)
    assert "were not compared there: z." in out
    spoil_the_exporter()
    assert graphdrop(None)[0] == 1


def test_kept_dropout_is_checked_under_the_same_masks(graphdrop):
    _, out, _ = graphdrop(MODELS["a live dropout"], "optimize in.onnx -o out.onnx --keep-dropout")
    assert "under the same masks" in out
    assert "The file runs in ONNX Runtime.\nNot proved" in out


def test_only_the_dropout_goes_if_the_passes_would_do_harm(graphdrop, monkeypatch):
    longer = gd.rule(ops.relu)(lambda op: (op.inputs[0] + abs(op.inputs[0])) / 2)
    pipeline = gd.Pipeline([gd.passes.simplify_dropout, longer])
    monkeypatch.setattr(inference, "SIMPLIFICATIONS", pipeline)
    _, out, _ = graphdrop(net(f"{DROPPED}  y = Relu(d)", opset=14))
    assert "nodes        3, now 2\n" in out
    assert "Only the dropout was removed" in out
    assert operators("out.onnx") == ["MatMul", "Relu"]
    assert onnx.load("out.onnx").opset_import[0].version == 14
    assert "are those of the original" in graphdrop(None, "optimize out.onnx -o again.onnx")[1]


def test_the_other_commands_take_opaque_ops(graphdrop):
    _, out, _ = graphdrop(MODELS["a branch"], "show in.onnx")
    assert "dropouts     %y: Dropout in If, opaque, live\nopaque ops   1 If: " in out
    assert json.loads(graphdrop(None, "show in.onnx --json")[1])["dropouts"][0]["is_live"]
    assert graphdrop(None, "optimize in.onnx -o out.safetensors")[0] == 0
    assert graphdrop(None, "optimize out.safetensors -o out.onnx")[0] == 0
    assert "dropouts     none" in graphdrop(None, "show out.onnx")[1]
    assert graphdrop(None, "diff out.onnx out.onnx")[0] == 0
    assert graphdrop(None, "diff in.onnx out.onnx")[0] == 1
    assert graphdrop(None, "draw in.onnx out.onnx -o change.svg")[0] == 0
    np.save("x.npy", W)
    code, _, err = graphdrop(CUSTOM, "run in.onnx x.npy")
    assert (code, "cannot run local.Custom" in err, "node 'c'" in err) == (2, True, True)


def test_the_data_of_the_source_is_left_alone(graphdrop, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1500)
    w = normal(4, 200)
    model = net(f"{DROPPED}  y = Relu(d)", outputs="float[n,200] y", w=w)
    onnx.save(model, "in.onnx", save_as_external_data=True, location="out.onnx.data")
    data = np.fromfile("out.onnx.data", "float32")
    assert graphdrop(None)[0] == 0
    assert len(os.listdir()) == 4
    assert_agree(session("out.onnx").run(None, {"x": W}), [np.maximum(W @ w, 0)])
    np.testing.assert_array_equal(np.fromfile("out.onnx.data", "float32"), data)


def test_the_result_cannot_replace_the_data_of_the_source(graphdrop):
    model = net(f"{DROPPED}  y = Relu(d)")
    onnx.save(model, "in.onnx", save_as_external_data=True, location="data", size_threshold=60)
    code, _, err = graphdrop(None, "optimize in.onnx -o data")
    assert (code, "data is also read" in err) == (2, True)


def test_the_library_makes_up_feeds_for_a_cache(tmp_path):
    onnx.save(MODELS["a cache"], tmp_path / "cache.onnx")
    program = gd.onnx.load(tmp_path / "cache.onnx")
    feeds = gd.testing.made_up_feeds(program)
    assert [len(f["mask"]) >= len(f["past"]) + len(f["x"]) for f in feeds] == [True] * 3
    test = program.clone(for_test=True)
    assert gd.testing.assert_same_outputs(test, gd.optimize_for_inference(test)).feeds == 3


# `getrusage` would count the peak of the process that started it.
MEASURED = """
import atexit, graphdrop.cli
atexit.register(lambda: print(open("/proc/self/status").read()))
graphdrop.cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 8])
def test_a_model_over_2_gib_takes_little_more_memory_than_its_size(tmp_path, count):
    width, rows = 8192, 8768 * 8 // count
    nodes = " ".join(f"h{i} = Gemm<transB=1>(x, w{i})" for i in range(count))
    hidden = ", ".join(f"h{i}" for i in range(count))
    text = f"{nodes}  all = Concat<axis=1>({hidden})  y = Dropout(all, rate, on)"
    model = model_of(f"(float[n,{width}] x) => (float[n,?] y) {{ {text} }}", **LIVE)
    x, generator, expected = normal(2, width), np.random.default_rng(0), []
    with open(tmp_path / "weights", "wb") as file:
        for i in range(count):
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[rows, width])
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "weights", "offset": file.tell(), "length": rows * width * 4}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            for _ in range(rows // 64):
                (block := generator.random((64, width), "float32") - 0.5).tofile(file)
                expected.append(x @ block.T)
        size = file.tell()
    onnx.save(model, tmp_path / "in.onnx")
    try:
        command = [sys.executable, "-c", MEASURED, "optimize", "in.onnx", "-o", "out.onnx"]
        out = subprocess.check_output(command, cwd=tmp_path, text=True)
        peak = int(out.partition("VmHWM:")[2].split()[0]) * 1024
        print(f"peak {peak / size:.2f} times {size / 2**30:.2f} GiB")
        assert "The outputs match in ONNX Runtime" in out
        assert 2**31 < size < peak < 1.5 * size
        assert_agree(session(tmp_path / "out.onnx").run(None, {"x": x}), [np.hstack(expected)])
    finally:
        for path in tmp_path.iterdir():
            path.unlink()


@pytest.mark.parametrize("target", ["out.onnx", "out.safetensors"])
def test_a_failure_names_the_pass_and_the_first_value(graphdrop, monkeypatch, target):
    @gd.rule(ops.relu)
    def spoil(op):
        return abs(op.inputs[0])

    pipeline = gd.Pipeline([gd.passes.simplify_dropout, spoil, gd.passes.merge_scales])
    monkeypatch.setattr(inference, "SIMPLIFICATIONS", pipeline)
    model = net(f"{DROPPED}  r = Relu(d)  y = Tanh(r)")
    code, _, err = graphdrop(model, f"optimize in.onnx -o {target}")
    assert (code, "after spoil, the output 'y'" in err) == (1, True)
    assert "the first value that differs is 'r'" in err


@pytest.mark.parametrize("source", ["in.onnx", "in.safetensors"])
def test_a_failure_that_is_no_passes_names_the_written_node(graphdrop, spoil_the_exporter, source):
    graphdrop(net(f"{DROPPED}  y = Tanh(d)"), "optimize in.onnx -o in.safetensors")
    spoil_the_exporter()
    code, _, err = graphdrop(None, f"optimize {source} -o out.onnx")
    assert (code, "every pass keeps the outputs" in err) == (1, True)
    assert "the first value that differs is 'h' of the written MatMul node" in err

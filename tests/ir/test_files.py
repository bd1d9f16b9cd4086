"""The text form and saved programs."""

import os

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import (
    UPSCALE,
    assert_same_state,
    batch,
    classifier,
    onnx_runner,
    run_python,
)

import graphdrop as gd
from graphdrop import layers

AWKWARD_NAMES = ['a "b" #c', "__metadata__", "#constant0", "#state:w", "веса\n\u2028😀", "%x]"]


def test_text_reads_the_same_however_it_was_typed():
    text = str(classifier(gd.optimizer.Adam()))
    loose = text.replace(", ", " ,  ").replace(" = ", "=").replace(": ", " : ")
    typed = "\ufeff" + "".join(f"\t{line}  # note\r\n\r\n" for line in loose.splitlines())
    assert str(gd.parse(typed)) == text


def test_parse_gives_parameters_seeded_nonzero_values():
    first, again = (gd.parse(str(classifier())).state.snapshot() for _ in range(2))
    assert_same_state(first, again)
    assert all(array.all() for array in first.arrays.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = rleu(%x)", "no op named 'rleu'; the closest are .'relu'"),
        ("%y = relu(%z)", "no value named 'z'"),
        ("%y: f32[5] = relu(%x)", r"'y' is f32\[4\], not f32\[5\]"),
        ("%y = relu(%x, slope=2)", "relu takes the attributes"),
        ("%y = scale(%x, scale=__import__('os'))", "cannot read"),
        ("%y = scale(%x, scale=" + "(" * 999 + "1)", "brackets nest over 100 deep"),
        ("%y = take(%x, %x, axis=0)", "only another op's lowering may use it"),
        ("%y = fill_constant(shape=[m], dtype='float32', value=1)", "no input .* the size 'm'"),
        ("parameter %w: f32[99999,99999]", "the state would hold over"),
        ("y = relu x", "expected a declaration"),
    ],
)
def test_bad_text_is_refused_with_its_line(line, message):
    with pytest.raises(gd.FormatError, match=f"line 2 of the text: .*{message}"):
        gd.parse(f"input %x: f32[4]\n{line}")


def test_any_name_and_constant_survives_text_and_files(program, tmp_path):
    total = gd.data("in put", ["batch size", 100]) + np.linspace(0, 1, 100)
    for i, name in enumerate(AWKWARD_NAMES):
        total += gd.parameter(name, np.full((100, 2), i, "float32")[:, 0])
    layers.identity(total, name="résultat")
    gd.save(program, tmp_path / "model")
    loaded = gd.load(tmp_path / "model")
    assert str(loaded) == str(gd.parse(str(program))) == str(program)
    assert_same_state(loaded.state.snapshot(), program.state.snapshot())
    feed = {"in put": np.ones((2, 100), "float32")}
    exported = onnx_runner(program, tmp_path / "model.onnx")(feed)
    np.testing.assert_allclose(exported, gd.Executor().run(loaded, feed), rtol=1e-6)


def test_training_resumes_bit_for_bit_in_a_new_process(tmp_path):
    program, executor, path = classifier(gd.optimizer.Adam(0.01)), gd.Executor(), tmp_path / "run"
    for step in range(10):
        if step == 5:
            gd.save(program, path)
        executor.run(program, batch(seed=step))
    code = """
import sys; sys.path.append("tests")
import graphdrop as gd, support
program = gd.load(sys.argv[1])
for step in range(5, 10):
    gd.Executor().run(program, support.batch(seed=step))
gd.save(program, sys.argv[1])
"""
    run_python(code, path)
    assert_same_state(gd.load(path).state.snapshot(), program.state.snapshot())


def test_a_loaded_program_can_still_change_mode(exe, program, tmp_path):
    layers.dropout(gd.data("x", [99]), 0.5, dropout_implementation=UPSCALE)
    gd.save(program, tmp_path / "model")
    loaded, feed = gd.load(tmp_path / "model"), {"x": np.ones(99)}
    assert set(exe.run(loaded.clone(for_test=True), feed)[0]) == {1}
    np.testing.assert_array_equal(exe.run(loaded, feed), exe.run(program, feed))


def test_any_safetensors_reader_opens_the_weights(tmp_path):
    program = classifier()
    gd.save(program, tmp_path / "model")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "model"), dict(program.state))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"dropout_prob=0.2", b"dropout_prob=0.9"), "checksum"),
        (lambda data: data.replace(b'format":"1"', b'format":"7"'), "format version 7"),
        (lambda data: safetensors.numpy.save({"w": np.ones(3)}), "no graphdrop program"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    gd.save(classifier(), path := tmp_path / "model")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gd.FormatError, match=message):
        gd.load(path)


@pytest.mark.parametrize("save", [gd.save, gd.onnx.save])
def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch, save):
    def no_space(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        save(classifier(), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]

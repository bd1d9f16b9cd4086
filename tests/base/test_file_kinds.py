import io
import pickle
import zipfile

import numpy as np
import pytest

import graphdrop as gd


def zipped(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, b"1")
    return buffer.getvalue()


FILES = [
    ("model.pdmodel", b"\n\xd2\x05\x08\x00", "one of Paddle's files, .*paddle2onnx"),
    ("__model__", b"\n\xd2\x05\x08\x00", "one of Paddle's files"),
    ("model.json", b'{"base_code":{"magic":"pir"', "one of Paddle's files"),
    ("table.csv", "größe,y\r\n1,2\r\n".encode("utf-8-sig"), "a text file"),
    ("table.tsv", "x\ty\n".encode("utf-16"), "a text file"),
    ("model.pt", zipped("model/data.pkl"), "a PyTorch file, .*graphdrop.torch.load"),
    ("x.npz", zipped("x.npy"), "a NumPy file"),
    ("model.zip", zipped("configuration.json"), "a zip archive"),
    ("model.pkl", pickle.dumps({"w": np.ones(2)}), "a Python pickle"),
    (
        "model.onnx",
        b"version https://git-lfs.github.com/spec/v1\n",
        "a Git LFS pointer, .*lfs pull",
    ),
    ("model.onnx", b"\n<!DOCTYPE html><title>404</title>", "a web page"),
]


@pytest.mark.parametrize("load", [gd.load, gd.onnx.load])
@pytest.mark.parametrize(("name", "contents", "message"), FILES, ids=[each[0] for each in FILES])
def test_a_file_of_another_kind_is_called_that(tmp_path, load, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(gd.FormatError, match=f"{name} is {message}"):
        load(tmp_path / name)


def test_our_two_kinds_point_to_each_others_reader(tmp_path, program):
    gd.layers.fc(gd.data("x", [None, 2]), 2)
    gd.save(program, tmp_path / "ours")
    gd.onnx.save(program, tmp_path / "theirs")
    with pytest.raises(gd.FormatError, match=r"is an ONNX file, .* use graphdrop\.onnx\.load"):
        gd.load(tmp_path / "theirs")
    with pytest.raises(gd.FormatError, match=r"is a safetensors file, .* use graphdrop\.load"):
        gd.onnx.load(tmp_path / "ours")

"""What users feed: each gives the right result, or is refused by name."""

import numpy as np
import pandas as pd
import pytest

import graphdrop as gd
from graphdrop import layers

ROWS = [[1, 0.5], [0, 2]]
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


def fed(exe, value, dtype, shape):
    with gd.program_guard(gd.Program()) as program:
        layers.cast(gd.data("x", shape, dtype), "float64")
    return exe.run(program, {"x": value})[0].tolist()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "value",
    [
        ROWS,
        tuple(map(np.array, ROWS)),
        FRAME,
        FRAME.astype({"a": bool}),
        FRAME.astype({"a": "category"}),
        FRAME.convert_dtypes(),
        read_only(np.array(ROWS, "float32")),
        np.array(ROWS, "float16"),
        np.array(ROWS, ">f8"),
        np.array(ROWS[::-1], "float32")[::-1],
        np.ma.array(ROWS),
        memoryview(np.array(ROWS)),
    ],
)
def test_rows_of_numbers(exe, value):
    assert fed(exe, value, "float32", [None, 2]) == ROWS


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32", "bool"])
@pytest.mark.parametrize(
    "value",
    [
        [1, 0],
        [[1], [0]],
        [True, False],
        range(1, -1, -1),
        np.array([1, 0], "uint64"),
        np.array([1, 0], ">i2"),
        pd.Series([1, 0], dtype="category"),
        pd.Series([1, 0], dtype="Int64"),
        pd.DataFrame({"y": [1, 0]}),
    ],
)
def test_labels_as_a_row_or_a_column(exe, value, dtype):
    assert fed(exe, value, dtype, [None]) == [1, 0]
    assert fed(exe, value, dtype, [None, 1]) == [[1], [0]]


def test_any_nonzero_byte_is_true(exe):
    value = np.array([2, 0, 255, 1] * 9, "uint8").view(bool)
    assert fed(exe, value, "bool", [None]) == [1, 0, 1, 1] * 9


@pytest.mark.peers
def test_tensors_of_pytorch_and_jax(exe, program):
    import jax.numpy as jnp
    import torch

    tensor = torch.tensor(ROWS, requires_grad=True)
    others = [tensor.double(), tensor.bfloat16(), tensor.T.contiguous().T]
    for value in [tensor, *others, jnp.array(ROWS), jnp.array(ROWS, jnp.bfloat16)]:
        assert fed(exe, value, "float32", [None, 2]) == ROWS
    gd.parameter("w", np.zeros((2, 2), "float32"))
    program.state["w"] = tensor
    assert program.state["w"].tolist() == ROWS


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([0.5, 1], "int64", r"was fed f64\[2\]"),
        (pd.Series([1, None], dtype="Int64"), "int64", "was fed"),
        ([2**31], "int32", "holds 2147483648, which does not fit"),
        (np.array([2**63], "uint64"), "int64", "which does not fit"),
        ([1, 2**70], "int64", rf"was fed {2**70} at \[1\]"),
        ([0, 2], "bool", "holds 2, which does not fit"),
        ([70_000], "float16", "too large for float16"),
        ([1j], "float32", "was fed complex128"),
        (["1.5"], "float32", "was fed str"),
        (pd.Series(["1", 2]), "float32", "was fed str"),
        (np.array(["2020-01-01"], "datetime64[ns]"), "int64", "was fed datetime64"),
        ([1, None], "float32", r"was fed None at \[1\]"),
        (pd.DataFrame({"a": [1, pd.NA]}), "float32", r"was fed <NA> at \[1, 0\]"),
        (np.ma.array([1, 2], mask=[0, 1]), "float32", "elements are masked"),
        (iter([1]), "float32", "an object of type list_iterator"),
    ],
)
def test_a_lossy_feed_is_refused_by_name(value, dtype, message):
    with pytest.raises(gd.DTypeError, match=f"the input 'x'.*{message}"):
        fed(gd.Executor(), value, dtype, [None])


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"), [("int32", 7, 2**40), ("float16", np.inf, 1e9)]
)
def test_a_lossy_assignment_to_state_is_refused(program, dtype, fits, too_large):
    gd.parameter("w", np.zeros(1, dtype), trainable=False)
    program.state["w"] = [fits]
    with pytest.raises(gd.DTypeError, match=f"state 'w'.*too large for {dtype}"):
        program.state["w"] = [too_large]
    assert program.state["w"] == [fits]

"""What exceptions know of themselves, beside their text."""

import pickle

import pytest

import graphdrop as gd
from graphdrop import layers
from graphdrop.base.errors import blame_of


@pytest.mark.parametrize(
    "fail",
    [
        lambda x: x @ x,
        lambda x: x[0, 0, 0],
        lambda x: layers.fc(x, 2, act="rleu"),
        lambda x: gd.Executor().run(
            feed={"x": [[1, 2, 3]] * 2, "i": [5]},
            fetch_list=[layers.gather(x, gd.data("i", [1], "int64"))],
        ),
    ],
)
def test_the_reason_and_the_line_survive_pickling(fail):
    with pytest.raises(ValueError, match="built at") as caught:
        fail(gd.data("x", [2, 3]))
    copy = pickle.loads(pickle.dumps(caught.value))
    reason, location = blame_of(copy)
    assert type(copy) is caught.type
    assert str(copy) == str(caught.value) == f"{reason}\n  built at {location}"
    assert "test_errors.py:" in location
    assert "built at" not in reason


def test_a_name_that_reads_like_a_location_does_not_hide_the_line():
    with pytest.raises(gd.ShapeError, match=r"\n  built at .*test_errors.py"):
        gd.data("built at", [2])[0, 0]

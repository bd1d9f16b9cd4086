"""An op keeps its own copy of each attribute, and tells apart any two that differ."""

import dataclasses
import threading

import numpy as np
import pytest

import graphdrop as gd
from graphdrop import layers, passes, testing


@dataclasses.dataclass
class Settings:
    table: np.ndarray


def table_in(by):
    if isinstance(by, np.ndarray):
        return by
    if isinstance(by, Settings):
        return by.table
    return table_in(by[0])


@gd.op
def shifted(x, *, by):
    return x + table_in(by)


@gd.op
def passed_through(x, *, option=None, act=layers.tanh):
    return act(x)


WRITABLE = [lambda a: a, lambda a: [a], lambda a: {0: a}, lambda a: ({0: [a]},)]


def tables():
    first, second = np.zeros((2, 2000), "float32")
    second[1000] = 1
    return first, second


@pytest.mark.parametrize("wrap", [*WRITABLE, Settings])
def test_tables_that_differ_in_the_middle_make_two_ops_that_never_change(exe, program, wrap):
    x, (first, second) = gd.data("x", [2000]), tables()
    program.outputs = [shifted(x, by=wrap(first)), shifted(x, by=wrap(second))]
    first[:] = second[:] = 7
    for copy in (program, passes.merge_duplicates(program)):
        np.testing.assert_array_equal(exe.run(copy, {"x": np.zeros(2000)}), tables())


@pytest.mark.parametrize("wrap", [*WRITABLE, Settings])
def test_a_diff_sees_the_middle(wrap):
    programs = [gd.Program(seed=1), gd.Program(seed=1)]
    for program, table in zip(programs, tables(), strict=True):
        with gd.program_guard(program):
            shifted(gd.data("x", [2000]), by=wrap(table), name="y")
    assert testing.diff(*programs).summary == "~1 shifted"


@pytest.mark.parametrize("wrap", WRITABLE)
def test_text_and_files_hold_the_whole_table(exe, program, wrap, tmp_path):
    table = tables()[1]
    shifted(gd.data("x", [2000]), by=wrap(table))
    gd.save(program, tmp_path / "model")
    for copy in (gd.parse(str(program)), gd.load(tmp_path / "model")):
        assert not testing.diff(program, copy)
        np.testing.assert_array_equal(exe.run(copy, {"x": np.zeros(2000)})[0], table)


@pytest.mark.parametrize(
    "option", [{"a": 1, "#": {"b": -0.0}}, {3, "x"}, set(), {}, slice(1, None), np.dtype("int32")]
)
def test_containers_come_back_from_text(program, option):
    passed_through(gd.data("x", [1]), option=option)
    assert gd.parse(str(program)).ops[0].attrs["option"] == option


def test_an_ops_attributes_cannot_be_changed_through_it():
    option = {"table": np.zeros(2), "names": {"a"}}
    kept = passed_through(gd.data("x", [1]), option=option).producer.attrs["option"]
    option["names"].add("b")
    assert kept["names"] == {"a"}
    with pytest.raises(TypeError):
        kept["more"] = 1
    with pytest.raises(ValueError, match="read-only"):
        kept["table"][0] = 1


def test_a_function_runs_but_is_refused_before_a_file_is_lost(exe, program, tmp_path):
    x = gd.data("x", [1])
    program.outputs = [passed_through(x, act=act) for act in (layers.relu, lambda x: x * 3)]
    assert [y.item() for y in exe.run(program, {"x": [-2]})] == [0, -6]
    with pytest.raises(TypeError, match="passed_through's attribute act=<relu"):
        gd.save(program, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_copied_is_refused():
    x = gd.data("x", [1])
    for option in (threading.Lock(), np.array([[], [1]], object), x):
        with pytest.raises(TypeError, match=r"passed_through cannot keep a copy .* as option"):
            passed_through(x, option=option)


def test_an_attribute_called_stream_is_part_of_the_key():
    @gd.op
    def first_rows(x, *, stream):
        return x[:stream]

    x = gd.data("x", [9])
    assert [first_rows(x, stream=count).shape for count in (1, 2)] == [(1,), (2,)]

"""Whatever a file holds, it is read or refused, quickly and in little memory."""

import json
import sys
import tracemalloc

import pytest
from support import run_python

import graphdrop as gd
from graphdrop import dl4j, schedules
from graphdrop.ir import parsing


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_altered_texts_files_and_json_are_read_or_get_a_format_error(tmp_path, rounds):
    code = "import sys; sys.path.append('tests'); import fuzzing; fuzzing.main(*sys.argv[1:])"
    *faults, tally = run_python(code, tmp_path, rounds, 0).splitlines()
    assert faults == []
    readers, outcomes = ("parse", "export", "load", "from_json"), ("read", "refused")
    assert json.loads(tally).keys() == {f"{a} {b}" for a in readers for b in outcomes}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("parameter %w: f64[400000000]", "the state would hold over"),
        (f"parameter %w: f32[0,{2**64}]", "elements"),
        (f"input %y: f32[{'1,' * 65}]", "at most 64 axes"),
        (f"input %y: f32[{'*'.join(['9' * 4000] * 99)}]", "cannot read"),
        ("input %y: f32[True]", "True cannot be a size"),
        ("input %y: f32[size(1)]", "must be a string"),
        (f"%y = broadcast_to(%x, shape=[{2**62}, 4])", "elements"),
        (f"%y = scale(%x, scale={'-' * 100_000}1)", "too long"),
        (f"%y = scale(%x, scale={'1+' * 100_000}1)", "too long"),
        (f"%y = scale(%x, scale={'[' * 101}{']' * 101})", "nest over 100"),
        (f"%y = reshape(%x, shape=[{'*'.join(f'(a{i} + b{i})' for i in range(60))}])", "a size"),
        ("%y = scale(%x, scale=2, scale=3)", "given twice"),
        ("%y = constant(value=array(1, 2))", "an array is written as"),
    ],
    ids=lambda text: text[:30],
)
def test_text_past_a_limit_is_refused(line, message):
    with pytest.raises(gd.FormatError, match=f"line 2 of the text: .*{message}"):
        gd.parse(f"input %x: f32[4]\n{line}")


def test_long_lines_and_texts_are_refused():
    with pytest.raises(gd.FormatError, match="line 1 of the text: it is over"):
        gd.parse("x" * (parsing.MAX_LINE_LENGTH + 1))
    with pytest.raises(gd.FormatError, match="^the text is over"):
        gd.parse("\n" * (parsing.MAX_TEXT_LENGTH + 1))


@pytest.mark.parametrize(
    "huge",
    [
        "fill_constant(shape=[1000000, 1000000], dtype='float32', value=1)",
        "iota(shape=[1000000, 1000000])",
        "broadcast_to(%c, shape=[1000000, 1000000, 1])",
        "one_hot(%c, depth=1000000000000)",
        "iota(shape=[0, 100000000000], axis=1)",
        "pool2d(%pixel, pool_size=[1, 2000001], pool_padding=[0, 1000000])",
    ],
)
def test_folding_never_fills_a_huge_tensor(huge):
    text = f"""
        %c = constant(value=array("i64[1]", [3]))
        %pixel = constant(value=array("f32[1,1,1,1]", [3]))
        %a = {huge}
        %b = abs(%a)
        %y = reduce_sum(%b)
    """
    tracemalloc.start()
    try:
        assert gd.optimize_for_inference(gd.parse(text), "y").outputs[0].name == "y"
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


def test_text_pasted_from_a_page_reads_like_clean_text():
    text = "input %x: f32[n, 4] # a\x0cb\u2028c\r%y = scale(%x, scale = 2, bias = 1)"
    assert str(gd.parse(text.replace(" ", "\xa0"))) == str(gd.parse(text))


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16-le"])
def test_json_reads_the_same_however_it_was_saved(encoding):
    dropout = dl4j.Dropout(schedules.Map("epoch", {0: 0.9, 3: 0.5}))
    loose = json.dumps(json.loads(dropout.to_json()), indent="\t", separators=(" , ", " : "))
    typed = "\ufeff\r\n" + loose.replace("\n", " \r\n\r\n") + "\r\n"
    assert dl4j.IDropout.from_json(typed.encode(encoding) if encoding else typed) == dropout


def test_json_past_a_limit_is_refused():
    entries = json.loads(dl4j.Dropout(schedules.Fixed(0.5)).to_json())
    (key,) = (key for key, value in entries.items() if isinstance(value, dict))
    for _ in range(60):
        ramp = "org.nd4j.linalg.schedule.RampSchedule"
        entries[key] = {"@class": ramp, "baseSchedule": entries[key], "numIter": 1}
    for text, message in [
        (json.dumps(entries), "nest over 32"),
        ("[" * 10**6, "recursion"),
        (" " * (1 << 24) + "{}", "is over"),
    ]:
        with pytest.raises(gd.FormatError, match=message):
            dl4j.IDropout.from_json(text)

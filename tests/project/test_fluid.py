"""The porting guide's promise, against what `tests/fluid/record.py` saw Paddle 1.8.5 do."""

import inspect
import json
import math
import re
from operator import attrgetter

import numpy as np
import pytest
from fluid.calls import CALLS, FEED, INITIALIZERS, OPTIMIZERS, digest, regression, wave
from support import ROOT

import graphdrop as gd
from graphdrop import layers
from graphdrop.base import fluid_names

FACTS = json.loads((ROOT / "tests" / "fluid" / "recorded.json").read_text())
NAMES = [key for key in FACTS if "(" not in key and key != "__all__"]


def error_of(name):
    try:
        attrgetter(name)(gd)
    except AttributeError as error:
        return str(error)
    return None


def test_signatures_are_fluids_but_for_what_the_guide_lists():
    differing = set()
    for name in (name for name in NAMES if not error_of(name)):
        own = list(inspect.signature(attrgetter(name)(gd)).parameters.values())
        theirs = FACTS[name]
        if name.startswith("optimizer."):  # Its own settings are in order, and the rest keywords.
            shared = inspect.signature(gd.optimizer.Optimizer).parameters.values()
            keywords = {p.name: p for p in (*shared, *own) if p.kind is p.KEYWORD_ONLY}
            theirs = sorted(theirs, key=lambda parameter: parameter[0] in keywords)
            own = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
            own += [keywords[key] for key, *_ in theirs[len(own) :]]
        else:
            own = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        if [p.name for p in own[: len(theirs)]] != [key for key, *_ in theirs]:
            differing.add(name)
            continue
        for p, (key, *default) in zip(own, theirs, strict=False):
            if default and default != [list(p.default) if type(p.default) is tuple else p.default]:
                differing.add(f"{name}.{key}")
        assert all(p.default is not p.empty for p in own[len(theirs) :]), name
    # None is what Paddle's defaults of the first two come to: the program's mode, and training.
    assert differing == {
        "layers.dropout.is_test",
        "ParamAttr.trainable",
        "layers.arange.dtype",
        "layers.lstm",
    }


def test_every_name_that_is_left_out_says_what_to_write():
    trivia = {"ComplexVariable", "contrib", "install_check", "require_version"}
    errors = {name: error_of(name) for name in {*NAMES, *FACTS["__all__"]} - trivia}
    assert [n for n, error in errors.items() if error and "leaves out Paddle's" not in error] == []
    assert error_of("CPUPlace") == "graphdrop leaves out Paddle's CPUPlace: write Executor('cpu')"
    assert error_of("layers.nothing") == "module 'graphdrop.layers' has no attribute 'nothing'"


def test_the_advice_is_only_for_absent_names():
    assert [n for names in fluid_names.LAYERS for n in names.split() if n in vars(layers)] == []


def test_attributes_that_are_left_out_say_what_to_write(program):
    with pytest.raises(AttributeError, match=r"random_seed: write Program\(seed=n\)"):
        program.random_seed = 90
    with pytest.raises(AttributeError, match=r"layers\.stop_gradient\(x\)"):
        gd.data("x", [1]).stop_gradient = True
    assert not hasattr(program, "global_block")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("layers.where(a)", "lists the true positions"),
        ("layers.gather(x, n, 1)", "pass axis= by keyword"),
        ("layers.less_than(x, y, cond=a)", "in the place of cond; leave it out"),
        ("layers.zeros_like(x, y)", "in the place of out"),
        ("layers.accuracy(x, ids, total=n)", "in the place of total"),
        ("layers.reshape(x, n)", "such as other.shape"),
        ("layers.sequence_mask(n)", r"such as padded.shape\[1\]"),
        ("layers.data('words', [1], dtype='int64', lod_level=1)", "sequences are padded"),
        ("layers.fc([x, y], 2, param_attr=['one'])", "a param_attr for each of 2 inputs"),
        ("layers.conv2d(image, 2, 3, padding=[[0, 0], [1, 0], [0, 0], [0, 0]])", "or channels"),
        ("program_guard(Program(), Program()).__enter__()", "no startup program"),
        ("optimizer.SGD(0.1).minimize(x, Program())", "no startup program"),
        ("optimizer.SGD(0.1, regularization=0.1)", "such as regularizer.L2Decay"),
        ("ParamAttr(learning_rate=-1)", "not negative"),
    ],
)
def test_arguments_that_cannot_work_here_say_why(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(call, names())


class LayersOrAdvice:
    """`layers`, in which one that is left out does what its error says to write."""

    def __getattr__(self, name):
        if not (error := error_of(f"layers.{name}")):
            return getattr(layers, name)

        def follow(*given, **named):
            signature = FACTS[f"layers.{name}"]
            arguments = {key: default[0] for key, *default in signature if default} | named
            arguments |= zip((key for key, *_ in signature), given, strict=False)
            known = {"layers": layers, "ops": gd.ops, "math": math}
            return eval(re.search("`(.*)`", error)[1], known | arguments)

        return follow


def names():
    inputs = {name: gd.data(name, array.shape, array.dtype) for name, array in FEED.items()}
    return vars(gd) | inputs | {"layers": LayersOrAdvice()}


def set_weights(program):
    for number, weight in enumerate(program.parameters()):
        program.state[weight.name] = wave(*weight.shape, phase=number + 1)


def assert_recorded(call, arrays):
    for (shape, sums), expected in zip(map(digest, arrays), FACTS[call], strict=True):
        assert shape == expected[0]
        np.testing.assert_allclose(sums, expected[1], atol=2e-5 * max(1, *map(abs, sums)))


def test_every_shared_layer_and_every_formula_is_called():
    called = {call.partition("(")[0] for call in CALLS} | {
        "layers.data",
        "layers.lstm",
        "layers.where",
    }
    checkable = (name for name in NAMES if "`" in (error_of(name) or "`"))
    assert [n for n in checkable if n.startswith(("layers", "nets")) and n not in called] == []


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_it_does_in_paddle(program, call):
    results = eval(call, names())
    set_weights(program)
    is_values = isinstance(results, list | tuple) and isinstance(results[0], gd.Variable)
    results = results if is_values else [results]
    if isinstance(results[0], gd.Variable):
        results = gd.Executor(jit=False).run(program.clone(for_test=True), FEED, results)
    assert_recorded(call, results)


@pytest.mark.parametrize("call", OPTIMIZERS)
def test_an_optimizer_takes_paddles_steps(program, call, tmp_path):
    loss = regression(gd, gd.data("x", [None, 6]), gd.data("y", [None, 6]))
    gd.save(program, tmp_path / "model")  # A weight's own rate and penalty must last.
    program = gd.load(tmp_path / "model")
    set_weights(program)
    eval(call, vars(gd)).minimize(program.var(loss.name))
    gd.fit(gd.Executor(), program, [{"x": FEED["x"], "y": FEED["y"]}], epochs=5)
    assert_recorded(call, [program.state[weight.name] for weight in program.parameters()])


@pytest.mark.parametrize("call", INITIALIZERS)
def test_an_initializer_gives_paddles_values(program, call):
    layers.create_parameter([3, 3], name="w", attr=eval(call, vars(gd)))
    assert_recorded(call, [program.state["w"]])


@pytest.mark.parametrize("name", ["Uniform", "Normal", "TruncatedNormal", "Xavier", "MSRA"])
def test_an_initializers_seed_overrides_the_programs(name):
    def drawn(program_seed, seed):
        with gd.program_guard(gd.Program(program_seed)) as program:
            layers.create_parameter([3], name="w", attr=getattr(gd.initializer, name)(seed=seed))
        return tuple(program.state["w"])

    assert drawn(1, 7) == drawn(2, 7)
    assert len({drawn(1, 7), drawn(1, 8), drawn(1, 0), drawn(2, 0)}) == 4


def test_layers_data_puts_the_batch_first():
    assert str(layers.data("a", [3, 2]).type) == "f32[n0,3,2]"
    assert str(layers.data("b", [3, -1], dtype="int64").type) == "i64[3,n1]"
    assert str(layers.data("c", [3], False).type) == "f32[3]"

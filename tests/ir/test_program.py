import inspect
import threading

import networkx
import numpy as np
import pytest
from support import assert_same_state, batch, classifier, op_types

import graphdrop as gd
from graphdrop import layers
from graphdrop.ir import sizes


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def test_sizes_are_expressions_over_the_inputs():
    x = gd.data("x", ["n", 4, "h"])
    assert str(layers.reshape(x, [-1, x.shape[2]]).shape) == "(4*n, h)"
    assert str(layers.concat([x, x], 2)[..., ::2].shape) == "(n, 4, h)"
    assert (x.shape[2] * 4 + 2) // 2 == 2 * x.shape[2] + 1


def test_size_arithmetic_agrees_with_integers():
    rng = np.random.default_rng(0)
    operations = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b]
    operations += [sizes.floor_divide, sizes.maximum, sizes.minimum]
    for _ in range(300):
        values = {name: int(rng.integers(1, 9)) for name in "ab"}
        pool = [(sizes.symbol(name), value) for name, value in values.items()] + [(2, 2), (3, 3)]
        for operation in rng.choice(operations, 6):
            (a, left), (b, right) = (pool[i] for i in rng.integers(len(pool), size=2))
            if right:
                pool.append((operation(a, b), operation(left, right)))
        assert [sizes.Sizes(values)[size] for size, _ in pool] == [value for _, value in pool]


def test_a_shape_error_names_the_op_the_types_and_the_line(program):
    a, b = gd.data("a", [8, 3]), gd.data("b", [4, 2])
    with pytest.raises(gd.ShapeError) as error:
        (line := this_line()), layers.matmul(a, b)
    message = f"matmul(f32[8,3], f32[4,2]): the inner sizes differ: 3 and 4\n  built at {line}"
    assert str(error.value) == message


def test_a_clash_at_run_time_names_the_line_after_autodiff_and_passes(exe, program):
    x, z = gd.data("x", [None, 3]), gd.data("z", [None, 3])
    total, line = layers.dropout(x, 0.5) + z, this_line()
    model = gd.optimize_for_inference(program, gd.gradients(total * total, x))
    with pytest.raises(gd.ShapeError, match="1 and 5\n  where n0 = 1 \\(axis 0 of 'x'\\)") as error:
        exe.run(model, {"x": np.ones((1, 3)), "z": np.ones((5, 3))})
    assert str(error.value).endswith(line)


def test_a_repeated_name_gives_both_lines():
    x = gd.data("x", [None, 3])
    _, first = layers.fc(x, 2, name="layer"), this_line()
    with pytest.raises(ValueError, match=r"'layer\.w' is used twice") as error:
        (second := this_line()), layers.fc(x, 2, name="layer")
    assert first in str(error.value)
    assert second in str(error.value)


def test_a_layer_that_fails_leaves_nothing_behind(program):
    x = gd.data("x", [None, 3])
    before = str(program)
    with pytest.raises(ValueError, match="no activation named 'rleu'"):
        layers.fc(x, 2, act="rleu", name="layer")
    with pytest.raises(gd.ShapeError):
        x + np.ones(4)
    assert (str(program), list(program.state)) == (before, [])


def test_losses_never_broadcast():
    with pytest.raises(gd.ShapeError, match="labels do not match"):
        layers.square_error_cost(gd.data("a", [5, 3]), gd.data("b", [5, 1]))


def test_unknown_and_read_only_attributes_cannot_be_assigned(program):
    for target, name in [(program, "random_seed"), (program, "is_test"), (program.state, "step")]:
        with pytest.raises(AttributeError):
            setattr(target, name, 1)


def test_an_op_joins_its_inputs_program_and_unrelated_ones_do_not_mix(program):
    with gd.program_guard(gd.Program()) as other:
        x = gd.data("x", [None, 3])
    y = layers.fc(x * 2, 3)
    assert (y.program, program.ops) == (other, [])
    with pytest.raises(ValueError, match="unrelated program"):
        x + gd.data("x", [None, 3])


def test_a_clones_namesake_is_not_mistaken_for_the_original(program):
    x = gd.data("x", [3])
    clone = program.clone()
    ours = layers.exp(x, name="y")
    with gd.program_guard(clone):
        layers.log(x, name="y")
    with pytest.raises(ValueError, match="is not in this program"):
        clone.var(ours)


def test_guards_are_per_thread(program):
    seen = []
    with gd.program_guard(gd.Program()) as guarded:
        thread = threading.Thread(target=lambda: seen.append(gd.default_main_program()))
        thread.start(), thread.join()
        assert gd.default_main_program() is guarded
    assert seen[0] is not guarded
    assert gd.default_main_program() is program


def test_the_seed_fixes_the_initial_weights():
    first, again, other = (classifier(seed=seed).state["hidden.w"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert gd.Program().seed != gd.Program().seed


def test_state_is_read_as_a_copy_and_checked_when_assigned():
    state = classifier().state
    with pytest.raises(ValueError, match="read-only"):
        state["logits.b"][0] = 1
    with pytest.raises(gd.ShapeError, match=r"'logits.b' is f32\[5\], got f32\[4\]"):
        state["logits.b"] = np.ones(4, "float32")
    with pytest.raises(TypeError, match=r"got f64\[5\]"):
        state["logits.b"] = np.ones(5)
    with pytest.raises(ValueError, match=r"no state named 'logit\.b'"):
        state["logit.b"] = np.ones(5, "float32")
    with pytest.raises(ValueError, match="iteration must be from 0"):
        state.iteration = -1


def test_assignment_reaches_clones_and_compiled_callables(exe):
    program = classifier()
    predict = exe.compile(program.clone(for_test=True), ["logits"])
    predict(batch()["x"])
    bias = np.arange(5, dtype="float32")
    program.state.update({"logits.w": np.zeros((33, 5), "float32"), "logits.b": bias})
    bias[:] = 0
    np.testing.assert_array_equal(predict(batch()["x"])[0], np.tile(np.arange(5), (16, 1)))


def test_a_test_clone_has_no_training_in_it_and_changes_no_state(exe):
    program = classifier()
    early = program.clone(for_test=True)
    gd.optimizer.Adam().minimize(program.var("loss"))
    exe.run(program, batch())
    late, before = program.clone(for_test=True), program.state.snapshot()
    assert str(late) == str(early)
    for seed in range(3):
        np.testing.assert_equal(exe.run(late, batch(seed=seed)), exe.run(early, batch(seed=seed)))
    assert_same_state(program.state.snapshot(), before)


def test_default_outputs_are_the_unread_forward_results():
    program = classifier(gd.optimizer.SGD(0.1))
    assert [variable.name for variable in program.outputs] == ["loss"]
    assert {op.role for op in program.ops} == {"forward", "backward", "update"}
    program.outputs = ["logits"]
    assert [variable.name for variable in program.clone().outputs] == ["logits"]


def test_to_networkx():
    program = classifier()
    graph = program.to_networkx()
    assert networkx.is_directed_acyclic_graph(graph)
    path = networkx.shortest_path(graph, "x", "logits")
    assert [op.type for op in path[1::2]] == op_types(program)[:5]


def test_the_verifier_finds_a_broken_program():
    program = classifier()
    gd.verify(program)
    program._ops.reverse()
    with pytest.raises(gd.VerifyError, match="read before it is computed"):
        gd.verify(program)
    program._ops.reverse()
    program.var("loss").type = program.var("logits").type
    with pytest.raises(gd.VerifyError, match=r"should be f32\[\]"):
        gd.verify(program)


def test_nothing_recurses_on_depth(exe, program):
    h = x = gd.data("x", [3])
    for _ in range(1500):  # The recursion limit is 1,000.
        h = layers.negative(h)
    program.outputs = [h, *gd.gradients(h, x)]
    model = gd.optimize_for_inference(gd.parse(str(program)))
    np.testing.assert_array_equal(exe.run(model, {"x": [1, 2, 3]}), [[1, 2, 3], [1, 1, 1]])


@pytest.mark.parametrize("trains_first", [0, 1])
def test_a_snapshot_and_its_source_train_apart(exe, trains_first):
    source = classifier(gd.optimizer.Adam())
    exe.run(source, batch())
    both = source, source.extract(source.ops, source.declarations, source.outputs, snapshot=True)
    before = source.state.snapshot()
    exe.run(both[trains_first], batch())
    assert_same_state(both[1 - trains_first].state.snapshot(), before)
    exe.run(both[1 - trains_first], batch())
    assert_same_state(*(program.state.snapshot() for program in both))

import numpy as np
import pytest
from support import DOWNGRADE, UPSCALE, op_types

import graphdrop as gd
from graphdrop import layers
from graphdrop.compiler.steps import Mask

both_implementations = pytest.mark.parametrize("implementation", [DOWNGRADE, UPSCALE])


def value_and_gradient(exe, x, p, implementation, for_test=False, weights=None):
    with gd.program_guard(gd.Program(seed=3)) as program:
        source = gd.data("x", x.shape, x.dtype)
        y = layers.dropout(source, p, dropout_implementation=implementation)
        fetches = [y, *gd.gradients(y, source, None if weights is None else gd.constant(weights))]
    return exe.run(program.clone(for_test=for_test), {"x": x}, fetches)


def test_the_paddle_example_runs_in_the_default_program():
    import graphdrop as fluid

    data = fluid.data(name="data", shape=[None, 32, 32], dtype="float32")
    dropped = fluid.layers.dropout(data, dropout_prob=0.5)
    feed = {"data": np.ones((4, 32, 32), "float32")}
    (y,) = fluid.Executor().run(fluid.default_main_program(), feed, [dropped])
    assert (y.shape, y.dtype, set(y.flat)) == ((4, 32, 32), "float32", {0, 1})


@pytest.mark.parametrize(("implementation", "kept"), [(DOWNGRADE, 1), (UPSCALE, 1.25)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_p_is_the_chance_of_dropping(exe, implementation, kept, dtype):
    y, gradient = value_and_gradient(exe, np.ones(100_000, dtype), 0.2, implementation)
    assert y.dtype == dtype
    assert set(y) == {0, kept}
    assert abs((y == 0).sum() - 20_000) < 5 * (100_000 * 0.2 * 0.8) ** 0.5
    np.testing.assert_array_equal(gradient, y)


@pytest.mark.parametrize(("implementation", "factor"), [(DOWNGRADE, 0.7), (UPSCALE, 1)])
def test_value_and_gradient_in_test_mode(exe, implementation, factor):
    results = value_and_gradient(exe, np.ones(50), 0.3, implementation, for_test=True)
    np.testing.assert_array_equal(results, np.full((2, 50), factor))


@both_implementations
def test_boundary_rates(exe, implementation):
    x = np.linspace(-3, 3, 50).astype("float16")
    np.testing.assert_array_equal(value_and_gradient(exe, x, 0, implementation)[0], x)
    np.testing.assert_array_equal(value_and_gradient(exe, x, 1, implementation), np.zeros((2, 50)))
    y, _ = value_and_gradient(exe, x, 1, implementation, for_test=True)
    np.testing.assert_array_equal(y, x * (implementation == UPSCALE))


@both_implementations
def test_dropped_positions_are_zero_whatever_they_held(exe, implementation):
    x = np.resize([np.inf, -np.inf, np.nan], 300)
    kept = value_and_gradient(exe, np.ones(300), 0.5, implementation)[0] != 0
    for result in value_and_gradient(exe, x, 0.5, implementation, weights=x):
        np.testing.assert_array_equal(result, np.where(kept, x, 0))


@pytest.mark.parametrize("p", [-0.1, 1.1, float("nan")])
def test_a_rate_outside_0_to_1_is_refused_typed_or_fed(exe, program, p):
    x = gd.data("x", [3])
    with pytest.raises(ValueError, match=f"dropout_prob must be from 0 to 1, got {p}"):
        layers.dropout(x, p)
    layers.dropout(x, gd.data("p", [1]))
    with pytest.raises(ValueError, match=f"dropout_prob {p} in 'p' is out of range"):
        exe.run(program, {"x": np.ones(3), "p": p})
    assert program.state.iteration == 0


def test_a_fed_rate_follows_the_feed(exe, program):
    layers.dropout(gd.data("x", [None]), gd.data("p", []), dropout_implementation=UPSCALE)
    for p in (0.0, 0.2, 0.8, 1.0):
        (y,) = exe.run(program, {"x": np.ones(50_000), "p": p})
        assert (y == 0).mean() == pytest.approx(p, abs=0.01)
        np.testing.assert_allclose(y[y != 0] * (1 - p), 1, rtol=1e-6)


def test_wrong_arguments_name_the_cause():
    x = gd.data("x", [3])
    with pytest.raises(ValueError, match="'downgrade_in_infer', 'upscale_in_train'.*'upscale'"):
        layers.dropout(x, 0.5, dropout_implementation="upscale")
    with pytest.raises(TypeError, match="dropout_prob must be a number"):
        layers.dropout(x, "0.5")
    with pytest.raises(TypeError, match="expected floats, got int64"):
        layers.dropout(gd.data("i", [3], "int64"), 0.5)
    with pytest.raises(TypeError, match="takes Variables, got ndarray"):
        layers.dropout(np.ones(3), 0.5)
    with pytest.raises(TypeError, match="seed must be an integer"):
        layers.dropout(x, 0.5, is_test=True, seed=0.5)


def test_an_op_takes_the_programs_mode_unless_given_its_own():
    with gd.program_guard(gd.Program(is_test=True)) as program:
        x = gd.data("x", [3])
        layers.dropout(x, 0.5), layers.dropout(x, 0.5, is_test=False)
    assert [op.is_test for op in program.ops] == [True, False]
    assert 'is_test=True, dropout_implementation="downgrade_in_infer"' in str(program)


def test_the_gradient_is_the_same_op_and_so_is_the_second(exe, program):
    x = gd.data("x", [100])
    y = layers.dropout(x * x, 0.5, dropout_implementation=UPSCALE)
    (slope,) = gd.gradients(y, x)
    (curvature,) = gd.gradients(slope, x)
    forward, backward = (op for op in program.ops if op.type == "dropout")
    assert (forward.attrs, backward.role) == (backward.attrs, "backward")
    value, second = exe.run(program, {"x": np.ones(100)}, [y, curvature])
    np.testing.assert_array_equal(second, 2 * value)


def test_backward_keeps_one_bit_per_element_and_inference_none(program):
    x = gd.data("x", [1 << 20])
    y = layers.dropout(x, 0.5)
    fetches = [y, *gd.gradients(y, x)]
    training = gd.Executor().compile(program, fetches).executable.plan
    (mask,) = (step for step in training.steps if isinstance(step, Mask))
    assert [life.buffers for life in training.lifetimes] == [[mask.out]]
    assert mask.out.nbytes <= (1 << 20) // 8 + 8
    test = program.clone(for_test=True)
    assert "dropout" in op_types(test)
    assert gd.Executor().compile(test, fetches).executable.plan.lifetimes == []

"""The vector forms of C's functions, against NumPy's in a wider format."""

import numpy as np
import pytest

import graphdrop as gd
from graphdrop import ops

NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atanh": "arctanh"}
NAMES |= {name: name for name in ("sin", "cos", "tan", "sinh", "cosh")}


def awkward(dtype):
    rng, format = np.random.default_rng(0), np.finfo(dtype)
    sizes = [
        rng.random(3000),
        1 - np.logspace(-17, -1, 200),
        np.logspace(-37, 38, 3000),
        rng.uniform(0, 100, 3000),
        np.arange(0, 700_000, 211) * (np.pi / 2),
        np.log(format.max) + np.array([-1, 0.5, 0.8]),
        [0, 1, np.inf, np.nan, format.max, format.smallest_subnormal],
    ]
    return np.outer([1, -1], np.concatenate(sizes)).astype(dtype).ravel()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_each_is_within_a_few_units_in_the_last_place(program, name, dtype):
    x = awkward(dtype)
    (found,) = gd.Executor().run(program, {"x": x}, getattr(ops, name)(gd.data("x", [None], dtype)))
    with np.errstate(all="ignore"):
        expected = getattr(np, NAMES[name])(x.astype(np.longdouble)).astype(dtype)
    format, is_zero = np.finfo(dtype), expected == 0
    np.testing.assert_allclose(found, expected, 3 * format.eps, format.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(found[is_zero]), np.signbit(expected[is_zero]))


def test_fmod_is_exact(program):
    a = awkward("float32")
    b = np.random.default_rng(1).permutation(a)
    a, b = np.append(a, [6, -6, 5, np.inf, 1]), np.append(b, [3, 3, np.inf, 2, 0])
    feed = {"a": a.astype("float32"), "b": b.astype("float32")}
    (found,) = gd.Executor().run(program, feed, ops.fmod(gd.data("a", ["n"]), gd.data("b", ["n"])))
    with np.errstate(invalid="ignore"):
        expected = np.fmod(*feed.values())
    np.testing.assert_array_equal(found, expected)
    assert np.signbit(found[-5:-3]).tolist() == [False, True]


def test_a_power_is_rounded_once_and_has_the_special_cases_of_c(program):
    specials = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan])
    a, b = (each.ravel() for each in np.meshgrid(specials, specials))
    bases = awkward("float32")
    exponents = np.random.default_rng(0).normal(0, [[1], [100]], (2, len(bases))).ravel()
    a, b = np.concatenate([a, bases, bases]), np.concatenate([b, exponents], dtype="float32")
    power = ops.power(gd.data("a", ["n"]), gd.data("b", ["n"]))
    (found,) = gd.Executor().run(program, {"a": a, "b": b}, power)
    with np.errstate(all="ignore"):
        expected = np.power(a.astype("float64"), b.astype("float64")).astype("float32")
    format, is_number = np.finfo("float32"), ~np.isnan(expected)
    np.testing.assert_allclose(found, expected, format.eps, format.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))

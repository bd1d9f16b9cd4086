"""One row times a packed weight, between fences, against NumPy."""

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory
from targets import each_target
from test_matmul import whole_numbers

import graphdrop as gd
from graphdrop.devices.cpu.device import Cpu

# Around the ends of a chunk, a segment, a vector, a strip, a panel, and the sums held at a time.
SHAPES = [(1, 5), (63, 16), (64, 65), (65, 129), (200, 800), (1025, 333), (2100, 70), (3, 8300)]


def multiplier(b, device, bias=None):
    with gd.program_guard(gd.Program(is_test=True)) as program:
        y = gd.data("a", [None, len(b)], b.dtype) @ gd.parameter("b", b)
        program.outputs = [y if bias is None else y + gd.parameter("bias", bias)]
    return gd.Executor(device).compile(program)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("at_end", [True, False])
def test_around_every_boundary_in_both_directions(target, dtype, at_end):
    for depth, columns in SHAPES:
        b, bias = (whole_numbers(s, seed=1).astype(dtype) for s in [(depth, columns), (columns,)])
        multiply = multiplier(
            b, FencedCpu(target, 3, FencedMemory(at_end)), bias if at_end else None
        )
        for density in (1, 1, 0.3, 0.3, 0):
            a = whole_numbers((1, depth), density)
            np.testing.assert_array_equal(multiply(a)[0], a @ b + bias * at_end)


@each_target
def test_a_zero_is_not_skipped_against_any_threads_infinity(target):
    a, b = whole_numbers((1, 1100), 0.2), whole_numbers((1100, 500)).astype("float32")
    a[0, [5, 1099]] = 0
    expected = a @ b
    b[5, 0], b[1099, 499], expected[0, [0, 499]] = np.inf, np.nan, np.nan
    np.testing.assert_array_equal(multiplier(b, Cpu(target, 3))(a)[0], expected)


@each_target
def test_a_row_has_the_bits_that_it_has_in_a_batch_on_any_threads(target):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "float32") for shape in [(20, 1300), (1300, 700)])
    a[0, ::3] = 0
    (whole,) = multiplier(b, Cpu(target, 1))(a)
    for threads in (1, 2, 3):
        np.testing.assert_array_equal(multiplier(b, Cpu(target, threads))(a[:1])[0], whole[:1])

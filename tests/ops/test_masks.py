"""The bits of a mask: against Philox's known answers, and against the written definition."""

import numpy as np
import pytest
from executors import on_every_device
from support import OLDER_TARGETS, reference_draw, reference_mask, reference_philox, run_python

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.base import philox
from graphdrop.devices.cpu.device import Cpu

KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def mask_of(executor, shape, p, seed=1, step=0, dtype="float32", **attrs):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        ops.dropout(gd.data("x", [None] * len(shape), dtype), dropout_prob=p, **attrs)
    program.state.iteration = step
    return executor.run(program, {"x": np.ones(shape, dtype)})[0] != 0


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, key, answer):
    halves = np.array(counter + key, "uint32").view("uint64")[:, None]
    assert np.concatenate(philox.philox(*halves)).view("uint32").tolist() == answer
    assert list(reference_philox(tuple(counter), tuple(key))) == answer


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"seed": 0}, "bfc680c4f7a67c4e"),
        ({"seed": 2**64 - 1, "step": 2**40 - 1, "stream": 2**22 - 1}, "edab8cb60dd9dc37"),
        ({"seed": 2024, "step": 3, "stream": 5, "offset": 2**32 + 3}, "6bb2bef719b85dfe"),
    ],
)
@on_every_device
def test_golden_masks(exe, options, bits):
    """Saved programs replay these. They may never change."""
    assert np.packbits(mask_of(exe, [64], 0.5, **options)).tobytes().hex() == bits


@pytest.mark.parametrize("offset", [0, 5, 2**31 - 9, 2**32 - 9, 2**35 + 1])
@on_every_device
def test_masks_follow_the_definition_at_any_offset(exe, offset):
    mask = mask_of(exe, [3, 101], 0.3, seed=2**63 + 5, step=9, stream=4, offset=offset)
    expected = reference_mask((3, 101), 0.3, 2**63 + 5, offset, stream=4, step=9)
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize("index", [0, 7, 300])
@on_every_device
def test_the_rate_is_exact_to_32_bits(exe, index):
    draw = reference_draw(index, seed=1)
    assert mask_of(exe, [301], draw / 2**32)[index]
    assert not mask_of(exe, [301], (draw + 1) / 2**32)[index]


@pytest.mark.parametrize("size", [1, 7, 255, 257, 1_000_003])
def test_masks_are_the_same_everywhere(size):
    expected = mask_of(gd.Executor(jit=False), [size], 0.3)
    executors = [gd.Executor(threads=count) for count in (1, 2, 8)]
    for executor in executors + [gd.Executor(Cpu(target, 2)) for target in OLDER_TARGETS]:
        np.testing.assert_array_equal(mask_of(executor, [size], 0.3), expected)


@pytest.mark.parametrize("size", [1, 7, 256, 1_000_000, 1_000_003])
@pytest.mark.parametrize("jit", [True, False])
def test_the_gpu_draws_the_cpus_masks(cupy, jit, size):
    on_gpu = mask_of(gd.Executor("gpu", jit), [size], 0.3, step=5)
    np.testing.assert_array_equal(on_gpu, mask_of(gd.Executor(), [size], 0.3, step=5))


@pytest.mark.parametrize("p", [1e-4, 0.5, 0.9999])
@on_every_device
def test_masks_do_not_depend_on_dtype(exe, p):
    masks = [mask_of(exe, [100_000], p, dtype=d) for d in ("float16", "float32", "float64")]
    np.testing.assert_array_equal(masks[0], masks[1])
    np.testing.assert_array_equal(masks[2], masks[1])


def test_a_tiny_rate_still_drops():
    dropped = (~mask_of(gd.Executor(), [40_000_000], 1e-6, dtype="float16")).sum()
    assert abs(dropped - 40) < 5 * 40**0.5


@on_every_device
def test_masks_follow_the_logical_index_not_the_layout(exe, program):
    layers.dropout(gd.data("x", [None, None]).T, 0.5)
    (y,) = exe.run(program, {"x": np.ones((37, 19), order="F")})
    np.testing.assert_array_equal(y, reference_mask((19, 37), 0.5, program.seed))


@pytest.mark.parametrize("seed", [0, 100])
def test_each_step_has_a_new_mask_that_another_process_repeats(seed):
    code = f"""
import graphdrop as gd
program = gd.reset_default_program(seed={seed})
gd.layers.dropout(gd.data("x", [1000]), 0.5)
for _ in range(5):
    print(*gd.Executor().run(program, {{"x": [1] * 1000}})[0])
"""
    masks = np.array([line.split() for line in run_python(code).splitlines()], float)
    assert len(np.unique(masks, axis=0)) == 5
    expected = [mask_of(gd.Executor(jit=False), [1000], 0.5, seed, step) for step in range(5)]
    np.testing.assert_array_equal(masks, expected)


@pytest.mark.parametrize("seed", [0, 9])
@on_every_device
def test_a_seed_on_the_op_freezes_its_mask(exe, seed):
    with gd.program_guard(gd.Program()) as program:
        x = gd.data("x", [200])
        layers.dropout(x, 0.5, seed=seed), layers.dropout(x, 0.5, seed=seed)
    expected = reference_mask([200], 0.5, seed, flags=2**63)
    for _ in range(2):
        np.testing.assert_array_equal(exe.run(program, {"x": np.ones(200)}), [expected] * 2)


@on_every_device
def test_monte_carlo_draws_have_their_own_counter_and_masks(exe, program):
    layers.dropout(gd.data("x", [200]), 0.5)
    sampler = program.clone(for_test=True, keep_dropout=True)
    for draw in (0, 1):
        expected = reference_mask([200], 0.5, program.seed, step=draw, flags=2**62)
        np.testing.assert_array_equal(exe.run(sampler, {"x": np.ones(200)})[0], expected)
    assert (sampler.draws, program.state.iteration) == (2, 0)

"""Every sample's CUDA kernels: compiled for two GPUs, and run on the emulator.

Starting a compiler takes longer than a kernel does, so samples go in batches.
"""

import copy
import functools
import math
import re

import pytest
from emulation import cupy
from samples import all_samples
from samples.sample import SIZES
from support import batch, classifier
from sweep import TOLERANCE, assert_matches_formula, assert_matches_node_by_node, with_gradients

import graphdrop as gd
from graphdrop.compiler.steps import Kernel, Loop, MatMul, nested_steps
from graphdrop.devices.cuda.calling import Call, module_source
from graphdrop.devices.cuda.device import Gpu
from graphdrop.devices.cuda.prelude import OPTIONS
from graphdrop.ir.sizes import Sizes

BATCHES = 4
# The samples' own sizes are all awkward ones, at which no kernel can use vectors.
WHOLE_VECTORS = {"n": 8, "m": 16}
LARGE = [{"n": 1, "m": 1 << 19}, {"n": 1 << 19, "m": 3}, {"n": 700, "m": 701}]
LONG = [{"n": 1, "m": 3001}, {"n": 3000, "m": 2}]
# A step's work goes to enough threads to keep a GPU busy, or else none has more turns than this.
BUSY_THREADS, MOST_TURNS = 1 << 15, 256
UNUSED_VARIABLES_ARE_FINE = "--diag-suppress=177"
GPU = gd.Executor(DEVICE := Gpu(cupy, 0))

each_batch = pytest.mark.parametrize("number", range(BATCHES))
each_architecture = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])


def kernels_of(program, feeds):
    compiled = GPU.compile(program)
    plan, feeder = compiled.executable, compiled.feeder
    sizes = [feeder.convert(feeder.arrange(feed))[1] for feed in feeds]
    calls = [call for each in sizes for call in plan.calls(plan.plan.steps, each)]
    return {call.code for call in calls if isinstance(call, Call)}


@functools.cache
def cases_and_kernels(number):
    """A batch's (sample, dtype, program), with gradients in float32, and all their kernels."""
    samples, cases, kernels = all_samples(), [], set()
    length = -(-len(samples) // BATCHES)
    for sample in map(copy.copy, samples[number * length :][:length]):
        sample.sizes = [*sample.sizes, WHOLE_VECTORS] if sample.sizes is SIZES else sample.sizes
        for dtype in TOLERANCE:
            program = with_gradients(sample, dtype) if dtype == "float32" else sample.program(dtype)
            cases.append((sample, dtype, program))
            kernels |= kernels_of(program, sample.feeds(dtype))
    return cases, sorted(kernels)


def compiled_by_nvrtc(kernels, architecture, *options):
    """The kernels' PTX, once they have gone all the way to machine code without a warning."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="there is no NVRTC for this system")

    def output(size_of, read):
        text = bytearray(size_of(program)[1])
        read(program, text)
        return bytes(text).rstrip(b"\0")

    options = (*OPTIONS, f"-arch={architecture}", UNUSED_VARIABLES_ARE_FINE, *options)
    words = [word.encode() for word in options]
    _, program = nvrtc.nvrtcCreateProgram(module_source(kernels).encode(), b"all.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(words), words)
    log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    assert (status, log[:4000]) == (0, "")
    cubin = output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    assert {kernel.name.encode() for kernel in kernels} <= set(cubin.split(b"\0"))
    ptx = output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    nvrtc.nvrtcDestroyProgram(program)
    return ptx


@each_batch
def test_samples_match_their_formulas_and_the_reference_on_the_emulator(emulated, number):
    cases, kernels = cases_and_kernels(number)
    DEVICE.load(kernels)
    for sample, dtype, program in cases:
        emulated.machine.is_backward = dtype == "float64"
        try:
            if dtype == "float32":
                assert_matches_node_by_node(GPU, program, sample.feeds())
                assert_matches_node_by_node(gd.Executor(DEVICE, jit=False), program, sample.feeds())
            else:
                assert_matches_formula(GPU, sample, program, dtype)
        except Exception as error:
            error.add_note(f"in the sample {sample.id}, in {dtype}")
            raise


def work_of(step, sizes):
    if not isinstance(step, Kernel):
        return max(sizes[buffer.size] for buffer in step.reads + step.writes)
    shape = sizes.of(step.shape)
    return math.prod(shape) if step.limit is None else sizes[step.limit] * math.prod(shape[2:])


@each_batch
def test_at_large_sizes_no_step_is_left_to_a_few_threads(number):
    for sample, _, program in cases_and_kernels(number)[0][1 :: len(TOLERANCE)]:
        plan = GPU.compile(program).executable
        steps = [s for s in nested_steps(plan.plan.steps) if not isinstance(s, MatMul | Loop)]
        for sizes in map(Sizes, LARGE):
            for step in steps:
                threads = [c.threads for c in plan.calls([step], sizes) if isinstance(c, Call)]
                enough = min(work_of(step, sizes) // MOST_TURNS, BUSY_THREADS)
                assert max(threads, default=0) >= enough, (sample.id, sizes.symbols, step)


@pytest.mark.slow
@each_batch
def test_long_axes_give_right_values_in_few_counted_turns(emulated, number):
    cases = []
    for sample in map(copy.copy, all_samples()[number::BATCHES]):
        if sample.sizes is SIZES and sample.op != "assuming":  # That one bounds its sizes.
            sample.sizes = LONG
        cases.append((sample, with_gradients(sample, "float64")))
    DEVICE.load(set().union(*(kernels_of(program, s.feeds("float64")) for s, program in cases)))
    for sample, program in cases:
        emulated.machine.most_turns = 0
        try:
            assert_matches_node_by_node(GPU, program, sample.feeds("float64"))
            # The loops over a vector's lanes count too.
            assert emulated.machine.most_turns <= 8 * MOST_TURNS
        except Exception as error:
            error.add_note(f"in the sample {sample.id}")
            raise


@pytest.mark.slow
@each_batch
@each_architecture
def test_every_kernel_compiles(number, architecture):
    compiled_by_nvrtc(cases_and_kernels(number)[1], architecture, "--Ofast-compile=max")


@each_architecture
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_optimized_training_step_has_vectors_and_neither_atomics_nor_flushing(
    architecture, dtype
):
    kernels = kernels_of(classifier(gd.optimizer.Adam(), dtype=dtype), [batch(16)])
    ptx = compiled_by_nvrtc(kernels, architecture)
    assert re.search(r"ld\.global\S*\.v4\.[bfu]32", ptx)
    assert re.search(r"st\.global\S*\.v4\.[bfu]32", ptx)
    assert "shfl.sync.bfly" in ptx
    assert not re.search(r"\b(atom|red)\.|\.local\b|\b(add|sub|mul|div|sqrt)\S*\.ftz", ptx)

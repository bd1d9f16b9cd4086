"""The GPU as users meet it. A test that takes `cupy` runs on the emulator and on a real one."""

import functools
import multiprocessing
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from support import assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers, ops


def train(program, executor, steps, size=16):
    return [executor.run(program, batch(size, seed))[0] for seed in steps]


def assert_close_state(actual, expected, tolerance=2e-5):
    assert actual.iteration == expected.iteration
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, atol=tolerance, err_msg=name, strict=True)


class OnlyDlpack:
    """Another library's array."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("size", [16, 1001])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 4e-3)])
def test_training_follows_the_cpu(cupy, jit, size, dtype, tolerance):
    ours, reference = (classifier(gd.optimizer.Adam(0.01), dtype=dtype) for _ in range(2))
    losses = train(ours, gd.Executor("gpu", jit), range(4), size)
    np.testing.assert_allclose(losses, train(reference, gd.Executor(), range(4), size), tolerance)
    assert_close_state(ours.state, reference.state, tolerance)


@pytest.mark.parametrize("jit", [True, False])
def test_training_moves_between_devices_and_through_files(cupy, jit, tmp_path):
    cpu, gpu = gd.Executor(), gd.Executor("gpu", jit)
    moved, reference = (classifier(gd.optimizer.Adam(0.01)) for _ in range(2))
    for step, executor in enumerate([cpu, gpu, gpu, cpu, gpu]):
        train(moved, executor, [step])
    for step, executor in enumerate([cpu, gpu], start=5):
        gd.save(moved, tmp_path / "checkpoint")
        moved = gd.load(tmp_path / "checkpoint")
        train(moved, executor, [step])
    train(reference, cpu, range(7))
    assert_close_state(moved.state, reference.state)


def test_clones_and_assignments_reach_the_gpu(cupy):
    program, gpu = classifier(gd.optimizer.SGD(0.1)), gd.Executor("gpu")
    test, x = program.clone(for_test=True), batch()["x"]
    on_gpu, on_cpu = (executor.compile(test, ["logits"]) for executor in (gpu, gd.Executor()))
    first = on_gpu(x)[0], on_cpu(x)[0]
    train(program, gpu, range(2))
    np.testing.assert_allclose(on_gpu(x), on_cpu(x), atol=1e-5)
    assert not np.allclose(on_gpu(x)[0], first[0], atol=1e-3)
    program.state["logits.w"] = np.zeros((33, 5), "float32")
    np.testing.assert_array_equal(on_gpu(x)[0], np.tile(program.state["logits.b"], (16, 1)))


@pytest.mark.parametrize("jit", [True, False])
def test_a_label_out_of_range_is_named_and_changes_nothing(cupy, jit):
    program, gpu, feed = classifier(gd.optimizer.Adam()), gd.Executor("gpu", jit), batch()
    train(program, gpu, [0])
    before = program.state.snapshot()
    feed["y"][3] = 2**40
    with pytest.raises(ValueError, match=rf"label {2**40} at \[3\] in 'y'"):
        gpu.run(program, feed)
    assert_same_state(program.state.snapshot(), before)


@pytest.mark.parametrize("jit", [True, False])
def test_feeds_from_any_library_and_of_any_layout_give_the_same_bits(cupy, jit):
    loss = gd.Executor("gpu", jit).compile(classifier().clone(for_test=True))
    x, y = batch().values()
    for same in (
        x.tolist(),
        x.astype(">f8"),
        OnlyDlpack(x),
        cupy.asarray(x),
        OnlyDlpack(cupy.asarray(x)),
        cupy.asarray(x, "float64"),
        cupy.asarray(x.T.copy()).transpose(),
        cupy.asarray(np.append(0, x), "float32")[1:].reshape(x.shape),
    ):
        assert loss(same, cupy.asarray(y[:, None], "uint64")) == loss(x, y)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_bfloat16_feed_is_widened(cupy, program, dtype):
    layers.abs(gd.data("x", [2], dtype))
    x = cupy.asarray(np.array([-1.5, 384], ml_dtypes.bfloat16))
    for device, feed in [("gpu", x), ("gpu", OnlyDlpack(x)), ("cpu", x)]:
        assert gd.Executor(device).run(program, {"x": feed})[0].tolist() == [1.5, 384]


def test_weights_and_constants_can_be_given_as_cupy_arrays(cupy, program):
    ones = cupy.ones((2, 2), "float32")
    y = gd.parameter("w", ones) * 2 + gd.constant(ones)
    assert gd.Executor("gpu").run(program, {}, [y])[0].tolist() == [[3, 3]] * 2
    program.state["w"] = ones * 2
    assert gd.Executor("gpu").run(program, {}, [y])[0].tolist() == [[5, 5]] * 2
    with pytest.raises(gd.DTypeError, match=r"state 'w' is f32\[2,2\], got f64"):
        program.state["w"] = ones.astype("float64")


@pytest.mark.parametrize("jit", [True, False])
def test_a_lone_negative_zero_keeps_its_sign(cupy, program, jit):
    zero = np.array(-0.0, "float32")
    zeros = gd.data("x", []), gd.parameter("w", zero), gd.constant(-0.0), ops.constant(value=zero)
    results = gd.Executor("gpu", jit).run(program, {"x": -0.0}, [1 / each for each in zeros])
    assert results == [-np.inf] * 4


@pytest.mark.parametrize("jit", [True, False])
def test_slice_bounds_past_64_bits_are_clamped(cupy, program, jit):
    x, a, far = gd.data("x", [None]), np.arange(5, dtype="float32"), 2**70
    for cut in (slice(-far, far), slice(far, -far, -1), slice(1, None, far), slice(far, 0, -far)):
        fetches = [x[cut], *gd.gradients(x[cut], x)]
        results = gd.Executor("gpu", jit).run(program, {"x": a}, fetches)
        np.testing.assert_equal(results, [a[cut], np.isin(a, a[cut])])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_cannot_reach_the_weights(cupy):
    program, context = classifier(gd.optimizer.SGD(0.1)), multiprocessing.get_context("fork")
    train(program, gd.Executor("gpu"), [0])

    def child():
        for use in (program.state.snapshot, lambda: train(program, gd.Executor(), [1])):
            with pytest.raises(RuntimeError, match='forked from one that uses the GPU.*"spawn"'):
                use()

    process = context.Process(target=child)
    process.start(), process.join()
    assert process.exitcode == 0


def test_the_cpu_takes_dlpack_too(program):
    layers.abs(gd.data("x", [2]))
    assert gd.Executor().run(program, {"x": OnlyDlpack(np.array([-1, 2]))})[0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", 1e300, "too large for float32"),
        ("float16", 70_000, "too large for float16"),
        ("int32", 2**31, "holds 2147483648, which does not fit"),
        ("int64", 0.5, r"was fed f64\[1\]"),
    ],
)
def test_a_feed_on_the_gpu_is_checked_like_one_on_the_host(cupy, program, dtype, value, message):
    layers.abs(gd.data("x", [None], dtype))
    for convert in (np.array, cupy.array):
        with pytest.raises(gd.DTypeError, match=f"'x'.*{message}"):
            gd.Executor("gpu").run(program, {"x": convert([value])})


@pytest.mark.parametrize("jit", [True, False])
def test_results_can_stay_on_the_gpu_and_alias_nothing(cupy, program, jit):
    x = gd.data("x", [None])
    fetches = [x, x * 2, gd.parameter("w", np.ones(8, "float32"))]
    run = gd.Executor("gpu", jit).compile(program, fetches, return_numpy=False)
    feed = cupy.ones(8, "float32")
    first = run(feed)
    assert {type(result) for result in first} == {cupy.ndarray}
    first[0][:] = first[2][:] = 7
    second = run(first[1])
    assert [set(array.get()) for array in (feed, first[1], *second)] == [{1}, {2}, {2}, {4}, {1}]


def test_a_gpu_plan_can_be_explained_and_profiled(cupy):
    program, gpu = classifier(gd.optimizer.Adam()), gd.Executor("gpu")
    assert 'extern "C" __global__' in gd.explain(gpu, program, batch(), code=True)
    before = program.state.snapshot()
    assert gd.profile(gpu, program, batch()).seconds > 0
    assert_same_state(program.state.snapshot(), before)


def test_threads_and_streams_can_share_a_program(cupy):
    predict = gd.Executor("gpu").compile(classifier().clone(for_test=True), ["logits"])
    inputs = [batch(64, seed)["x"] for seed in range(3)]
    expected, matches = [predict(x)[0] for x in inputs], []

    def work(i):
        with cupy.cuda.Stream(non_blocking=True):
            for _ in range(10):
                matches.append(np.array_equal(predict(cupy.asarray(inputs[i]))[0], expected[i]))

    threads = [threading.Thread(target=work, args=[i]) for i in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert matches == [True] * 30


# What follows reads the emulator's log of what a GPU would have been asked to do.


def regression(rate):
    x = gd.data("x", [None, 8])
    loss = layers.mean(layers.square(layers.fc(layers.dropout(x, rate), 4)))
    gd.optimizer.Adam().minimize(loss)
    return loss


@pytest.mark.parametrize("is_fed", [False, True])
def test_a_step_waits_only_to_check_and_moves_no_state(emulated, program, is_fed):
    loss = regression(gd.data("p", []) if is_fed else 0.5)
    step = gd.Executor("gpu").compile(program, [loss], return_numpy=False)
    feeds = {"x": emulated.ones((32, 8), "float32")}
    feeds |= {"p": emulated.full((), 0.5, "float32")} if is_fed else {}
    step(**feeds)
    emulated.machine.log.clear()
    step(**feeds)
    assert emulated.machine.count("wait") == is_fed
    assert emulated.machine.count("upload") == 1  # The seed and the step's number.


def test_work_follows_the_callers_stream_and_is_followed_by_it(emulated, program):
    run = gd.Executor("gpu").compile(program, [regression(0.5)], return_numpy=False)
    x, log = emulated.ones((32, 8), "float32"), emulated.machine.log
    with emulated.cuda.Stream(non_blocking=True) as callers:
        log.clear()
        run(x)
    assert (log[0], log[-1]) == (("follow", 0, 0, callers.ptr), ("follow", 0, callers.ptr, 0))
    assert {stream for event, _, stream, *_ in log if event != "follow"} == {0}


@pytest.mark.parametrize("jit", [True, False])
def test_a_numbered_gpu_does_all_the_work_and_takes_feeds_from_another(emulated, jit):
    programs = [classifier(gd.optimizer.Adam()) for _ in range(2)]
    feed = {name: emulated.asarray(array) for name, array in batch().items()}
    expected = gd.Executor("gpu", jit).run(programs[0], feed)
    emulated.machine.log.clear()
    (loss,) = gd.Executor("gpu:1", jit).run(programs[1], feed, return_numpy=False)
    assert {device for event, device, _ in emulated.machine.log if event != "wait"} == {1}
    assert (loss.device.id, emulated.machine.device_id, [loss.get()]) == (1, 0, expected)


def test_a_pinned_feed_is_copied_before_the_run_returns(emulated, program, monkeypatch):
    layers.abs(gd.data("x", [4]))
    x, sources, array = np.ones(4, "float32"), [], emulated.array
    monkeypatch.setattr(emulated.machine, "pinned", {x.ctypes.data})
    monkeypatch.setattr(emulated, "array", lambda a, order: sources.append(a) or array(a))
    assert gd.Executor("gpu").run(program, {"x": x})[0].tolist() == [1] * 4
    assert not any(np.shares_memory(x, source) for source in sources)


def test_many_batch_sizes_compile_two_forms_of_a_kernel_at_most(emulated):
    program, gpu = classifier(gd.optimizer.Adam()), gd.Executor("gpu")
    plan, feeder = gpu.compile(program).executable, gpu.compile(program).feeder
    sizes = [feeder.convert(list(batch(size).values()))[1] for size in range(1, 300, 3)]
    for step in plan.plan.steps:
        assert len({plan.source(step, each) for each in sizes}) <= 2


def test_without_cupy_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r'needs cupy; run `pip install "\.\[cuda13\]"`.*cuda12'):
        gd.Executor("gpu")


def test_a_missing_driver_gpu_or_library_is_named(emulated, monkeypatch):
    def fail(error):
        raise error

    runtime = emulated.cuda.runtime
    with pytest.raises(ValueError, match="no 'gpu:2': CUDA sees 2"):
        gd.Executor("gpu:2")
    with pytest.raises(ValueError, match="'cpu', 'gpu' or .*got 'cuda'"):
        gd.Executor("cuda")
    monkeypatch.setattr(emulated.cuda.nvrtc, "getVersion", lambda: fail(RuntimeError("no nvrtc")))
    with pytest.raises(ImportError, match="cannot load cuBLAS or NVRTC.*pip install"):
        gd.Executor("gpu")
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: fail(runtime.CUDARuntimeError("none")))
    with pytest.raises(RuntimeError, match=r"for CUDA 13, offers CuPy no GPU \(none\)"):
        gd.Executor("gpu")
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: 0)
    with pytest.raises(RuntimeError, match="no NVIDIA driver; install it"):
        gd.Executor("gpu", jit=False)


@pytest.mark.gpu
def test_the_emulator_offers_nothing_that_cupy_lacks():
    real = pytest.importorskip("cupy")
    from emulation import arrays, cupy

    names = [*arrays.FUNCTIONS, *(f"ndarray.{name}" for name in arrays.METHODS)]
    for name, part in vars(cupy.cuda).items():
        names += [f"cuda.{name}.{inner}" for inner in dir(part) if not inner.startswith("_")]
    for name in names:
        functools.reduce(getattr, name.split("."), real)

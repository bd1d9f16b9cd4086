"""Nothing is lost: old files open, and a save that is killed or runs out of room spoils nothing."""

import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import classifier, run_python

import graphdrop as gd
from graphdrop import storage
from graphdrop.devices import cache

# Every release must open these. Never write them again.
FORMAT_1 = Path(__file__).parent / "format1"
EXPECTED = safetensors.numpy.load_file(FORMAT_1 / "expected.safetensors")


def assert_as_expected(actual, name):
    np.testing.assert_allclose(actual, EXPECTED[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_format_1_model_gives_its_outputs(exe):
    model, checkpoint = (gd.load(FORMAT_1 / f"{n}.safetensors") for n in ("model", "checkpoint"))
    for program in (model, checkpoint.clone(for_test=True)):
        assert_as_expected(*exe.run(program, {"x": EXPECTED["x"]}, ["logits"]), "scores")


def test_a_format_1_checkpoint_goes_on_with_the_same_masks(exe):
    program, feed = gd.load(FORMAT_1 / "checkpoint.safetensors"), {n: EXPECTED[n] for n in "xy"}
    assert (program.state.iteration, program.state.epoch) == (4, 1)
    assert program.metadata == {"task": "three classes"}
    steps = [exe.run(program, feed, ["loss", "dropped", "dropped_again"]) for _ in range(2)]
    losses, *dropouts = map(np.array, zip(*steps, strict=True))
    assert_as_expected(losses, "losses")
    for name, values in zip(("dropped", "dropped_again"), dropouts, strict=True):
        np.testing.assert_array_equal(values != 0, EXPECTED[name] != 0)
        assert_as_expected(values, name)
    for name in (name for name in EXPECTED if name.startswith("after/")):
        assert_as_expected(program.state[name.removeprefix("after/")], name)


def test_format_2_keeps_loops_their_masks_and_a_calibration(exe):
    folder = FORMAT_1.with_name("format2")
    expected = safetensors.numpy.load_file(folder / "expected.safetensors")
    model, program = (gd.load(folder / f"{n}.safetensors") for n in ("model", "checkpoint"))
    feed, found = {name: expected[name] for name in ("x", "lengths", "y")}, {}
    (found["guess"],) = exe.run(model, {x.name: feed[x.name] for x in model.inputs})
    prediction = gd.mc_predict(exe, program, feed, "guess", 4)
    found["low"], _ = gd.uncertainty.Regression.of(program).interval(prediction, 0.8)
    for step in range(2):
        found[f"loss{step}"], found[f"dropped{step}"] = exe.run(program, feed, ["loss", "dropped"])
    found |= {f"after/{name}": value for name, value in program.state.items()}
    assert found.keys() == expected.keys() - feed.keys()
    for name, value in found.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_file_has_the_oldest_version_that_can_hold_it(program, tmp_path):
    def version():
        gd.save(program, tmp_path / "model")
        with safetensors.safe_open(tmp_path / "model", "numpy") as file:
            return file.metadata()["graphdrop_format"]

    x = gd.layers.relu(gd.data("x", [None]))
    assert version() == "1"
    gd.layers.scan(lambda total, row: (total + row, None), 0.0, x)
    assert version() == "2"


def test_a_file_cut_or_altered_anywhere_is_refused(tmp_path):
    contents, path = (FORMAT_1 / "model.safetensors").read_bytes(), tmp_path / "model"
    for at, byte in list(enumerate(contents))[::5]:
        for damaged in (contents[:at], contents[:at] + bytes([byte ^ 1]) + contents[at + 1 :]):
            path.unlink(missing_ok=True), path.write_bytes(damaged)
            with pytest.raises(gd.FormatError, match="damaged|format version"):
                gd.load(path)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A model that is read and hashed on several threads, its weights, and its file."""
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path / "cache"))
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.random(n, "float32") for i, n in enumerate([3, 900_001, 0, 300_000])}
    with gd.program_guard(gd.Program(seed=0)) as program:
        for name, value in weights.items():
            gd.parameter(name, value)
    gd.save(program, tmp_path / "model")
    return program, weights, tmp_path / "model"


def test_a_large_file_is_written_as_a_small_one_is(large, monkeypatch):
    program, _, path = large
    monkeypatch.setattr(storage, "_BYTES_WORTH_A_THREAD", 1 << 40)
    gd.save(program, other := path.with_name("other"))
    assert path.read_bytes() == other.read_bytes()


def test_damage_is_found_in_a_file_that_was_once_whole(large):
    _, weights, path = large
    contents, times = path.read_bytes(), path.stat()
    for _ in range(2):
        np.testing.assert_equal(dict(gd.load(path).state), weights)
    seed, half = contents.index(b"seed=0") + 5, 1 << 19
    start = len(contents) - 4 * (900_001 + 300_000)
    first, second = contents[start : start + half], contents[start + half : start + 2 * half]
    swapped = contents[:start] + second + first + contents[start + 2 * half :]
    flips = [seed, start - 1, *range(start, len(contents), 400_003), len(contents) - 1]
    flipped = (contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :] for at in flips)
    for damaged in (swapped, *flipped):
        path.write_bytes(damaged)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        with pytest.raises(gd.FormatError, match="damaged"):
            gd.load(path)


def test_a_large_model_is_saved_and_loaded_with_no_thread_to_be_had(large, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    program, weights, path = large
    monkeypatch.setattr(threading.Thread, "start", refuse)
    gd.save(program, path)
    for _ in range(2):
        np.testing.assert_equal(dict(gd.load(path).state), weights)


WRITERS = """
import os, resource, signal, sys
from pathlib import Path
import numpy as np
import graphdrop as gd
from graphdrop.base import files

def model(value):
    with gd.program_guard(gd.Program(seed=0)) as program:
        gd.data("x", [20_000]) * gd.parameter("w", np.full(20_000, value, "float32"))
    return program

old, new, path = model(1), model(2), Path(sys.argv[1]) / "model"
save, load = (gd.onnx.save, gd.onnx.load) if sys.argv[2] == "onnx" else (gd.save, gd.load)
found = lambda: set(load(path).state["w"].tolist())
save(old, path)
"""


@pytest.mark.parametrize("format", ["safetensors", "onnx"])
def test_a_save_killed_at_any_point_or_out_of_room_leaves_a_whole_file(tmp_path, format):
    code = """
def kill_at(count):
    def trace(frame, event, argument):
        nonlocal count
        if frame.f_code.co_filename == files.__file__:
            if (count := count - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
    sys.settrace(trace)

def limit_size(size, reaction):
    signal.signal(signal.SIGXFSZ, reaction)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

def status_of_save(prepare, *arguments):
    if not os.fork():
        prepare(*arguments)
        try:
            save(new, path)
        except OSError as error:
            os._exit(3 if error.filename == str(path) else 1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.wait()[1])

for size in range(0, 80_000, 19_999):
    assert status_of_save(limit_size, size, signal.SIG_IGN) == 3
    assert found() == {1} and os.listdir(path.parent) == ["model"]
for size in range(0, 80_000, 19_999):  # This signal kills it in the middle of a write.
    assert status_of_save(limit_size, size, signal.SIG_DFL) == -signal.SIGXFSZ
    assert found() == {1}
line = 0
while status_of_save(kill_at, line := line + 1):
    print(*found())
"""
    found = run_python(WRITERS + code, tmp_path, format).split()
    assert len(found) > 15
    assert found == sorted(found)
    assert set(found) == {"1.0", "2.0"}


def test_a_save_keeps_a_link_a_mode_and_a_pipe(tmp_path):
    real, link, pipe = tmp_path / ("é" * 120), tmp_path / "link", tmp_path / "pipe"
    real.touch(0o640), link.symlink_to(real), os.mkfifo(pipe)
    gd.save(classifier(), link)
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o640)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        gd.save(gd.parse(""), pipe)
        assert b"graphdrop_format" in reader.read()


def test_a_save_to_the_wrong_place_says_why(tmp_path, monkeypatch):
    with pytest.raises(IsADirectoryError, match=f"{tmp_path}'$"):
        gd.save(classifier(), tmp_path)
    with pytest.raises(ValueError, match="use graphdrop.onnx.save"):
        gd.save(classifier(), tmp_path / "model.onnx")
    gd.onnx.save(classifier(), path := tmp_path / "model.onnx")
    with pytest.raises(gd.FormatError, match="use graphdrop.onnx.load"):
        gd.load(path)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # No mode would stop root.
    with pytest.raises(PermissionError, match="read-only"):
        gd.onnx.save(classifier(), path)


KEY = cache.key_of("a kernel")


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """The file of a cached kernel, whose code is b"old"."""
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path / "cache"))
    assert cache.cached(KEY, lambda: b"old") == cache.cached(KEY, lambda: b"new") == b"old"
    (path,) = cache.directory().iterdir()
    return path


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: path.symlink_to(path.rename(path.with_name("other"))),
    ],
    ids=["cut", "empty", "anyone-may-write", "pipe", "link"],
)
def test_a_doubtful_cache_entry_is_built_again(entry, spoil):
    spoil(entry)
    assert cache.cached(KEY, lambda: b"new") == cache.cached(KEY, lambda: b"newer") == b"new"
    assert all(path.read_bytes().endswith(b"old") for path in entry.parent.glob("other"))


def test_another_users_cache_entry_is_not_loaded(entry, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert cache.cached(KEY, lambda: b"new") == b"new"


def test_a_cache_that_cannot_be_written_costs_only_time(entry, monkeypatch):
    entry.unlink(), entry.mkdir()
    assert cache.cached(KEY, lambda: b"new") == b"new"
    (entry / "file").touch()
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(entry / "file" / "cache"))
    assert cache.cached(KEY, lambda: b"new") == b"new"


def test_one_process_keeps_the_cache_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 50_000)
    notes, draft = tmp_path / "mine.kernel", tmp_path / f".{KEY[:50]}.0123abcd.tmp"
    for path in (notes, draft):
        path.touch(), os.utime(path, (0, 0))
    for i in range(200):
        cache.cached(cache.key_of(str(i)), lambda: bytes(1000))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000
    assert (notes.exists(), draft.exists()) == (True, False)

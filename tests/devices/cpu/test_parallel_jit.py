"""Other processes compile what this one would, and it does without those that fail."""

import pickle
import threading

import pytest

from graphdrop.devices import cache
from graphdrop.devices.cpu import jit, parallel_jit
from graphdrop.devices.cpu.target import host_target


@pytest.fixture
def sources(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(parallel_jit, "BYTES_PER_HELPER", 1)
    return [f"define i64 @entry() {{ ret i64 {i} }} ; {tmp_path}" for i in range(3)]


def test_a_helper_gives_the_same_machine_code(sources, monkeypatch):
    def until_all_are_taken():
        yield from sources
        assert all(taken.acquire(timeout=60) for _ in sources)

    taken, dump = threading.Semaphore(0), pickle.dump
    monkeypatch.setattr(pickle, "dump", lambda *arguments: dump(*arguments) or taken.release())
    expected = [jit.compile_object(source, host_target()) for source in sources]
    monkeypatch.setattr(jit, "compile_object", None)
    assert list(parallel_jit.load_all(until_all_are_taken(), host_target(), threads=2)) == sources
    assert [cache.read(jit._key(source, host_target())) for source in sources] == expected


def test_a_helper_that_fails_gives_no_code_and_no_error(sources, monkeypatch, tmp_path):
    monkeypatch.setattr(parallel_jit, "_SCRIPT", str(tmp_path / "missing.py"))
    loaded = parallel_jit.load_all(sources, host_target(), threads=2)
    assert len(loaded) >= len(sources) - 1
    assert all(jit.load(source, host_target()) is code for source, code in loaded.items())

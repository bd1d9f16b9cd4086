"""Turns LLVM IR into code that this process can call."""

from __future__ import annotations

import functools
import weakref

import llvmlite
from llvmlite import binding as llvm

from graphdrop.base.interruptions import fork_safe_lock
from graphdrop.devices import cache
from graphdrop.devices.cpu import codegen
from graphdrop.devices.cpu.target import Target, host_target

# LLVM compiles one module at a time. A child forked halfway through one would hang.
_lock = fork_safe_lock()


class Code:
    """A loaded function. Its memory is freed with the last reference to this object."""

    def __init__(self, machine_code: bytes, name: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        self._library = builder.export_symbol("entry").link(_linker(), name)
        self.address: int = self._library["entry"]


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_library_count = 0


@functools.lru_cache(maxsize=512)  # Keeps recent code loaded between one program and the next.
def load(source: str, target: Target) -> Code:
    """The function `entry` of `source`: already loaded, from the disk cache, or compiled now."""
    return linked(source, target)


def linked(source: str, target: Target, compiled: bytes | None = None) -> Code:
    """`load`, given what another process has `compiled`, if any has."""
    global _library_count
    key = _key(source, target)
    with _lock:
        code = _loaded.get(key)
        if code is None:
            machine_code = cache.cached(key, lambda: compiled or compile_object(source, target))
            _library_count += 1  # The linker never takes a name twice.
            code = _loaded[key] = Code(machine_code, f"kernel{_library_count}")
        return code


def is_compiled(source: str, target: Target) -> bool:
    return (key := _key(source, target)) in _loaded or cache.has(key)


def compile_object(source: str, target: Target) -> bytes:
    with _lock:
        return codegen.object_file(source, target.triple, target.cpu, target.features)


def _key(source: str, target: Target) -> str:
    return cache.key_of(llvmlite.__version__, repr(target), repr(codegen.PASSES), source)


@functools.cache
def _linker() -> llvm.LLJIT:
    # The default linker maps code and constants apart, and aborts if they land 2 GiB apart.
    host = host_target()
    return llvm.create_lljit_compiler(
        codegen.machine(host.triple, host.cpu, host.features), use_jit_link=True
    )

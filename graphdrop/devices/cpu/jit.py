"""Turns LLVM IR into code that this process can call. LLVM is imported only if it has work."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import llvmlite

from graphdrop.base.interruptions import fork_safe_lock
from graphdrop.devices import cache
from graphdrop.devices.cpu import elf
from graphdrop.devices.cpu.target import Target, host_target

_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")

# A child forked halfway through a compilation, or through an import that one needs, would hang.
lock = fork_safe_lock()


class Code:
    """A loaded function. Its memory is freed with the last reference to this object."""

    def __init__(self, key: str, machine_code: bytes) -> None:
        self.key, self._machine_code = key, machine_code
        self._memory, self.address = elf.link(machine_code) or _linked_by_llvm(machine_code)

    def __reduce__(self) -> tuple[Any, ...]:
        return _once, (self.key, functools.partial(bytes, self._machine_code))


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()  # LLVM's linker never takes a name twice.


@functools.lru_cache(maxsize=512)  # Keeps recent code loaded between one program and the next.
def load(source: str, target: Target) -> Code:
    """The function `entry` of `source`: already loaded, from the disk cache, or compiled now."""
    return linked(source, target)


def linked(source: str, target: Target, compiled: bytes | None = None) -> Code:
    """`load`, given what another process has `compiled`, if any has."""
    key = _key(source, target)
    return _once(key, lambda: cache.cached(key, lambda: compiled or compile_object(source, target)))


def is_compiled(source: str, target: Target) -> bool:
    return (key := _key(source, target)) in _loaded or cache.has(key)


def compile_object(source: str, target: Target) -> bytes:
    with lock:
        from graphdrop.devices.cpu import codegen

        return codegen.object_file(*job(source, target))


def job(source: str, target: Target) -> tuple[str, tuple[str, ...], str, str, str]:
    """The arguments of `codegen.object_file`."""
    return source, _PASSES, target.triple, target.cpu, target.features


def _key(source: str, target: Target) -> str:
    return cache.key_of(llvmlite.__version__, repr(target), repr(_PASSES), source)


def _once(key: str, machine_code: Callable[[], bytes]) -> Code:
    with lock:
        if (code := _loaded.get(key)) is None:
            code = _loaded[key] = Code(key, machine_code())
        return code


def _linked_by_llvm(machine_code: bytes) -> tuple[object, int]:
    from llvmlite import binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
    library = builder.export_symbol("entry").link(_linker(), f"kernel{next(_library_numbers)}")
    return library, library["entry"]


@functools.cache
def _linker() -> Any:
    from llvmlite import binding as llvm

    from graphdrop.devices.cpu import codegen

    # The default linker maps code and constants apart, and aborts if they land 2 GiB apart.
    host = host_target()
    return llvm.create_lljit_compiler(
        codegen.machine(host.triple, host.cpu, host.features), use_jit_link=True
    )

"""Turns LLVM IR into code that this process can call."""

from __future__ import annotations

import functools
import weakref

import llvmlite
from llvmlite import binding as llvm

from graphdrop.base.interruptions import fork_safe_lock
from graphdrop.devices import cache
from graphdrop.devices.cpu.target import Target, host_target

# LLVM compiles one module at a time. A child forked halfway through one would hang.
_lock = fork_safe_lock()

_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")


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
    global _library_count
    key = cache.key_of(llvmlite.__version__, repr(target), repr(_PASSES), source)
    with _lock:
        code = _loaded.get(key)
        if code is None:
            machine_code = cache.cached(key, lambda: compile_object(source, target))
            _library_count += 1  # The linker never takes a name twice.
            code = _loaded[key] = Code(machine_code, f"kernel{_library_count}")
        return code


def compile_object(source: str, target: Target) -> bytes:
    with _lock:
        machine = _machine(target)
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    if target.triple == host_target().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="default"
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    # The default linker maps code and constants apart, and aborts if they land 2 GiB apart.
    return llvm.create_lljit_compiler(_machine(host_target()), use_jit_link=True)

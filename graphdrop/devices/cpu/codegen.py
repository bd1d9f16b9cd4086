"""LLVM IR to an object file. As a script it does so for a parent, and so imports only llvmlite."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Sequence

from llvmlite import binding as llvm


def object_file(source: str, passes: Sequence[str], triple: str, cpu: str, features: str) -> bytes:
    target = machine(triple, cpu, features)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(target.target_data)
    module.verify()
    manager = llvm.create_new_module_pass_manager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return bytes(target.emit_object(module))


@functools.cache
def machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="default"
    )


if __name__ == "__main__":
    while True:  # Until the parent closes the pipe.
        pickle.dump(object_file(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()

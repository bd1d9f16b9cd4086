"""LLVM IR to an object file. As a script it does so for a parent, and so imports only llvmlite."""

from __future__ import annotations

import functools
import pickle
import sys

from llvmlite import binding as llvm

PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")


def object_file(source: str, triple: str, cpu: str, features: str) -> bytes:
    target = machine(triple, cpu, features)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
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

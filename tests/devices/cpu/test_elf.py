"""Our linker's code does what LLVM's does, and it leaves to LLVM what it cannot link."""

import ctypes
import math

import pytest
from support import run_python

from graphdrop.devices.cpu import elf, jit
from graphdrop.devices.cpu.target import Target, host_target

is_x86_elf = host_target().triple.startswith("x86_64") and "linux" in host_target().triple
pytestmark = pytest.mark.skipif(not is_x86_elf, reason="LLVM links for this processor")

CONSTANTS_CALLS_AND_JUMPS = """
@table = private constant [3 x double] [double 0.5, double 1.5, double 2.5], align 128
declare double @cbrt(double)
declare double @atan(double)
define internal double @helper(double %x) nounwind noinline {
  %y = fmul double %x, 3.25
  ret double %y
}
define double @entry(i64 %i) nounwind {
  switch i64 %i, label %other [i64 3, label %a  i64 4, label %b  i64 5, label %c  i64 6, label %d]
a:
  %root = call double @cbrt(double 27.0) nobuiltin
  ret double %root
b:
  %angle = call double @atan(double 1.0) nobuiltin
  ret double %angle
c:
  %helped = call double @helper(double 2.0)
  ret double %helped
d:
  %address = ptrtoint ptr @table to i64
  %low = urem i64 %address, 384
  %misalignment = and i64 %low, 127
  %number = uitofp i64 %misalignment to double
  ret double %number
other:
  %at = getelementptr double, ptr @table, i64 %i
  %element = load double, ptr %at
  ret double %element
}"""
A_VARIABLE = """
@count = internal global double 1.0
define double @entry(i64 %i) nounwind {
  %old = load double, ptr @count
  %new = fadd double %old, %old
  store double %new, ptr @count
  ret double %new
}"""
AN_ADDRESS_IN_A_LIBRARY = """
declare double @cbrt(double)
define double @entry(i64 %i) nounwind {
  %cell = alloca ptr
  store volatile ptr @cbrt, ptr %cell
  %function = load volatile ptr, ptr %cell
  %root = call double %function(double 8.0)
  ret double %root
}"""


def function(address):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(address)


@pytest.mark.parametrize("link", [elf.link, jit._linked_by_llvm])
def test_code_reaches_its_constants_its_functions_and_the_c_library(link):
    _memory, address = link(jit.compile_object(CONSTANTS_CALLS_AND_JUMPS, host_target()))
    expected = [0.5, 1.5, 2.5, 3, math.pi / 4, 6.5, 0]
    assert list(map(function(address), range(7))) == pytest.approx(expected, rel=1e-15)


@pytest.mark.parametrize("source", [A_VARIABLE, AN_ADDRESS_IN_A_LIBRARY])
def test_llvm_links_any_other_code(source):
    assert elf.link(jit.compile_object(source, host_target())) is None
    code = jit.load(source, host_target())
    assert function(code.address)(0) == 2


def test_another_processors_code_is_not_linked():
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    assert elf.link(jit.compile_object("define void @entry() nounwind { ret void }", arm)) is None


def test_a_process_with_a_warm_cache_needs_no_llvm_and_no_generators(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path))
    code = """
import sys, graphdrop as gd
from graphdrop.devices.cpu.target import host_target
with gd.program_guard(gd.Program(seed=0, is_test=True)) as program:
    h = gd.data("x", [None, 8])
    for _ in range(30):
        h = gd.layers.fc(h, 8, act="sigmoid")
print(host_target(), gd.Executor().run(program, {"x": [range(8)]})[0].tolist())
print(*({"llvmlite.binding", "graphdrop.devices.cpu.generators"} & set(sys.modules)), sep="\\n")
"""
    (first, *cold), (second, *warm) = (run_python(code).strip().split("\n") for _ in range(2))
    assert (second, len(cold), warm) == (first, 2, [])


def test_nor_does_a_training_step_need_llvm_once_its_kernels_are_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDROP_CACHE_DIR", str(tmp_path))
    code = """
import sys, graphdrop as gd
gd.optimizer.SGD(0.1).minimize(gd.layers.mean(gd.parameter("w", [1.0, 2.0])))
gd.Executor().run()
print("llvmlite.binding" in sys.modules)
"""
    assert [run_python(code), run_python(code)] == ["True\n", "False\n"]

"""CuPy's compiler and kernel launcher, on top of g++."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

from graphdrop.devices import cache

HERE = Path(__file__).parent
_folder = tempfile.TemporaryDirectory(prefix="graphdrop-emulation-")


def _saved(code=b""):
    with tempfile.NamedTemporaryFile(dir=_folder.name, suffix=".so", delete=False) as file:
        file.write(code)
        return Path(file.name)


def _build(source, *options):
    path = _saved()
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", f"-I{HERE}", *options, "-o", path]
    done = subprocess.run([*command, "-xc++", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return path.read_bytes()


@functools.cache
def _launcher():
    # A fortified longjmp refuses to change stacks. PyDLL keeps Python's lock, as there is one GPU.
    source = (HERE / "threads.cpp").read_text()
    code = cache.cached(cache.key_of(source), lambda: _build(source, "-O1", "-U_FORTIFY_SOURCE"))
    library = ctypes.PyDLL(_saved(code), ctypes.RTLD_GLOBAL)
    launch = library.launch
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    launch.argtypes = [pointer, integer, integer, pointer, integer, ctypes.c_bool]
    launch.restype = ctypes.c_char_p
    return launch, ctypes.c_int64.in_dll(library, "most_turns")


def build(source):
    """Stands in for a cubin: machine code, and then the source, for its kernels' signatures."""
    lean = "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-nostdlib"
    return _build(source, "-includeshim.h", "-ffp-contract=off", *lean) + source.encode()


class Library:
    def __init__(self, cubin):
        self._launch, self._most_turns = _launcher()
        self._code = ctypes.CDLL(_saved(cubin))
        found = re.findall(rb"__launch_bounds__\(BLOCK\) (\w+)\((.*)\)", cubin)
        self.parameters = {name.decode(): text.decode().split(", ") for name, text in found}

    def launch(self, name, blocks, threads, arguments, is_backward):
        """Run a kernel, and give the most turns that one of its threads took."""
        parameters = self.parameters[name]
        assert [type(argument) for argument in arguments] == [int] * len(parameters)
        assert all("*" in parameter or parameter.startswith("i64 ") for parameter in parameters)
        assert 0 < blocks < 2**31
        assert threads in range(32, 1025, 32)
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        fault = self._launch(self._code[name], blocks, threads, values, len(values), is_backward)
        assert fault is None, f"{name}: {fault.decode()}"
        return self._most_turns.value

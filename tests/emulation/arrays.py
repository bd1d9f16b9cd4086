"""CuPy's arrays. Like the real ones, they neither mix with NumPy's nor turn into them unasked."""

import ctypes
import math
import mmap
import operator
from types import SimpleNamespace

import numpy as np

from emulation.machine import machine

DLPACK_CUDA = 2
# The functions that graphdrop may take from CuPy.
FUNCTIONS = """
    abs add arange argsort broadcast_to concatenate cos cumsum divide equal exp floor floor_divide
    fmod full isfinite isinf less less_equal log logical_and logical_not logical_or matmul maximum
    minimum multiply negative nonzero not_equal ones power remainder sin sqrt stack subtract tanh
    where zeros arccos arccosh arcsin arcsinh arctan arctanh cosh sinh tan
""".split()  # noqa: SIM905
METHODS = "all any astype copy max min ravel reshape sum swapaxes transpose view".split()  # noqa: SIM905
_OPERATORS = "add sub mul and or xor lshift rshift eq ne lt le gt ge neg invert iadd".split()  # noqa: SIM905

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _unwrapped(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrapped, value))
    if isinstance(value, slice):
        for bound in (value.start, value.stop, value.step):
            if bound and not -(2**63) <= bound < 2**63:
                raise OverflowError("Python int too large to convert to C ssize_t")
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        assert value.device_id == machine.device_id, "the array is not on the current device"
        return value.host
    return value


def _wrapped(value):
    if isinstance(value, tuple):
        return tuple(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _filler(number):
    """CuPy fills with a zero by clearing the memory, whatever its sign."""
    return abs(number) if number == 0 else number


def on_device(function):
    def call(*arguments, **options):
        with np.errstate(all="ignore"):  # A GPU reports no overflow.
            return _wrapped(function(*_unwrapped(arguments), **options))

    return call


class ndarray:  # noqa: N801
    __array_ufunc__ = None

    def __init__(self, host):
        self.host, self.device_id = host, machine.device_id
        self.shape, self.dtype, self.size, self.ndim = host.shape, host.dtype, host.size, host.ndim
        self.flags, self.nbytes = host.flags, host.nbytes

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=self.device_id)

    @property
    def device(self):
        return machine.Device(self.device_id)

    def get(self):
        machine.check_process()
        machine.record("wait")
        return self.host.copy()

    def set(self, arr, stream):
        assert (type(arr), arr.dtype, arr.shape) == (np.ndarray, self.dtype, self.shape)
        machine.log.append(("upload", self.device_id, stream.ptr))
        self.host[...] = arr

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device_id

    def __dlpack__(self, **options):
        return self

    def __len__(self):
        return len(self.host)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __setitem__(self, index, value):
        on_device(operator.setitem)(self, index, _filler(value) if np.isscalar(value) else value)

    __getitem__ = on_device(operator.getitem)


for _name in METHODS:
    setattr(ndarray, _name, on_device(getattr(np.ndarray, _name)))
for _name in _OPERATORS:
    setattr(ndarray, f"__{_name}__", on_device(getattr(np.ndarray, f"__{_name}__")))


def empty(shape, dtype):
    """Memory full of NaN, right before a page that no kernel may touch."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    block[:pages] = 0xFF
    assert _mprotect(block.ctypes.data + pages, mmap.PAGESIZE, 0) == 0
    return ndarray(np.ndarray(shape, dtype, block, (pages - size) // 16 * 16))


def array(obj, dtype=None, *, order="K"):
    if not isinstance(obj, ndarray):
        machine.record("upload")
    source = _unwrapped(obj) if isinstance(obj, ndarray) else np.asarray(obj, dtype)
    copy = empty(source.shape, dtype or source.dtype)
    if source.ndim == 0 and not isinstance(obj, ndarray):
        source = _filler(source)
    with np.errstate(all="ignore"):
        copy.host[...] = source
    return copy


def asarray(a, dtype=None):
    return a if isinstance(a, ndarray) and dtype in (None, a.dtype) else array(a, dtype)


def from_dlpack(array):
    assert array.__dlpack_device__()[0] == DLPACK_CUDA, "CPU arrays cannot be directly imported"
    return array.__dlpack__(stream=1)

"""A small language for writing vector LLVM IR: values with operators, pointers and loops."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from graphdrop.ir.types import BOOL, INT32, INT64, DType

UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
Operand: TypeAlias = "Value | int | float"


@functools.cache
def element_type(dtype: DType) -> str:
    """float16 is held as its bits: it is only ever loaded, stored and converted."""
    named = {"bool": "i1", "float32": "float", "float64": "double"}
    return named.get(dtype.name, f"i{8 * dtype.itemsize}")


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _arithmetic(
    floating: str, signed: str, unsigned: str = "", reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    """An operator, from the instruction that it is for each kind of dtype."""

    def operator(self: Value, other: Operand) -> Value:
        a, b = self.code.matched(self, other)
        a, b = (b, a) if reflected else (a, b)
        instruction = {"f": floating, "i": signed}.get(a.dtype.kind, unsigned or signed)
        dtype = BOOL if "cmp" in instruction else a.dtype
        return self.code.emit(f"{instruction} {a}, {b.name}", dtype, a.lanes)

    return operator


@dataclass(slots=True, eq=False)
class Value:
    """A scalar, if `lanes` is 0, or a vector. A scalar that meets a vector is repeated."""

    code: Function
    name: str
    dtype: DType
    lanes: int = 0

    @property
    def type(self) -> str:
        return vector_type(element_type(self.dtype), self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "")
    # As in C, these two round toward zero.
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("frem", "srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return (
            self.code.emit(f"fneg {self}", self.dtype, self.lanes)
            if self.dtype.kind == "f"
            else 0 - self
        )

    def __invert__(self) -> Value:
        return self ^ True

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """`chosen` where this condition holds, and `otherwise` elsewhere."""
        a, b = self.code.matched(chosen, otherwise, self.lanes)
        return self.code.emit(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def at_most(self, bound: Operand) -> Value:
        """The lesser of the two. If this is NaN, it stays."""
        return (self > bound).select(bound, self)

    def at_least(self, bound: Operand) -> Value:
        return (self < bound).select(bound, self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call `llvm.<name>`, whose arguments and result all have this value's type."""
        arguments = [self, *(self.code.matched(self, other)[1] for other in others)]
        return self.code.call(f"llvm.{name}.{mangled(self)}", arguments, self.dtype, self.lanes)

    def converted(self, instruction: str, dtype: DType, lanes: int | None = None) -> Value:
        lanes = self.lanes if lanes is None else lanes
        target = vector_type(element_type(dtype), lanes)
        return self.code.emit(f"{instruction} {self} to {target}", dtype, lanes)

    def bits_as(self, dtype: DType, lanes: int | None = None) -> Value:
        return self.converted("bitcast", dtype, lanes)

    def resized(self, dtype: DType) -> Value:
        """This integer or boolean as an integer of another width."""
        old, new = (int(element_type(d)[1:]) for d in (self.dtype, dtype))
        extend = "sext" if self.dtype.kind == "i" else "zext"
        return self.converted("bitcast" if old == new else "trunc" if old > new else extend, dtype)

    def repeated(self, lanes: int) -> Value:
        """This scalar in every lane."""
        if self.lanes == lanes:
            return self
        one = self.code.emit(
            f"insertelement <1 x {self.type}> poison, {self}, i64 0", self.dtype, 1
        )
        return one.shuffled([0] * lanes)

    def shuffled(self, picks: Iterable[int], other: Value | None = None) -> Value:
        """The lanes `picks`, where those of `other` are numbered after this value's."""
        order = self.code.vector(list(picks), INT32)
        second = other or f"{self.type} poison"
        return self.code.emit(f"shufflevector {self}, {second}, {order}", self.dtype, order.lanes)

    def words(self) -> list[Value]:
        """These booleans as bits, 64 to a word. Wider ones than this compile to scalar code."""
        parts = (self.shuffled(range(i, i + 64)) for i in range(0, self.lanes, 64))
        return [part.bits_as(UINT64, 0) for part in parts]

    def opaque(self) -> Value:
        """This integer, hidden from strength reduction, which takes long over many addresses."""
        return self.code.emit(f'call {self.type} asm "", "=r,0"({self})', self.dtype)

    def lane(self, index: int) -> Value:
        return self.code.emit(f"extractelement {self}, i64 {index}", self.dtype)

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined, pairwise, into a scalar."""
        value = self
        while (half := value.lanes // 2) >= 1:
            value = combine(value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
        return value.lane(0)


def mangled(value: Value) -> str:
    """How an intrinsic's name spells the value's type."""
    element = element_type(value.dtype).replace("float", "f32").replace("double", "f64")
    return f"v{value.lanes}{element}" if value.lanes else element


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of an element or, if `lanes` is not 0, of one for each lane."""

    code: Function
    name: str
    dtype: DType
    lanes: int = 0

    def __str__(self) -> str:
        return f"{vector_type('ptr', self.lanes)} {self.name}"

    def __add__(self, index: Value | int) -> Pointer:
        index = self.code.value(index, INT64)
        name = self.code.assign(f"getelementptr {element_type(self.dtype)}, {self}, {index}")
        return Pointer(self.code, name, self.dtype, index.lanes)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        name = self.code.assign(f"select {condition}, {self}, {otherwise}")
        return Pointer(self.code, name, self.dtype)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.name, dtype, self.lanes)

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """`lanes` elements from here on, or one per address. Lanes outside `mask` are 0."""
        zeros = self.code.value(0, self.dtype, self.lanes or lanes)
        if mask is None and not self.lanes:
            return self.code.emit(f"load {zeros.type}, {self}, align 1", self.dtype, lanes)
        name = self._masked("gather" if self.lanes else "load", zeros)
        arguments = [self, "i32 1", mask or self.code.value(True, BOOL, self.lanes), zeros]
        return self.code.call(name, arguments, self.dtype, zeros.lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None and not self.lanes:
            self.code.write(f"store {value}, {self}, align 1")
            return
        arguments = [value, self, "i32 1", mask or self.code.value(True, BOOL, self.lanes)]
        self.code.call_void(self._masked("scatter" if self.lanes else "store", value), arguments)

    def prefetch(self, to_write: bool = False) -> None:
        """Start bringing this line into the second-level cache, or taking it from other cores."""
        self.code.call_void("llvm.prefetch.p0", [self, f"i32 {to_write:d}", "i32 2", "i32 1"])

    def _masked(self, action: str, value: Value) -> str:
        return f"llvm.masked.{action}.{mangled(value)}.{f'v{self.lanes}' if self.lanes else ''}p0"


class Cell:
    """A mutable variable. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._address = initial.code.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        return like.code.emit(f"load {like.type}, ptr {self._address}", like.dtype, like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        value.code.write(f"store {value}, ptr {self._address}")


class Function:
    """One function under construction; `str()` gives a module that defines it as `entry`."""

    def __init__(self, parameters: str, returns: str = "void") -> None:
        self._parameters, self._returns = [parameters], returns
        self._ending = "ret void" if returns == "void" else "unreachable"
        self._declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        body = "\n".join([*self._allocations, *self._lines, f"  {self._ending}"])
        header = f"define {self._returns} @entry({', '.join(self._parameters)}) nounwind {{"
        return "\n".join([*self._declarations.values(), header, body, "}"])

    def write(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = self._fresh("%v")
        self.write(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: DType, lanes: int = 0) -> Value:
        return Value(self, self.assign(instruction), dtype, lanes)

    def allocate(self, type: str) -> str:
        name = self._fresh("%cell")
        self._allocations.append(f"  {name} = alloca {type}, align 64")
        return name

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), dtype)

    def value(self, value: Operand, dtype: DType, lanes: int = 0) -> Value:
        """A number as a constant; a Value as it is, repeated if it is a scalar."""
        if isinstance(value, Value):
            return value if value.lanes else value.repeated(lanes)
        text = _literal(value, dtype)
        return Value(self, f"splat ({element_type(dtype)} {text})" if lanes else text, dtype, lanes)

    def vector(self, numbers: Sequence[int], dtype: DType) -> Value:
        items = ", ".join(f"{element_type(dtype)} {number}" for number in numbers)
        return Value(self, f"<{items}>", dtype, len(numbers))

    def joined(self, scalars: Sequence[Value]) -> Value:
        """The vector with these lanes."""
        vector = scalars[0].repeated(len(scalars))
        for lane, scalar in enumerate(scalars[1:], start=1):
            inserted = f"insertelement {vector}, {scalar}, i64 {lane}"
            vector = self.emit(inserted, vector.dtype, vector.lanes)
        return vector

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask. `count` may be below 0 or above `lanes`."""
        return self.vector(range(lanes), INT32) < count.at_most(lanes).resized(INT32)

    def matched(self, a: Operand, b: Operand, lanes: int = 0) -> tuple[Value, Value]:
        """Both as Values of one type. Two plain numbers are taken as int64."""
        if isinstance(a, Value) and isinstance(b, Value) and a.lanes == b.lanes >= lanes:
            return a, b
        known = [operand for operand in (a, b) if isinstance(operand, Value)]
        dtype = known[0].dtype if known else INT64
        lanes = max([lanes, *(value.lanes for value in known)])
        return self.value(a, dtype, lanes), self.value(b, dtype, lanes)

    def call(self, name: str, arguments: Sequence[object], dtype: DType, lanes: int = 0) -> Value:
        returns = vector_type(element_type(dtype), lanes)
        return self.emit(self._call(returns, name, arguments), dtype, lanes)

    def call_void(self, name: str, arguments: Sequence[object] = ()) -> None:
        self.write(self._call("void", name, arguments))

    def settle(self, vectors: Sequence[Value], register: str) -> None:
        """Have these computed before any later load. LLVM would load early, and then spill."""
        # The first 16 bytes fit a register on any processor, and take no instruction to get.
        parts = ", ".join(str(v.shuffled(range(16 // v.dtype.itemsize))) for v in vectors)
        constraints = ",".join([register] * len(vectors) + ["~{memory}"])
        self.write(f'call void asm sideeffect "", "{constraints}"({parts})')

    def give_back(self, value: Value | None = None) -> None:
        """Return from the function."""
        self.write(f"ret {value or 'void'}")
        self._lines.append(f"{self._fresh('after')}:")

    @contextmanager
    def when(self, condition: Value, likely: bool = True) -> Iterator[None]:
        then, end = self._fresh("then"), self._fresh("end")
        if not likely:
            condition = condition.intrinsic("expect", False)
        self.write(f"br {condition}, label %{then}, label %{end}")
        self._lines.append(f"{then}:")
        yield
        self._jump(end, land=end)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        head = self._fresh("head")
        self._jump(head, land=head)
        with self.when(condition()):
            yield
            self._jump(head, land=self._fresh("after"))

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Cell(self.value(start, INT64))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = self.emit(f"add nsw {index}, {self.value(step, INT64).name}", INT64)

    def unrolled(self, stop: Value, times: int) -> Iterator[Value]:
        """A counter for each copy of the body of a loop from 0: `times` in a turn, then singly."""
        with self.loop(0, stop & -times, times) as first:
            yield from (first + i for i in range(times))
        if times > 1:
            with self.loop(stop & -times, stop) as counter:
                yield counter

    def vectors(
        self, start: Value | int, stop: Value, lanes: int, whole: bool = True, part: bool = True
    ) -> Iterator[tuple[Value, Value | None]]:
        """A (position, mask) for each copy of a loop body: `whole` vectors, and a last `part`."""
        end = stop & -lanes
        if whole:
            with self.loop(start, end, lanes) as position:
                yield position, None
        if part:
            with self.when(end < stop):
                yield end, self.first_lanes(stop - end, lanes)

    def _jump(self, label: str, land: str) -> None:
        self._lines += [f"  br label %{label}", f"{land}:"]

    def _call(self, returns: str, name: str, arguments: Sequence[object]) -> str:
        texts = list(map(str, arguments))
        types = [t[: t.index(">") + 1] if t[0] == "<" else t.split()[0] for t in texts]
        self._declarations[name] = f"declare {returns} @{name}({', '.join(types)})"
        return f"call {returns} @{name}({', '.join(texts)})"

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"


def _literal(number: float, dtype: DType) -> str:
    if dtype.kind != "f":
        return str(int(number))
    rounded = dtype.type(number)
    if dtype.itemsize == 2:
        return str(rounded.view(np.int16))
    return f"0x{struct.pack('>d', rounded).hex()}"

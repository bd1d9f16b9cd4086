"""How every CPU kernel is called: `entry(scratch, arguments, addresses, begin, end)`.

A kernel's work is a number of independent items, of which a call does those from `begin` to
`end`. Its arguments are 64-bit integers; a buffer is passed as its place among the addresses,
and the source of a routine as the address of its code. `scratch` is the thread's own memory,
since a thread's stack may be small.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias, get_args, get_type_hints

from graphdrop.base.memory import CACHE_LINE
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.emit import UINT8, Function, Pointer, Value
from graphdrop.ir.types import INT64, DType

# Work is counted in operations on one vector. Less than this is not worth another thread.
WORK_PER_TASK = 12_000
# Room for a long row of every value in the largest kernel. Pages never touched cost nothing.
SCRATCH_BYTES = 8 << 20

Argument: TypeAlias = Buffer | int | str
Integers: TypeAlias = Annotated[Pointer, INT64]


class Call(NamedTuple):
    """A kernel with its sizes filled in. Other processes may use it, so it holds no address."""

    source: str
    arguments: Sequence[Argument]
    items: int
    work_per_item: int


class Record:
    """Arguments, which a subclass declares once for the caller and the generated code.

    A field is annotated with what the code sees: a `Value` for an integer, a `Pointer` to the
    function's elements, or `Annotated[Pointer, dtype]`. A kernel also takes a list of `n`
    integers, as `Annotated[Pointer, n]`.
    """

    _fields: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls._fields = get_type_hints(cls, include_extras=True)
        del cls._fields["_fields"]

    def __init__(self, code: KernelFunction | Routine, dtype: DType) -> None:
        for name, hint in self._fields.items():
            kind, detail = get_args(hint) or (hint, dtype)
            setattr(self, name, code.next_integer() if kind is Value else code.next_pointer(detail))

    @classmethod
    def pack(cls, **values: Any) -> list[Any]:
        """A value for each field, in the order in which the code takes them."""
        assert len(values) == len(cls._fields)
        packed = []
        for name in cls._fields:
            if type(value := values[name]) is list:
                packed += value
            else:
                packed.append(value)
        return packed


class WithScratch(Function):
    def __init__(self, parameters: Sequence[str], returns: str) -> None:
        super().__init__(", ".join(["ptr %scratch", *parameters]), returns)
        self._used = 0

    def __str__(self) -> str:
        assert self._used <= SCRATCH_BYTES
        return super().__str__().replace("SCRATCH_USED", str(self._used))

    def scratch(self, dtype: DType, count: int) -> Pointer:
        """An array that lasts until the function returns."""
        start = (Pointer(self, "%scratch", UINT8) + self._used).to(dtype)
        self._used += -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return start

    def invoke(
        self, routine: Value, record: type[Record], **fields: Pointer | Value | int
    ) -> Value:
        """Call the `Routine` at an address. It gets the scratch memory that is left."""
        rest = self.assign("getelementptr i8, ptr %scratch, i64 SCRATCH_USED")
        listed = ", ".join(f"i64 {a}" if type(a) is int else str(a) for a in record.pack(**fields))
        function = self.pointer(routine, INT64).name
        return self.emit(f"call i64 {function}(ptr {rest}, {listed})", INT64)


class Table:
    """Reads a kernel's arguments in turn."""

    def __init__(self, arguments: Pointer, addresses: Pointer) -> None:
        self._arguments, self.addresses, self._taken = arguments, addresses, 0

    def next_array(self, length: int) -> Pointer:
        self._taken += length
        return self._arguments + (self._taken - length)

    def next_integer(self) -> Value:
        return self.next_array(1).load()

    def next_integers(self, count: int) -> list[Value]:
        return [self.next_integer() for _ in range(count)]

    def next_buffer(self, dtype: DType) -> Pointer:
        return self.addresses.code.pointer((self.addresses + self.next_integer()).load(), dtype)

    def next_pointer(self, detail: DType | int) -> Pointer:
        return self.next_array(detail) if isinstance(detail, int) else self.next_buffer(detail)


class KernelFunction(WithScratch, Table):
    def __init__(self) -> None:
        tables = ["ptr noalias %arguments", "ptr noalias %addresses"]
        WithScratch.__init__(self, [*tables, "i64 %begin", "i64 %end"], returns="void")
        Table.__init__(self, *(Pointer(self, name, INT64) for name in ("%arguments", "%addresses")))
        self.begin, self.end = Value(self, "%begin", INT64), Value(self, "%end", INT64)


class Routine(WithScratch):
    """Code that kernels share, and reach through `invoke`. It gives an integer."""

    def __init__(self) -> None:
        super().__init__([], returns="i64")

    def next_integer(self) -> Value:
        return Value(self, self._parameter("i64"), INT64)

    def next_pointer(self, dtype: DType) -> Pointer:
        return Pointer(self, self._parameter("ptr"), dtype)

    def _parameter(self, type: str) -> str:
        name = f"%parameter{len(self._parameters)}"
        self._parameters.append(f"{type} {name}")
        return name

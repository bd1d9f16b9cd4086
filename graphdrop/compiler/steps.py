"""The kinds of step that a plan is made of, which is all that a device must implement."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Origin
from graphdrop.ir.primitive import Kind, Primitive
from graphdrop.ir.sizes import Dim, Shape, product
from graphdrop.ir.types import FLOAT32, FLOAT64, DType
from graphdrop.ops.primitives.ordered import cumsum
from graphdrop.ops.primitives.scalar import add

# What a kernel does besides computing. `Instruction` says what each means.
Opcode: TypeAlias = Literal["literal", "index", "load", "product", "store", "accumulate"]
WRITES = ("store", "accumulate")


class Access(NamedTuple):
    """Element `offset + sum(position * strides) + index * step` of a buffer."""

    buffer: Buffer
    offset: Dim
    strides: Shape
    # If not None, the instruction's last argument is `index`, already checked for range.
    step: Dim | None = None


class Instruction(NamedTuple):
    """One scalar operation; `arguments` are the positions of earlier ones in the body.

    `function` is an elementwise primitive, a reduction (over the serial axes), or:
    "literal", which is `value`; "index", the element number that `access` comes to; "load";
    "product", which in an epilogue is the element of the matrix product;
    "store", which sets the element that `access` names; "accumulate", which folds into it with
    the primitive `value`. `cumsum` is a scan: the total so far along the one serial axis.
    """

    function: Primitive | Opcode
    dtype: DType
    arguments: tuple[int, ...] = ()
    access: Access | None = None
    value: Any = None

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.function, Primitive) and self.function.kind is Kind.REDUCTION

    @property
    def is_scan(self) -> bool:
        return self.function is cumsum

    @property
    def is_fold(self) -> bool:
        """Whether it keeps a total through the serial loop."""
        return self.is_reduction or self.is_scan

    @property
    def combiner(self) -> Primitive:
        """What it folds its elements with."""
        if self.function == "accumulate":
            assert isinstance(self.value, Primitive)
            return self.value
        assert isinstance(self.function, Primitive)
        assert self.function.combiner
        return self.function.combiner


def access_of(step: Instruction) -> Access:
    assert step.access is not None
    return step.access


def total_dtype(reduction: Instruction) -> DType:
    """Sums run in float64, so that a long one loses nothing to its order."""
    is_widened = reduction.combiner is add and reduction.dtype == FLOAT32
    return FLOAT64 if is_widened else reduction.dtype


class Phase(NamedTuple):
    """Instructions to run once, then instructions to run at each position of the serial axes."""

    before: list[int]
    loop: list[int]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A fused loop nest over `shape`.

    Positions that differ on an axis outside `serial` are independent. Each runs `phases` in turn.
    """

    shape: Shape
    serial: frozenset[int]
    body: tuple[Instruction, ...]
    origins: tuple[Origin, ...]
    # If not None, axis 0 numbers chunks of axis 1, which ends once `limit` positions are done.
    limit: Dim | None = None

    @property
    def reads(self) -> list[Buffer]:
        return self._buffers("load", "accumulate")

    @property
    def writes(self) -> list[Buffer]:
        return self._buffers(*WRITES)

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those in memory, in the order of their first use."""
        return self._buffers("load", *WRITES)

    @property
    def pattern(self) -> Hashable:
        """Equal for kernels that do the same to different `buffers`, as a model's layers do."""
        roles = {b: (i, b.is_packed) for i, b in enumerate(self.buffers)}
        body = (
            (*step[:3], access and (roles.get(access.buffer), *access[1:]), repr(step.value))
            for step in self.body
            for access in [step.access]
        )
        return self.shape, self.serial, self.limit, *body

    @cached_property
    def varies(self) -> list[frozenset[int]]:
        """For each instruction, the axes along which its value or address changes."""
        varies: list[frozenset[int]] = []
        for instruction in self.body:
            _, _, arguments, access, _ = instruction
            own = (axis for axis, step in enumerate(access.strides if access else ()) if step != 0)
            axes = frozenset(own).union(*(varies[argument] for argument in arguments))
            axes |= self.serial if instruction.is_scan else frozenset()
            varies.append(axes - self.serial if instruction.is_reduction else axes)
        return varies

    @cached_property
    def phases(self) -> list[Phase]:
        """The body in running order. A reduction's result is there from the next phase on.

        Softmax takes three passes along its row: the first folds the maximum, the second folds
        the sum of exp(x - maximum), and the third stores the quotients. Each phase's loop
        computes again what it needs of the elements, and `before` holds what is the same for
        the whole row, such as 1 / sum. Writes come after the last load of the same elements,
        so state is updated in place.
        """
        body, ready = self.body, list[int]()
        for instruction in body:
            waits = [ready[i] + body[i].is_reduction for i in instruction.arguments]
            ready.append(max(waits, default=0))
        repeats = [
            bool(axes & self.serial) or (step.function == "accumulate" and bool(self.serial))
            for step, axes in zip(body, self.varies, strict=True)
        ]
        folds = [i for i, step in enumerate(body) if step.is_reduction]
        writes = [i for i, step in enumerate(body) if step.function in WRITES]
        last = max((ready[i] for i in folds + writes if i in folds or repeats[i]), default=0)
        for i in writes:
            ready[i] = last if repeats[i] else last + 1
        phases = []
        for phase in range(last + 2):
            now = [i for i in range(len(body)) if ready[i] == phase]
            loop = {i for i in now if i in folds or (i in writes and repeats[i])}
            for i in reversed(range(len(body))):
                if i in loop:
                    loop.update(j for j in body[i].arguments if repeats[j])
            before = [i for i in now if not repeats[i] and i not in loop]
            phases.append(Phase(before, sorted(loop)))
        return phases

    def _buffers(self, *functions: str) -> list[Buffer]:
        used = (step.access for step in self.body if step.function in functions)
        return list(dict.fromkeys(access.buffer for access in used if access))


@dataclass(frozen=True, eq=False)
class MatMul:
    """`out = a @ b` in float32 or float64, as stacks of shape [outer, inner, rows, columns].

    For a device that `reads_float16`, both operands may be float16, and `out` float32.
    `out` is contiguous. In `a` and `b`, the rows span as many axes as the device allows, and so
    do the columns. Where it allows just one, the rows' or the columns' has stride 1 or size 1.
    """

    a: View
    b: View
    out: View
    origins: tuple[Origin, ...]
    # What a `Pack` made of `b`. If given, it is read in place of `b`'s buffer.
    packed: Buffer | None = None
    # If given, `out` is not written. This takes each element instead. Its last axis is the
    # columns, and the others go through the rows of all the matrices.
    epilogue: Kernel | None = None
    # A hint that `a` comes from a rectifier or a mask.
    expects_zeros: bool = False

    @property
    def depth(self) -> Dim:
        return product(self.a.shape[len(self.a.shape) // 2 + 1 :])

    @property
    def reads(self) -> list[Buffer]:
        return [*self.operands, *(self.epilogue.reads if self.epilogue else ())]

    @property
    def operands(self) -> list[Buffer]:
        return [self.a.buffer, self.packed or self.b.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return self.epilogue.writes if self.epilogue else [self.out.buffer]


@dataclass(frozen=True, eq=False)
class Pack:
    """Fills `out` with a MatMul's `b`, in the device's own form. Only one that asks meets it."""

    b: View
    out: Buffer
    origins: tuple[Origin, ...]

    @property
    def pattern(self) -> Hashable:
        return self.out.dtype, self.b[1:]

    @property
    def reads(self) -> list[Buffer]:
        return [self.b.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Mask:
    """Fills the packed `out` with keep bits, from Philox block `first_block` on.

    The others hold one element each: float64, int64, and int64 to which `stream` is added.
    With no `rate`, `out` gets the draws themselves as int32, with their top bit flipped.
    With several `runs`, `key` and `position` hold an element for each, and `out` a row for each.
    A row is a whole number of BIT_GROUPs of elements.
    """

    rate: Buffer | None
    key: Buffer
    position: Buffer
    stream: int
    first_block: Dim
    out: Buffer
    origins: tuple[Origin, ...]
    runs: Dim = 1

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for buffer in (self.rate, self.key, self.position) if buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class TopK:
    """Fills `out` [rows, k] with the `arg_topk` of `x` [rows, length]. Both are row-major."""

    x: Buffer
    out: Buffer
    rows: Dim
    length: Dim
    k: Dim
    largest: bool
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [self.x]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]


@dataclass(frozen=True, eq=False)
class Guard:
    """Ends the run unless the one boolean in `is_valid` is true. No state is written before."""

    is_valid: Buffer
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [self.is_valid]

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(frozen=True, eq=False)
class Opaque:
    """An op that the device takes whole. Only a device that lists it in `takes_whole` meets one.

    The inputs are in memory, at any strides. Each output is all of a buffer that shares no memory
    with an input, and its last axis has stride 1. `attrs` may hold run-time sizes.
    """

    definition: OpDef
    attrs: Mapping[str, Any]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in self.inputs))

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]


class Cursor(NamedTuple):
    """In turn t, `row` starts `first + t * step` bytes into `base`. If it `alternates`, t % 2."""

    row: Buffer
    base: Buffer
    first: Dim
    step: Dim
    alternates: bool = False


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `steps` `length` times, with the cursors moved before each turn. None writes state."""

    length: Dim
    cursors: tuple[Cursor, ...]
    steps: tuple[Step, ...]
    origins: tuple[Origin, ...]
    # If given, it is these loops in one. They are independent, so each may run on its own.
    parts: tuple[Loop, ...] = ()

    @cached_property
    def reads(self) -> list[Buffer]:
        """What comes from outside it, which may be the rows of an enclosing loop."""
        own = {c.row for c in self.cursors} | {b for step in self.steps for b in step.writes}
        read = [*(c.base for c in self.cursors), *(b for step in self.steps for b in step.reads)]
        return list(dict.fromkeys(b for b in read if b not in own))

    @cached_property
    def writes(self) -> list[Buffer]:
        """Its own temporaries and rows too, so that each has a place while it runs."""
        inner = dict.fromkeys(buffer for step in self.steps for buffer in step.writes)
        filled = [c.base for c in self.cursors if c.row in inner]
        return list(dict.fromkeys([*filled, *inner, *(c.row for c in self.cursors)]))


Step = Kernel | MatMul | Pack | Mask | TopK | Guard | Opaque | Loop


def nested_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """`steps`, each loop followed by its own, to any depth."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from nested_steps(step.steps)

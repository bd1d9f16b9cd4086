"""A Program: a graph together with its state, seed and mode."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from operator import attrgetter
from types import NoneType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from graphdrop.base.arguments import checked_integer
from graphdrop.base.bounded import BoundedCache
from graphdrop.base.errors import located
from graphdrop.base.garbage import collection_paused
from graphdrop.base.interruptions import NativeCall
from graphdrop.base.philox import STEP_BITS
from graphdrop.ir import printing
from graphdrop.ir.graph import Graph
from graphdrop.ir.implicit import TEST, TRAIN, in_test_clone
from graphdrop.ir.lifetime import Remains
from graphdrop.ir.op import Op, Origin, Role, Signature, needed_ops
from graphdrop.ir.sizes import symbols_given_by, symbols_in
from graphdrop.ir.state import State
from graphdrop.ir.types import Array, check_limits, type_of
from graphdrop.ir.variable import Kind, Variable

if TYPE_CHECKING:
    import networkx

    from graphdrop.ir.definition import OpDef

T = TypeVar("T")
_PLANS_KEPT = 32
_name, _type = attrgetter("name"), attrgetter("type")

FetchList: TypeAlias = Variable | str | Iterable[Variable | str] | None


@dataclass(slots=True)
class Run:
    """One run of a program. `step` is its `state.iteration`, or a test program's `draws`."""

    program: Program
    step: int
    # Counts a training step. Whatever writes the state calls it in one go with the writes.
    finish: NativeCall = NoneType


class Program(Graph):
    """A static graph of ops, with the weights it reads and the seed of its masks.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program(seed=1)) as program:
    ...     y = gd.layers.dropout(gd.data("x", [None, 4]), 0.5)
    >>> [op.is_test for op in program.ops + program.clone(for_test=True).ops]
    [False, True]
    """

    __slots__ = (
        "_analyses",
        "_draws",
        "_is_test",
        "_outputs",
        "_seed",
        "_sizes",
        "_state",
        "_writers",
        "metadata",
        "plans",
    )

    def __init__(self, seed: int | None = None, is_test: bool = False) -> None:
        super().__init__()
        if not isinstance(is_test, bool):
            raise TypeError(f"is_test must be True or False, got {is_test!r}")
        self.seed = secrets.randbits(63) if seed is None else seed
        self._is_test = is_test
        self._state = State()
        self._draws = 0
        self._outputs: list[Variable] | None = None
        self._sizes: dict[str, Variable] = {}
        self._writers: dict[str, Op] = {}
        # Notes about the model, such as an ONNX file's. Clones and passes copy them.
        self.metadata: dict[str, str] = {}
        # Both are emptied when the program changes. Nothing in them may hold the program itself,
        # which would then wait to be collected.
        self.plans: BoundedCache[Hashable, Any] = BoundedCache(_PLANS_KEPT)
        self._analyses: dict[Hashable, Any] = {}

    def __del__(self) -> None:
        if getattr(self, "_variables", None):  # A call with wrong arguments makes none.
            with collection_paused():
                self.anchor.find = Remains(self, self._outputs)
            super().__del__()

    @property
    def is_test(self) -> bool:
        return self._is_test

    @property
    def state(self) -> State:
        return self._state

    @property
    def seed(self) -> int:
        """Fixes the masks, and the initial value of each parameter declared from now on."""
        return self._seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._seed = checked_integer("seed", value, 64)

    @property
    def draws(self) -> int:
        """How many runs of this test program have drawn masks. Setting it back replays them."""
        return self._draws

    @draws.setter
    def draws(self, value: int) -> None:
        self._draws = checked_integer("draws", value, STEP_BITS)

    @property
    def inputs(self) -> list[Variable]:
        return [variable for variable in self._variables.values() if variable.kind == "input"]

    @property
    def outputs(self) -> list[Variable]:
        """What a run fetches by default: unless assigned, the results no forward op reads."""
        if self._outputs is not None:
            return list(self._outputs)
        forward = [op for op in self._ops if op.role == "forward"]
        read = {variable for op in forward for variable in op.inputs}
        return [result for op in forward for result in op.outputs if result not in read]

    @outputs.setter
    def outputs(self, fetch_list: FetchList) -> None:
        self._outputs = None if fetch_list is None else self.fetches(fetch_list)
        self._forget()

    def parameters(self) -> list[Variable]:
        """The stored values that an optimizer will train."""
        return [variable for variable in self._variables.values() if variable.kind == "parameter"]

    def clone(self, for_test: bool = False, keep_dropout: bool = False) -> Program:
        """A copy that shares this program's state.

        `for_test` puts every op in test mode and leaves out the optimizer's work.
        `keep_dropout` does so too, but makes every dropout live, for Monte Carlo prediction.
        """
        if not (for_test or keep_dropout):
            return self.extract(self._ops, self.declarations, self.outputs)
        training = set(needed_ops(self._ops, (), {op for op in self._ops if op.role == "update"}))
        outputs = [v for v in self.outputs if not v.producer or v.producer.role != "update"]
        roots = {op for op in self._ops if op.role == "forward" or op not in training}
        ops = needed_ops(self._ops, outputs, roots)
        unread = {v for op in training for v in op.inputs if v.kind == "state"}
        unread.difference_update(outputs, *(op.inputs for op in ops))
        clone = self.blank([v for v in self.declarations if v not in unread], is_test=True)
        for op in ops:
            if op.is_test is None:
                clone.adopt(op)
            else:
                types = [x.type for x in op.inputs]
                clone.adopt(op, attrs=in_test_clone(op.definition, types, op.attrs, keep_dropout))
        clone.keep_outputs(outputs, like=self)
        return clone

    def to_networkx(self) -> networkx.DiGraph[Op | str]:
        """The data flow: each op is a node, and so is the name of each value."""
        import networkx

        graph: networkx.DiGraph[Op | str] = networkx.DiGraph()
        for name, value in self._variables.items():
            graph.add_node(name, kind=value.kind, shape=value.shape, dtype=value.dtype)
        for op in self._ops:
            graph.add_node(op, kind="op", type=op.type, role=op.role, attrs=dict(op.attrs))
            graph.add_edges_from((variable.name, op) for variable in op.inputs)
            graph.add_edges_from((op, variable.name) for variable in op.outputs)
        return graph

    # `inspection/drawing.py` supplies these.
    draw: ClassVar[Callable[..., None]]
    _repr_html_: ClassVar[Callable[[Program], str]]

    def __str__(self) -> str:
        return printing.format_program(self)

    def __repr__(self) -> str:
        return f"<Program of {len(self._ops)} ops, seed={self.seed}, is_test={self.is_test}>"

    # What follows is for layers, passes and executors.

    def fetches(self, fetch_list: FetchList) -> list[Variable]:
        """The values that `fetch_list` stands for; None means the outputs."""
        if fetch_list is None:
            return self.outputs
        if isinstance(fetch_list, Variable | str):
            return [self.var(fetch_list)]
        return [self.var(item) for item in fetch_list]

    def needed_ops(self, fetches: Iterable[Variable]) -> list[Op]:
        """The ops that a run executes: those behind `fetches` and, in training, the updates."""
        return needed_ops(self._ops, fetches, () if self._is_test else set(self._writers.values()))

    def needed_declarations(self, ops: Sequence[Op], fetches: Iterable[Variable]) -> list[Variable]:
        """The inputs and state that `ops` and `fetches` read, or take a run-time size from."""
        read = {*fetches, *(variable for op in ops for variable in op.inputs)}
        known = symbols_given_by(tuple(x.shape for x in read if x.kind == "input"))
        read.update([self._sizes[name] for op in ops for name in op.symbols - known])
        return [variable for variable in self.declarations if variable in read]

    def readers(self, variable: Variable) -> list[Op]:
        """The ops that take `variable` as an input."""
        return self.analysis(_readers).get(variable, [])

    def is_output(self, variable: Variable) -> bool:
        return variable in self.analysis(_output_set)

    def analysis(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(self, *arguments)`, worked out once for the program as it now stands."""
        key = (function, *arguments)
        if key not in self._analyses:
            self._analyses[key] = function(self, *arguments)
        result: T = self._analyses[key]
        return result

    def plan(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` compiles from the program as it now stands. Only the latest are kept."""
        found: T = self.plans.get(key) or self.plans.add(key, build())
        return found

    def differentiated(self) -> set[Op]:
        """The ops that have backward ops."""
        served = {op.origin.serves for op in self._ops if op.role == "backward"}
        return {op for op in self._ops if op.outputs and op.outputs[0].name in served}

    def writer(self, variable: Variable) -> Op | None:
        """The op that updates a stored value, if any does."""
        return self._writers.get(variable.name)

    def store(
        self, name: str, value: Array, kind: Kind, location: str, is_fixed: bool = False
    ) -> Variable:
        """Declare a stored value, and put `value` in the state: itself, if it `is_fixed`."""
        with self.transaction():
            # Not yet of its kind, or a failure would remove a clone's state of the same name.
            variable = self.declare(name, type_of(value), "result", location)
            self._state.create(name, value, location, is_fixed)
            variable.kind = kind
        return variable

    def fresh_name(self, prefix: str) -> str:
        return self.lineage.fresh(prefix, self._variables)

    def fresh_size(self) -> str:
        return self.lineage.fresh("n", self._sizes)

    def weight_generator(self) -> np.random.Generator:
        """A generator for the next parameter's initial value, fixed by the seed."""
        return np.random.default_rng([self.lineage.take("#weights"), self.seed])

    @contextmanager
    def next_draw(self) -> Iterator[int]:
        """The number of the next draw, given back if the block fails before another is taken."""
        with self._state.lock:
            draw, self._draws = self._draws, self._draws + 1
        try:
            yield draw
        except BaseException:
            with self._state.lock:
                self._draws -= self._draws == draw + 1
            raise

    def blank(
        self, declarations: Iterable[Variable], is_test: bool | None = None, snapshot: bool = False
    ) -> Program:
        """A related program with these declarations and no ops yet.

        It shares this one's state or, with `snapshot`, has its own copy of what it declares.
        """
        copy = Program(self._seed, self._is_test if is_test is None else is_test)
        copy.lineage, copy._draws, copy.metadata = self.lineage, self._draws, dict(self.metadata)
        for old in declarations:
            copy.declare(old.name, old.type, old.kind, old.location).identity = old.identity
        stored = (variable.name for variable in copy.declarations if variable.is_stored)
        copy._state = self._state.branch(stored) if snapshot else self._state
        return copy

    def extract(
        self,
        ops: Iterable[Op],
        declarations: Iterable[Variable],
        outputs: Sequence[Variable],
        snapshot: bool = False,
    ) -> Program:
        """A related program made of some of this one's parts."""
        copy = self.blank(declarations, snapshot=snapshot)
        for op in ops:
            copy.adopt(op)
        copy.keep_outputs(outputs, like=self)
        return copy

    def adopt(
        self,
        op: Op,
        attrs: Mapping[str, Any] | None = None,
        inputs: Sequence[Variable] | None = None,
    ) -> None:
        """Add a related program's op under the same names, with other attributes or inputs."""
        own, names = [*map(self.var, inputs or op.inputs)], [*map(_name, op.outputs)]
        if attrs is None and [*map(_type, own)] == [*map(_type, op.inputs)]:
            self._record(op.definition, own, op.attrs, op.origin, op.signature, names)
        else:
            self.append(op.definition, own, attrs or op.attrs, op.origin, names)
        for new, old in zip(self._ops[-1].outputs, op.outputs, strict=True):
            new.identity = old.identity

    def keep_outputs(self, outputs: Sequence[Variable], like: Program | None = None) -> None:
        """Have these outputs, assigning them only if `like`'s were or the default differs."""
        was_assigned = like is not None and like._outputs is not None
        if was_assigned or [v.name for v in self.outputs] != [v.name for v in outputs]:
            self.outputs = outputs

    def transaction(self) -> AbstractContextManager[None]:
        """Take back whatever the block adds to the program, if it fails."""
        return _Transaction(self)

    def _roll_back(self, ops: int, variables: int) -> None:
        """Keep only the first so many."""
        for name in list(self._variables)[variables:]:
            if self._variables.pop(name).is_stored:
                self._state.remove(name)
        discarded = set(self._ops[ops:])
        del self._ops[ops:]
        _unlink(discarded)
        self._writers = {name: op for name, op in self._writers.items() if op not in discarded}

    @contextmanager
    def keeping_only(self, wanted: list[Variable]) -> Iterator[None]:
        """Of the ops that the block adds, keep those behind what it puts in `wanted`."""
        start = len(self._ops)
        with self.transaction():
            yield
        added = self._ops[start:]
        self._ops[start:] = needed_ops(added, wanted)
        discarded = set(added).difference(self._ops[start:])
        for result in (y for op in discarded for y in op.outputs):
            del self._variables[result.name]
        _unlink(discarded)

    def enter_value(self, variable: Variable) -> None:
        if variable.kind == "input":
            check_limits(variable.type)
            self.lineage.input_names.add(variable.name)
            for size in symbols_given_by(variable.shape):
                self._sizes.setdefault(size, variable)
        self._variables[variable.name] = variable

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        names: Sequence[str] = (),
    ) -> tuple[Variable, ...]:
        try:
            if definition.is_open:
                inputs, attrs = definition.closed(self, inputs, attrs)
            signature = self.signature_of(definition, inputs, attrs, origin.role)
        except (ValueError, TypeError) as error:
            types = ", ".join(str(variable.type) for variable in inputs)
            located(error, origin.location, f"{definition.name}({types})")
            raise
        return self._record(definition, inputs, dict(attrs), origin, signature, names).outputs

    def take_mode(self) -> str:
        return TEST if self._is_test else TRAIN

    def take_streams(self, count: int) -> int:
        """The first of `count` streams that no op of this program or its clones has."""
        first = self.lineage.take("#streams")
        self.reserve_stream(first + count - 1)
        return first

    def reserve_stream(self, stream: int) -> None:
        self.lineage.reserve("#streams", stream)

    def signature_of(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        role: Role,
        itself: Op | None = None,
    ) -> Signature:
        """An op's signature, if it fits this program. Give `itself` if it is already in it."""
        signature = definition.infer([variable.type for variable in inputs], attrs)
        if definition.is_internal:
            raise ValueError("this op trusts its inputs, so only another op's lowering may use it")
        if attrs and (unknown := symbols_in(tuple(attrs.values())).difference(self._sizes)):
            raise ValueError(f"no input of this program has the size {min(unknown)!r}")
        if not signature.writes:
            return signature
        if role == "backward":  # It repeats a forward op, which does write.
            return signature._replace(writes=())
        written: set[Variable] = set()
        for target in (inputs[position] for position in signature.writes):
            if target in written:
                raise ValueError(f"it would update {target.name!r} twice")
            written.add(target)
            if not target.is_stored:
                raise ValueError(f"only stored values can be updated, and {target!r} is not one")
            if (earlier := self.writer(target)) and earlier is not itself:
                raise ValueError(
                    f"{target.name!r} is already updated by the {earlier.type} op "
                    f"built at {earlier.location}"
                )
        return signature

    def enter_op(self, op: Op) -> None:
        super().enter_op(op)
        for position in op.signature.writes:
            self._writers[op.inputs[position].name] = op
        self._forget()

    def _forget(self) -> None:
        self.plans.clear()
        self._analyses.clear()


class _Transaction:
    """Every op is built in one, and a generator would take four times as long."""

    def __init__(self, program: Program) -> None:
        self._program, self._start = program, (len(program._ops), len(program._variables))

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:
            self._program._roll_back(*self._start)


def _readers(program: Program) -> dict[Variable, list[Op]]:
    readers: dict[Variable, list[Op]] = {}
    for op in program.ops:
        for x in dict.fromkeys(op.inputs):
            readers.setdefault(x, []).append(op)
    return readers


def _output_set(program: Program) -> set[Variable]:
    return set(program.outputs)


def _unlink(discarded: Iterable[Op]) -> None:
    """As cycles, they would hold on to their inputs, and through those to the state."""
    for op in discarded:
        for result in op.outputs:
            result.producer = None


def checked_program(program: Program) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, got {type(program).__name__}")
    return program

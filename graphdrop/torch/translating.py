"""From a trace to a program, node by node."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from graphdrop import ops
from graphdrop.base.errors import blame_of
from graphdrop.ir.op import Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin
from graphdrop.ir.sizes import Dim, Size, is_nonnegative, symbol, symbols_in
from graphdrop.ir.types import TensorType, as_typed
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import constant
from graphdrop.ops.primitives.views import reshaped
from graphdrop.torch.example import Example, Input
from graphdrop.torch.operators.table import Result, arguments_of, reader_of
from graphdrop.torch.symbols import Symbols
from graphdrop.torch.tensors import array_of, dtype_of
from graphdrop.torch.tracing import Trace, described, is_the_models
from graphdrop.torch.weights import declare_state
from graphdrop.transforms.idioms import recognised

# The value of a node that could not be read, and of those after it.
_UNREAD = object()
_PLACES_SHOWN = 3


class Translation(NamedTuple):
    program: Program
    # By a submodule's path, the names of the values that leave it.
    results: dict[str, list[str]]


def translated(example: Example, trace: Trace, least_rows: int = 0) -> Translation:
    """`least_rows` is asked of each first axis that is a run-time size."""

    def build(aliases: dict[str, str]) -> Translation:
        with Building(program := Program(), Origin(current_origin().location)):
            return _Translator(program, trace, Symbols(aliases)).translate(example, least_rows)

    first = build({})
    return build(aliases) if (aliases := _equal_sizes(first.program)) else first


def _equal_sizes(program: Program) -> dict[str, str]:
    """For each input's size that an op needs to equal an earlier one, the name of that."""
    names = [n.name for x in program.inputs for n in x.shape if isinstance(n, Size) and n.name]
    needs = {need[:3] for op in program.ops for need in op.signature.requirements}
    return {
        late: early
        for early, late in reversed(list(combinations(dict.fromkeys(names), 2)))
        if needs & {(symbol(a), "==", symbol(b)) for a, b in ((early, late), (late, early))}
    }


def scalar(value: Variable) -> Any:
    """The number in `value`, if that is a constant of one element, and else None."""
    op = value.producer
    if op and op.definition in (ops.fill_constant, ops.constant) and set(value.shape) <= {1}:
        return None if op.symbols else as_typed(np.asarray(op.attrs["value"], value.dtype))
    return None


class _Translator:
    def __init__(self, program: Program, trace: Trace, symbols: Symbols) -> None:
        self.program, self.trace, self.symbols = program, trace, symbols
        self.here = current_origin().location
        self.nodes = list(trace.exported.graph.nodes)
        self.values: dict[Any, Any] = {}
        # For each thing that could not be read, the places where it is.
        self.problems: dict[str, list[str]] = {}

    def translate(self, example: Example, least_rows: int) -> Translation:
        self._declare(example, least_rows)
        for node in self.nodes:
            if node.op == "call_function":
                with Building(self.program, Origin(self._location(node))):
                    self.values[node] = self._attempt(node)
        if self.problems:
            raise ValueError(f"cannot read {type(example.module).__name__}:{self._listing()}")
        outputs = self._outputs()
        results = self._name_results()
        program = self.program
        updates = {op for op in program.ops if op.writes}
        kept = needed_ops(program.ops, outputs, updates)
        program = program.extract(kept, program.declarations, outputs)
        program.outputs = outputs
        return Translation(program, results)

    def _declare(self, example: Example, least_rows: int) -> None:
        placeholders = [node for node in self.nodes if node.op == "placeholder"]
        specs = zip(placeholders, self.trace.exported.graph_signature.input_specs, strict=True)
        fed = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
        inputs = [self._input(*pair) for pair in zip(example.inputs, fed, strict=True)]
        state = declare_state(self.program, self.trace.stored, self.trace.keys)
        assumptions = list(self._assumptions(example, inputs, least_rows))
        for node, x in zip(fed, inputs, strict=True):
            for margin, what, location in assumptions:
                if isinstance(margin, Size) and margin.symbols & symbols_in(x.shape):
                    with Building(self.program, Origin(location)):
                        x = ops.assuming(x, margin=margin, what=what)
            self.values[node] = x
        for node in placeholders:
            if (tensor := self.trace.tensors.get(node.name)) is not None:
                is_stored = id(tensor) in state
                self.values[node] = state[id(tensor)] if is_stored else constant(array_of(tensor))

    def _input(self, given: Input, node: Any) -> Variable:
        shape: list[Dim] = []
        for axis, size in enumerate(node.meta["val"].shape):
            if isinstance(size, int) or size.node.expr.is_Integer:
                if given.must_vary(axis):
                    raise ValueError(
                        f"dynamic_shapes asks that axis {axis} of {given.name!r} vary, "
                        f"but the module fixes it at {size}"
                    )
                shape.append(int(size))
                continue
            is_batch = axis == 0 and not self.symbols.values
            own = "batch" if is_batch else f"{given.name}_{axis}"
            name = getattr(given.axes[axis], "__name__", "")
            shape.append(self.symbols.bind(size, name if name.isidentifier() else own))
        type = TensorType(dtype_of(given.tensor), tuple(shape))
        return self.program.declare(given.name, type, "input", self.here)

    def _assumptions(
        self, example: Example, inputs: list[Variable], least_rows: int
    ) -> Iterator[tuple[Any, str, str]]:
        """The trace took one side of each branch on a size, so a run must be on that side too."""
        for condition, location in dict(self.trace.guards).items():
            if condition.free_symbols and not is_nonnegative(
                margin := self.symbols.margin(condition)
            ):
                what = f"the module was read where {self.symbols.spelt(condition)}"
                yield margin, what, location
        for given, x in zip(example.inputs, inputs, strict=True):
            for size, dim in ((x.shape[axis], dim) for axis, dim in given.axes.items()):
                if isinstance(dim.min, int) and dim.min > 0:
                    yield size - dim.min, f"dynamic_shapes has {size} >= {dim.min}", self.here
                if isinstance(dim.max, int):
                    yield dim.max - size, f"dynamic_shapes has {size} <= {dim.max}", self.here
        for rows in dict.fromkeys(x.shape[0] for x in inputs if x.ndim and least_rows):
            what = f"the module does something else where {rows} is under {least_rows}"
            yield rows - least_rows, what, self.here

    def _attempt(self, node: Any) -> Any:
        try:
            return self._read(node)
        except (ValueError, TypeError) as error:
            name = getattr(node.target, "overloadpacket", None) or node.target.__name__
            places = self.problems.setdefault(f"{name}: {blame_of(error).reason}", [])
            paths = _module_paths(node)
            places.append(described(paths[-1] if paths else "", current_origin().location))
            return _UNREAD

    def _read(self, node: Any) -> Any:
        expected: Any = node.meta.get("val")
        is_blocked = any(self.values.get(x) is _UNREAD for x in node.all_input_nodes)
        if node.target is operator.getitem:
            return _UNREAD if is_blocked else self._item(node)
        if node.target is torch.ops.aten._local_scalar_dense.default and not is_blocked:
            item = ops.stop_gradient(reshaped(self.values[node.args[0]], ()))
            self.symbols.values[expected.node.expr] = item
        if isinstance(expected, torch.SymBool | bool) or (expected is None and not node.users):
            return None  # An assertion.
        if isinstance(expected, int | float):
            return expected
        if isinstance(expected, torch.SymInt | torch.SymFloat):
            return _UNREAD if is_blocked else self.symbols.number(expected.node.expr)
        if (reader := reader_of(node.target)) is None:
            raise ValueError("graphdrop has no such operator")
        if is_blocked:
            return _UNREAD
        first = expected if torch.is_tensor(expected) else expected[0]
        result = Result(dtype_of(first), self.symbols.shape(first), node)
        args, kwargs = torch.fx.map_arg(arguments_of(node), self.values.__getitem__)
        value = reader(result, *args, **kwargs)
        return self._conformed(value, expected) if torch.is_tensor(expected) else value

    def _item(self, node: Any) -> Any:
        source, position = node.args
        values = self.values[source]
        if position >= len(values) or values[position] is None:
            if not node.users:
                return None
            raise ValueError(f"graphdrop does not compute result {position} of {source.target}")
        return self._conformed(values[position], node.meta["val"])

    def _conformed(self, value: Variable, expected: Any) -> Variable:
        """With PyTorch's form of each size, so that the ops after it find their sizes equal."""
        value = recognised(scalar, value.astype(dtype_of(expected)))
        return reshaped(value, self.symbols.shape(expected))

    def _location(self, node: Any) -> str:
        """The model's own line or, in a model made of torch.nn alone, that of the layer."""
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if is_the_models(frame[0])] or frames
        return ":".join(own[-1]) if own else self.here

    def _listing(self) -> str:
        lines = []
        for problem, all_places in self.problems.items():
            places = list(dict.fromkeys(all_places))
            lines += [f"\n  {problem}", *(f"\n    in {place}" for place in places[:_PLACES_SHOWN])]
            if len(places) > _PLACES_SHOWN:
                lines.append(f"\n    and in {len(places) - _PLACES_SHOWN} more places")
        return "".join(lines)

    def _outputs(self) -> list[Variable]:
        """The module's results, named. Its writes to buffers become updates of the state."""
        signature, outputs = self.trace.exported.graph_signature, list[Variable]()
        placeholders = {node.name: node for node in self.nodes if node.op == "placeholder"}
        stored = {s.target: self.values[placeholders[s.arg.name]] for s in signature.input_specs}
        for spec, node in zip(signature.output_specs, self.nodes[-1].args[0], strict=True):
            value = self.values[node]
            with Building(self.program, Origin(self._location(node))):
                if spec.kind is OutputKind.USER_OUTPUT:
                    outputs.append(self._output(value, self.trace.outputs[len(outputs)]))
                elif spec.kind is not OutputKind.USER_INPUT_MUTATION:
                    target = stored[spec.target]
                    if target.kind != "state":
                        raise ValueError(
                            f"cannot read the module: at {self._location(node)} it writes to "
                            f"{spec.target.partition('.')[2]!r}, which is no buffer"
                        )
                    if value is not target:
                        ops.assign.apply(target, value)
        return outputs

    def _output(self, value: Variable, path: tuple[Any, ...]) -> Variable:
        has_key = bool(path) and isinstance(path[0], str) and not path[0].isdecimal()
        name = "_".join(map(str, path if has_key else ("output", *path)))
        name = self.program.fresh_name(f"{name}_") if name in self.program.variables else name
        return self._named(value, name) if value.is_temporary else ops.identity(value, name=name)

    def _name_results(self) -> dict[str, list[str]]:
        """Names a submodule's result after its path, if it has just one."""
        leaving: dict[str, dict[Variable, None]] = {}
        for node in self.nodes:
            if isinstance(value := self.values.get(node), Variable) and value.producer:
                readers = [user for user in node.users if _is_a_use(user)]
                for path in _module_paths(node)[::-1]:
                    if any(path not in _module_paths(reader) for reader in readers):
                        leaving.setdefault(path, {})[value] = None
        for path, (value, *others) in leaving.items():
            is_free = path not in self.program.variables and not path.isdecimal()
            if is_free and value.is_temporary and not others:
                self._named(value, path)
        return {path: [value.name for value in values] for path, values in leaving.items()}

    def _named(self, value: Variable, name: str) -> Variable:
        self.program.rename(value, Variable(self.program, name, value.type, "result", ""))
        return value


def _module_paths(node: Any) -> list[str]:
    """Of the submodules that the node is in, from the outermost."""
    paths = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    return [path.removeprefix("module.") for path in paths if path.startswith("module.")]


def _is_a_use(node: Any) -> bool:
    return node.op == "output" or isinstance(node.meta.get("val"), torch.Tensor | tuple | list)

"""Whether two programs train the same model in the same way.

A value is known by a hash of all that computes it, so the order of the ops and the numbers of
temporaries do not count. Nor does what another release, or `data_parallel`, builds otherwise to
the same end: backward ops, casts that at most round, reshapes, checks and the names of sizes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.distributed.parallelize import single_process
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import symbols_in
from graphdrop.ir.types import FLOAT16
from graphdrop.ir.variable import Variable
from graphdrop.optimizer import UPDATES, inputs_by_role, losses
from graphdrop.rewrite.rules import opened
from graphdrop.transforms.lowering import lower

_TRANSPARENT = (ops.identity, ops.reshape, ops.broadcast_to, ops.guard)
_INCIDENTAL = {"stream", "offset", "allow_empty", "keep_dim", "unit_axis", "dtype", "what"}
_ZERO = hash(("number", "0.0"))


def fingerprints(program: Program) -> dict[str, Hashable]:
    """A hash of each part, under its name in an error. They compare only within one process."""
    program = opened(single_process(program))
    minimized = losses(program)
    # A data-parallel program has the formulas of some ops in their place. So compare primitives,
    # and those of batch norm's test form, which it keeps whole.
    sampling = program.clone(keep_dropout=True)
    fetches = sampling.fetches(minimized)
    stopped = [op.inputs[0] for op in sampling.needed_ops(fetches) if _stops_gradient(op)]
    lowered = lower(sampling, [*fetches, *stopped])
    is_half = any(x.dtype == FLOAT16 for x in program.variables.values())
    forward, named = _Hashes(lowered.ops, is_half), _Hashes(program.ops, is_half=False)
    # What the clone no longer shows: how many dropouts are live, and how statistics are tracked.
    live = sum(op.is_random and op.role == "forward" for op in needed_ops(program.ops, minimized))
    momenta = frozenset(
        (op.inputs[3].name, op.attrs["momentum"])
        for op in program.ops
        if op.definition is ops.batch_norm and program.writer(op.inputs[3])
    )
    settings, rates = set(), set()
    for op in (op for op in program.ops if op.definition in UPDATES):
        inputs = {role: named[x] for role, x in inputs_by_role(op).items()}
        rates.add((inputs["param"], inputs.pop("learning_rate")))
        settings.add((op.type, named.of_attrs(op.attrs), *inputs.values()))
    results = [forward[y] for y in lowered.results]
    minimizes, stops = tuple(results[: len(fetches)]), frozenset(results[len(fetches) :])
    return {
        "ops or attributes": (minimizes, stops, live, momenta),
        "optimizer's settings": frozenset(settings),
        "learning rate": frozenset(rates),
    }


def _stops_gradient(op: Op) -> bool:
    """Softmax's formula stops that of its maximum, to no effect."""
    source = op.inputs[0].producer if op.inputs else None
    is_of_maximum = source is not None and source.definition is ops.reduce_max
    return op.definition is ops.stop_gradient and not is_of_maximum


def _layout(op: Op) -> Hashable:
    """What a reshape before the op decides: its inputs' fixed sizes, past the batch's axis."""
    if kind_of(op) is Kind.ELEMENTWISE:
        return ()
    return tuple(tuple(n for n in x.shape[1:] if isinstance(n, int) and n != 1) for x in op.inputs)


def _keeps_value(cast: Op) -> bool:
    source, target = cast.inputs[0].dtype, cast.outputs[0].dtype
    return target.kind == "f" or np.can_cast(source, target)


class _Hashes(dict[Variable, int]):
    def __init__(
        self, work: Iterable[Op], is_half: bool, by_place: Iterable[Variable] = ()
    ) -> None:
        self.update((x, hash(("input", place))) for place, x in enumerate(by_place))
        self._is_half = is_half
        for op in work:
            for position, y in enumerate(op.outputs):
                self[y] = self._of_result(op, position)

    def __missing__(self, declared: Variable) -> int:
        return hash(declared.name if declared.is_stored else ("input", declared.name))

    def of_attrs(self, attrs: Mapping[str, Any]) -> Hashable:
        return tuple((k, self._plain(v)) for k, v in attrs.items() if k not in _INCIDENTAL)

    def _of_result(self, op: Op, position: int) -> int:
        inputs = [self[x] for x in op.inputs]
        if op.role == "backward":
            return hash("gradient")
        if op.definition in _TRANSPARENT or (op.definition is ops.cast and _keeps_value(op)):
            return inputs[0]
        if op.definition in (ops.fill_constant, ops.constant):
            return hash(("number", self._plain(self._rounded(op))))
        if op.definition is ops.add and _ZERO in inputs:  # As the first row of a sole shard is.
            return inputs[inputs[0] == _ZERO]
        inputs = sorted(inputs) if op.definition.is_commutative else inputs
        return hash((op.type, position, self.of_attrs(op.attrs), _layout(op), *inputs))

    def _rounded(self, constant: Op) -> Any:
        """A float16 model's constants may be kept as they were typed, or rounded."""
        value, largest = constant.attrs["value"], float(np.finfo(FLOAT16).max)
        if not self._is_half or constant.outputs[0].dtype.kind != "f" or symbols_in(value):
            return value
        rounded = np.clip(np.asarray(value, float), -largest, largest).astype(FLOAT16)
        return rounded if rounded.ndim else float(rounded)

    def _plain(self, value: Any) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(self._plain, value))
        if isinstance(value, Body):
            inside = _Hashes(value.ops, self._is_half, value.inputs)
            return tuple(inside[y] for y in value.results)
        if isinstance(value, np.ndarray):
            return hash(value.tobytes())
        if isinstance(value, int | float):
            return repr(float(value))
        return "size" if symbols_in(value) else repr(value)

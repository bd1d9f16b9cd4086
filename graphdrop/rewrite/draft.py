"""A program under revision, which costs nothing for the ops that stay."""

from __future__ import annotations

from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.ops import identity


class Draft(Program):
    """Holds the ops of `old` themselves, with new ones between them, until `finished` copies it.

    An old op may read a value that has been replaced since, so here values go by name. The state
    holds only what is declared in the draft.
    """

    __slots__ = ("_bridges", "old")

    def __init__(self, old: Program) -> None:
        super().__init__(old.seed, old.is_test)
        self.old, self.lineage, self._sizes = old, old.lineage, dict(old._sizes)
        self._variables = {value.name: value for value in old.declarations}
        self.state.counters = old.state.counters
        # Identities that keep an old name alive until the draft is finished.
        self._bridges: set[Op | None] = set()

    __del__ = Graph.__del__  # Its values are for rules alone, so it leaves no remains.

    def keep(self, op: Op) -> None:
        self._ops.append(op)
        for result in op.outputs:
            self._variables[result.name] = result

    def replace(self, result: Variable, replacement: Variable) -> None:
        """Have whatever reads `result`, a value of `old`, read `replacement`."""
        if replacement.name in self.old.variables or not replacement.is_temporary:
            assert result.producer is not None
            (replacement,) = self.append(identity, [replacement], {}, result.producer.origin)
            self._bridges.add(replacement.producer)
        self.rename(replacement, result)

    def finished(self, snapshot: bool) -> Program:
        """A program without the bridges, and without what the replacements left unread."""
        ops, in_use = self._in_use()
        new = self._with_declarations(in_use, snapshot)
        outputs = self.fetches(self.old.outputs)
        stand_ins, heirs = self._crossings(ops, {output.name for output in outputs})
        for op in ops:
            if not (op in self._bridges and op.outputs[0].name in stand_ins):
                new.adopt(op, inputs=[stand_ins.get(x.name, x) for x in op.inputs])
        for name, output in heirs.items():
            new.rename(new.var(name), output)
        new.keep_outputs(outputs, like=self.old)
        return new

    def _with_declarations(self, names: set[str], snapshot: bool) -> Program:
        """An empty program with those of the old and the new declarations that have `names`."""
        declared = [value for value in self.declarations if value.name in names]
        new = self.old.blank([v for v in declared if v.name not in self.state], snapshot=snapshot)
        for value in [v for v in declared if v.name in self.state]:
            twin = new.store(value.name, self.state[value.name], value.kind, value.location)
            twin.identity = value.identity
        return new

    def _crossings(
        self, ops: list[Op], outputs: set[str]
    ) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """What is read in place of each bridge that can go, and which temporaries become outputs.

        A bridge `y = identity(x)` goes, and its readers read `x`. But an output keeps its name.
        So if `y` is one, `x` inherits the name, or else, if `x` needs its own, the bridge stays.
        """
        stand_ins: dict[str, Variable] = {}
        heirs: dict[str, Variable] = {}
        for bridge in filter(self._bridges.__contains__, ops):
            (x,), (y,) = bridge.inputs, bridge.outputs
            x = stand_ins.get(x.name, x)
            if y.name not in outputs:
                stand_ins[y.name] = x
            elif x.is_temporary and x.name not in outputs and x.name not in heirs:
                stand_ins[y.name], heirs[x.name] = x, y
        return stand_ins, heirs

    def _in_use(self) -> tuple[list[Op], set[str]]:
        """The ops and names behind what `old` had a use for, or no reader of."""
        old = self.old
        names = {value.name for value in old.inputs + old.outputs}
        names.update(name for name, value in old.variables.items() if not old.readers(value))
        updates = {op for op in old.ops if op.signature.writes}
        names.update(y.name for op in updates for y in op.outputs)
        ops = []
        for op in reversed(self._ops):
            if any(y.name in names for y in op.outputs) or op.signature.writes or not op.outputs:
                ops.append(op)
                names.update([x.name for x in op.inputs])
        return ops[::-1], names

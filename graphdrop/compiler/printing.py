"""A plan as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from graphdrop.compiler.plan import Plan
from graphdrop.compiler.steps import WRITES, Access, Kernel, Loop, Mask, MatMul, Opaque, Step
from graphdrop.compiler.views import Buffer
from graphdrop.ir.printing import format_name
from graphdrop.ir.sizes import Sizes, product


def summary(step: Step, sizes: Sizes) -> str:
    """The kind and size of a step. A kernel's serial axes are starred."""
    if isinstance(step, Kernel):
        axes = (f"{sizes[n]}{'*' * (axis in step.serial)}" for axis, n in enumerate(step.shape))
        return f"kernel [{','.join(axes)}]"
    if isinstance(step, MatMul):
        *stack, rows, columns = sizes.of(step.out.shape)
        count = f"{product(stack)} x " * (product(stack) != 1)
        depth = sizes[step.depth]
        return f"matmul {count}[{rows},{depth}] @ [{depth},{columns}]"
    if isinstance(step, Mask):
        return f"{'mask' if step.rate else 'draws'} [{sizes[step.out.size]}]"
    if isinstance(step, Opaque):
        shapes = (",".join(map(str, sizes.of(x.shape))) for x in step.inputs if x.shape)
        return f"{step.definition.name} [{'] ['.join(shapes)}]"
    if isinstance(step, Loop):
        return f"loop of {sizes[step.length]} turns"
    return type(step).__name__.lower()


class PlanPrinter:
    """Feeds and state keep their names. Other buffers are numbered as they are first used."""

    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self._sizes = sizes
        self._names = {buffer: _name(buffer, place) for place, buffer in enumerate(plan.buffers)}

    def lines(self, step: Step) -> Iterator[str]:
        if isinstance(step, Loop):
            yield from (
                f"{self._names[c.row]} moves through {self._names[c.base]}" for c in step.cursors
            )
            for inner in step.steps:
                yield summary(inner, self._sizes)
                yield from (f"    {line}" for line in self.lines(inner))
            return
        if not isinstance(step, Kernel):
            reads, writes = (map(self._names.__getitem__, b) for b in (step.reads, step.writes))
            yield " <- ".join(filter(None, [", ".join(writes), ", ".join(reads)]))
            if isinstance(step, MatMul) and step.epilogue:
                yield from self.lines(step.epilogue)
            return
        for i, (function, dtype, arguments, access, value) in enumerate(step.body):
            operands = [self._element(access)] if access and function != "product" else []
            operands += [f"v{argument}" for argument in arguments]
            operands += [f"by={value}"] * (function == "accumulate")
            text = repr(value) if function == "literal" else f"{function}({', '.join(operands)})"
            yield text if function in WRITES else f"v{i}: {dtype} = {text}"

    def _element(self, access: Access) -> str:
        strides = enumerate(self._sizes.of(access.strides))
        terms = [f"{stride}*i{axis}" for axis, stride in strides if stride]
        terms += [str(self._sizes[access.offset])] * (access.offset != 0 or not terms)
        return f"{self._names.get(access.buffer, '')}[{' + '.join(terms)}]"


def _name(buffer: Buffer, place: int) -> str:
    is_named = buffer.kind in ("feed", "state")
    return format_name(buffer.source) if is_named else f"{buffer.kind}{place}"

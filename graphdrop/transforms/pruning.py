"""Dead code elimination that reaches into loops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from types import MappingProxyType

from graphdrop.ir.body import Body
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable


def with_loops_cut_down(needed: Sequence[Op], wanted: Iterable[Variable]) -> Sequence[Op]:
    """`pruned`, for a program's ops.

    A loop with a gradient must stay like its copy there, and a sealed one like its file's node.
    """
    if not any(op.body for op in needed) or any(op.role != "forward" for op in needed):
        return needed
    return pruned(needed, wanted, {op for op in needed if op.writes}, spares_sealed=True)


def pruned(
    work: Sequence[Op],
    wanted: Iterable[Variable],
    roots: Container[Op] = (),
    spares_sealed: bool = False,
) -> list[Op]:
    """`needed_ops`, with each loop cut down to the carries and the stacks that are needed."""
    live, needed = set(wanted), []
    for op in reversed(work):
        if op in roots or not live.isdisjoint(op.outputs):
            is_cut = op.body and not (spares_sealed and op.origin.is_sealed)
            needed.append(_narrowed(op, live) if is_cut else op)
            live.update(needed[-1].inputs)
    return needed[::-1]


def _narrowed(op: Op, live: Container[Variable]) -> Op:
    body, count = op.attrs["body"], op.attrs["carries"]
    kept = [i for i, y in enumerate(op.outputs) if y in live]
    while True:
        results = [body.results[i] for i in kept]
        inside = pruned(body.ops, results)
        read = {*results, *(x for each in inside for x in each.inputs)}
        if not (more := [i for i in range(count) if body.inputs[i] in read and i not in kept]):
            break
        kept = sorted(kept + more)
    taken = [i for i, x in enumerate(body.inputs) if (i in kept if i < count else x in read)]
    carries = sum(i < count for i in kept)
    attrs = {
        **op.attrs,
        "body": Body([body.inputs[i] for i in taken], inside, results),
        "carries": carries,
        "slices": sum(i < count + op.attrs["slices"] for i in taken) - carries,
    }
    if sums := op.attrs.get("sums"):
        attrs["sums"] = sum(i >= len(op.outputs) - sums for i in kept)
    inputs, outputs = tuple(op.inputs[i] for i in taken), tuple(op.outputs[i] for i in kept)
    signature = op.definition.infer([x.type for x in inputs], attrs)
    return replace(
        op, inputs=inputs, outputs=outputs, attrs=MappingProxyType(attrs), signature=signature
    )

"""The compiler's result: steps over buffers, valid for any run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.allocation import Arena, Lifetime, allocate, lifetimes
from graphdrop.compiler.epilogues import with_epilogues
from graphdrop.compiler.fusion import Group, fuse
from graphdrop.compiler.kernels import build_kernel
from graphdrop.compiler.layout import Layout, add_row_write, turned_gradients
from graphdrop.compiler.loop_pairs import with_loops_paired
from graphdrop.compiler.nodes import Node, Turns, Work
from graphdrop.compiler.ordering import hoisted, order_updates, split_setup
from graphdrop.compiler.packing import PackedSize, with_packed_filters
from graphdrop.compiler.rematerialization import rematerialize
from graphdrop.compiler.sparse_updates import with_sparse_updates
from graphdrop.compiler.steps import Kernel, Loop, Step, nested_steps
from graphdrop.compiler.views import Buffer, View
from graphdrop.compiler.zeros import with_expected_zeros
from graphdrop.ir.sizes import Sizes
from graphdrop.transforms.lowering import Lowered


@dataclass(frozen=True)
class Plan:
    # Those that fill the derived buffers, and those of every run.
    setup: list[Step]
    steps: list[Step]
    feeds: list[Buffer]
    # Contiguous views, each of all of its own buffer.
    results: list[View]
    lifetimes: list[Lifetime]

    def arena(self, sizes: Sizes) -> Arena:
        return allocate(self.lifetimes, sizes)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in nested_steps(self.setup + self.steps) if isinstance(step, Kernel)]

    @property
    def buffers(self) -> list[Buffer]:
        """Every buffer in memory: the feeds, then the results, then the rest."""
        used = (buffer for step in self.setup + self.steps for buffer in step.reads + step.writes)
        return list(dict.fromkeys([*self.feeds, *(view.buffer for view in self.results), *used]))


def make_plan(lowered: Lowered, abilities: Abilities) -> Plan:
    layout, (lowered, row_writes) = Layout(abilities), with_sparse_updates(lowered)
    layout.turned = turned_gradients(lowered)
    feeds = [layout.declare(variable, "feed") for variable in lowered.feeds]
    for variable in lowered.state:
        layout.declare(variable, "state")
    for op in lowered.ops:
        if not op.writes:
            layout.add(op)
    results = [layout.add_result(variable) for variable in lowered.results]
    for op in lowered.ops:
        if op.writes:
            layout.add(op)
    for write in row_writes:
        add_row_write(layout, write)
    fused = _fused(rematerialize(layout.work), abilities.packed_size)
    setup, steps = split_setup(order_updates(with_loops_paired(fused)), abilities.packed_size)
    if abilities.packed_size:
        steps = with_packed_filters(steps, abilities.packed_size)
    steps = with_expected_zeros(steps)
    if abilities.has_epilogues:
        steps = with_epilogues(steps)
    return Plan(setup, steps, feeds, results, lifetimes(steps))


def _fused(work: Sequence[Work], packed_size: PackedSize | None) -> list[Step]:
    items: list[Node | Step] = []
    for item in work:
        if isinstance(item, Turns):
            before, steps = hoisted(_fused(item.work, packed_size), item.cursors, packed_size)
            origins = dict.fromkeys([*(o for step in steps for o in step.origins), item.origin])
            items += [*before, Loop(item.length, tuple(item.cursors), tuple(steps), tuple(origins))]
        else:
            items.append(item)
    return [build_kernel(item) if isinstance(item, Group) else item for item in fuse(items)]

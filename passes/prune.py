"""Removes what neither the outputs nor a training program's updates depend on."""

from __future__ import annotations

from graphdrop.ir.program import FetchList, Program
from graphdrop.transforms.pruning import with_loops_cut_down


def prune(program: Program, fetch_list: FetchList = None) -> Program:
    """The ops, inputs and parameters behind `fetch_list`, which become the outputs."""
    outputs = program.fetches(fetch_list)
    ops = with_loops_cut_down(program.needed_ops(outputs), outputs)
    return program.extract(ops, program.needed_declarations(ops, outputs), outputs)

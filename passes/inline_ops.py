"""Replaces each op whose formula calls layers with weights, modes or masks by those layers."""

from __future__ import annotations

from graphdrop.ir.program import Program
from graphdrop.rewrite.rules import opened


def inline_ops(program: Program) -> Program:
    """The same masks, weights and results, from ops that other passes can see.

    Gradients that are built from here on are the formulas', and no longer an op's own `grad`.
    """
    if not isinstance(program, Program):
        raise TypeError(f"inline_ops takes a Program, got {type(program).__name__}")
    result = opened(program)
    return program.clone() if result is program else result

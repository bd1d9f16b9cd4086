"""Matrix products."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node, reads


@reads("MatMul")
def _matmul(node: Node, a: Variable, b: Variable) -> Variable:
    return ops.matmul(a, b)


@reads("Gemm")
def _gemm(
    node: Node,
    a: Variable,
    b: Variable,
    c: Variable | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Variable:
    """A weight keeps the file's layout, so that its state is what the file's users know."""
    y = ops.matmul(a, b.T if trans_b else b, transpose_x=bool(trans_a), alpha=alpha)
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else ops.scale(c, scale=beta))


@reads("Einsum")
def _einsum(node: Node, *inputs: Variable, equation: str) -> Variable:
    return ops.einsum(*inputs, equation=equation)

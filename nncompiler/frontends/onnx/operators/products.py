"""Matrix products."""

from ....ir import Node, build, nn, require
from ....ir.nn.einsum import einsum
from .arguments import Table


def _scaled(x: Node, factor: float) -> Node:
    require(x.dtype.kind == "f" or factor == 1, f"a product of {x.dtype} matrices cannot be scaled by {factor}")
    return x if factor == 1 else x * factor


def gemm(a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Node:
    """Opset 29 lets A have any rank."""
    require(b.rank == 2, f"B must have rank 2, not {b.rank}")
    a = build.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    product = _scaled(build.matmul(a, build.transpose(b, (1, 0)) if transB else b), alpha)
    return product if c is None or beta == 0 else product + _scaled(nn.stretched(c, product), beta)


def matrix_gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    require(a.rank == 2, f"A must have rank 2, not {a.rank}")
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


OPERATORS: Table = {
    "Einsum": lambda *operands, equation: einsum(equation, operands),
    "Gemm": {1: matrix_gemm, 29: gemm},
    "MatMul": build.matmul,
}

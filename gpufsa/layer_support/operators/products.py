"""Matrix products."""

from __future__ import annotations

from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, require
from gpufsa.core.tensor import Contraction, Tensor, broadcast_shapes
from gpufsa.core.types import DataType, show_shape
from gpufsa.layer_support.registry import NUMBERS, Context, operator
from gpufsa.layer_support.tools import astype, check_fits, permuted


@operator("MatMul", types=NUMBERS)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    require(a.rank and b.rank, "its inputs may not be scalars")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    depth = b.shape[-2] if columns else b.shape[0]
    require(
        a.shape[-1] == depth,
        lambda: f"shapes {show_shape(a.shape)} and {show_shape(b.shape)} cannot be multiplied",
    )
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def factors(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        split = len(batch) + len(rows)
        return a.broadcast((*i[:split], *k)), b.broadcast((*i[: len(batch)], *k, *i[split:]))

    return Contraction((*batch, *rows, *columns), [depth], factors)


def _transposed(x: Tensor) -> Tensor:
    return permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@operator("Gemm", since=7, types=NUMBERS)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    context: Context | None = None,
) -> Tensor:
    any_rank = context is None or context.since(29)
    require(b.rank == 2 and (a.rank == 2 or any_rank), f"it needs matrices, not {a.info} and {b.info}")
    y = matmul(_transposed(a) if transA and a.rank > 1 else a, _transposed(b) if transB else b)
    if y.dtype.is_integer and (alpha % 1 or beta % 1):
        # The product is exact. It is scaled as floats, and the sum is truncated once.
        y = astype(y, DataType.F64 if context and context.target.fp64 else DataType.F32)
        c = None if c is None else astype(c, y.dtype)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        check_fits("C", c, y)
        y = y + (c if beta == 1 else c * beta)
    return astype(y, a.dtype)

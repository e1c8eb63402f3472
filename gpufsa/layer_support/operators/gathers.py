"""Reading at indices that come from data."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require, same
from gpufsa.core.tensor import Map, Tensor
from gpufsa.layer_support.registry import operator
from gpufsa.layer_support.tools import axis_of, replaced


def position(indices: Tensor, index: Shape, extent: Size) -> Size:
    """indices[index] as a position on an axis. A stray one is an error, never a stray access."""
    require(indices.dtype.is_integer, f"indices are {indices.dtype}, not integers")
    if indices.constant and same(indices.size, 1):
        at = int(evaluate(indices).item())
        require(extent > max(at, -at - 1), f"index {at} is out of range for an axis of {extent}")
        return at + extent if at < 0 else at
    require(indices.empty or not same(extent, 0), "it indexes an empty axis")
    return expr.checked_index(indices[index], extent)


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    end = axis + indices.rank

    def element(i: Shape) -> Expr:
        return x[(*i[:axis], position(indices, i[axis:end], x.shape[axis]), *i[end:])]

    return Map(replaced(x.shape, axis, *indices.shape), element)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    require(indices.rank == x.rank, f"indices have rank {indices.rank}, but data has {x.rank}")
    for have, need in zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True):
        require(need <= have, f"indices {indices.info} reach beyond data {x.info}")
    return Map(indices.shape, lambda i: x[replaced(i, axis, position(indices, i, x.shape[axis]))])


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, outer = int(indices.shape[-1]), indices.rank - 1
    problem = f"indices {indices.info} do not fit data {x.info}"
    require(0 <= batch_dims <= outer and batch_dims + depth <= x.rank, problem)
    for a, b in zip(x.shape[:batch_dims], indices.shape, strict=False):
        require(a == b, problem)

    def element(i: Shape) -> Expr:
        at = (position(indices, (*i[:outer], k), x.shape[batch_dims + k]) for k in range(depth))
        return x[(*i[:batch_dims], *at, *i[outer:])]

    return Map((*indices.shape[:-1], *x.shape[batch_dims + depth :]), element)

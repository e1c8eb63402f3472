"""Choosing elements by their values. For all but TopK, the output's shape depends on the data."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.division import flatten, smaller, unflatten
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, hint, product, require, same
from gpufsa.core.tensor import Map, Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.operators.scans import cumulative
from gpufsa.layer_support.registry import NUMBERS, Later, Sizes, operator
from gpufsa.layer_support.routines import (
    compacted,
    last_writers,
    lower,
    sort_key,
    sorted_order,
    sorted_values,
)
from gpufsa.layer_support.tools import astype, axis_of, replaced, reshaped

S32, S64 = DataType.S32, DataType.S64


def _taken(x: Tensor, axis: int, positions: Tensor, count: Size) -> Tensor:
    """The slices at the first `count` of some positions that are known to be in range."""
    length = x.shape[axis]
    return Map(
        replaced(x.shape, axis, count),
        lambda i: x[replaced(i, axis, expr.as_index(positions[i[axis]], length))],
    )


@operator("TopK", types=NUMBERS)
def top_k(x: Tensor, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    axis = axis_of(axis, x.rank)
    length, others = x.shape[axis], replaced(x.shape, axis)
    require(len(k) == 1, f"it needs one k, not {len(k)}")
    for holds in (k[0] >= 0, k[0] <= length):
        require(holds, lambda: f"k is {hint(k[0])}, but axis {axis} has {hint(length)} elements")

    def value(row: Size, position: Size) -> Expr:
        at = unflatten(row, others)
        return x[(*at[:axis], position, *at[axis:])]

    # Unsorted results may come in any order, so they are sorted too.
    order = sorted_values(value, (product(others), length), k[0], descending=bool(largest))
    indices = Map(replaced(x.shape, axis, k[0]), lambda i: order[flatten(replaced(i, axis), others), i[axis]])
    values = Map(indices.shape, lambda i: x[replaced(i, axis, expr.as_index(indices[i], length))])
    return values, astype(indices, S64)


@operator("NonZero")
def non_zero(x: Tensor) -> Later:
    shape = x.shape

    def finish(positions: Tensor, count: Sizes) -> Tensor:
        def element(i: Shape) -> Expr:
            result = expr.const(0, S64)
            if not positions.empty:
                for axis, at in enumerate(unflatten(expr.as_index(positions[i[1]], product(shape)), shape)):
                    result = expr.where(i[0] == axis, expr.as_expr(at), result)
            return result

        return Map((len(shape), count[0]), element)

    return Later(finish, *compacted(astype(reshaped(x, [x.size]), DataType.BOOL)))


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Later:
    fits = condition.rank == 1 and condition.dtype is DataType.BOOL
    require(fits, f"the condition is {condition.info}, not a vector of bools")
    x, along = (reshaped(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    length = smaller(condition.size, x.shape[along])
    flags = condition if same(length, condition.size) else Map([length], lambda i: condition[i])

    def finish(x: Tensor, positions: Tensor, count: Sizes) -> Tensor:
        return _taken(x, along, positions, count[0])

    return Later(finish, x, *compacted(flags))


class _Slices:
    """The slices of a tensor along an axis, ordered as words are in a dictionary."""

    def __init__(self, x: Tensor, axis: int) -> None:
        self.x, self.axis, self.others = x, axis, replaced(x.shape, axis)
        self.size = product(self.others)

    def element(self, position: Size, offset: Size) -> Expr:
        at = (0,) * len(self.others) if same(self.size, 0) else unflatten(offset, self.others)
        return self.x[(*at[: self.axis], position, *at[self.axis :])]

    def precedes(self, _row: Size, a: Size, b: Size) -> Expr:
        def verdict(k: Shape) -> Expr:
            # The first offset at which they differ decides, and its low bit says how.
            u, v, rank = self.element(a, k[0]), self.element(b, k[0]), expr.as_expr(2 * k[0], S64)
            return expr.where(lower(u, v), rank, expr.where(lower(v, u), rank + 1, S64.highest))

        return (expr.reduce("min", [self.size], verdict) & 1) < 1

    def order(self) -> Tensor:
        length = self.x.shape[self.axis]
        keys = Map((1, length), lambda i: sort_key(self.element(i[1], 0)))
        exact = same(self.size, 1) and self.x.dtype.bits <= 32
        return reshaped(sorted_order(keys, length, None if exact else self.precedes), [length])


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Later:
    x, along = (reshaped(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    length, slices = x.shape[along], _Slices(x, along)
    order = slices.order()

    def begins(i: Shape) -> Expr:
        a, b = (expr.as_index(order[rank], length) for rank in (i[0] - 1, i[0]))
        return expr.select(i[0] > 0, slices.precedes(0, a, b), True)

    # Equal slices are neighbours in `order`, and the sort is stable, so the first of a run came first.
    heads = Map([length], begins)
    runs = cumulative("sum", astype(heads, S32), 0) - 1
    inverse = _taken(runs, 0, last_writers(order, length), length)

    def finish(x: Tensor, order: Tensor, inverse: Tensor, starts: Tensor, count: Sizes) -> tuple[Tensor, ...]:
        found = count[0]
        firsts = _taken(order, 0, starts, found)
        ends = Map([found], lambda i: expr.select(i[0] + 1 < found, starts[i[0] + 1], length))
        counts: Tensor = Map([found], lambda i: ends[i] - starts[i])
        if not sorted:
            arrival = reshaped(sorted_values(lambda _, k: firsts[k], (1, found), found), [found])
            inverse = _taken(last_writers(arrival, found), 0, inverse, length)
            firsts, counts = _taken(firsts, 0, arrival, found), _taken(counts, 0, arrival, found)
        return _taken(x, along, firsts, found), *(astype(t, S64) for t in (firsts, inverse, counts))

    return Later(finish, x, order, inverse, *compacted(heads))

"""Running totals along an axis."""

from __future__ import annotations

import functools
import math

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape
from gpufsa.core.tensor import Map, Tensor
from gpufsa.layer_support.registry import FLOATS, NUMBERS, Sizes, operator
from gpufsa.layer_support.routines import scanned
from gpufsa.layer_support.tools import axis_of, equal, exp, maximum, replaced, single

# Up to this length each element totals its own prefix. That fuses, folds, and serves shape arithmetic.
SHORT_AXIS = 8


def cumulative(kind: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """The running sum or prod."""
    length, start = x.shape[axis], expr.identity(kind, x.dtype)
    if not isinstance(length, int) or length > SHORT_AXIS:
        return scanned(
            x, axis, functools.partial(expr.apply, expr.COMBINE[kind]), start.value, exclusive, reverse
        )

    def element(i: Shape) -> Expr:
        def term(k: Shape) -> Expr:
            position = length - 1 - k[0] if reverse else k[0]
            behind = position - i[axis] if reverse else i[axis] - position
            return expr.where(behind >= int(exclusive), x[replaced(i, axis, position)], start)

        return expr.reduce(kind, [length], term)

    return Map(x.shape, element)


def _define(name: str, kind: str) -> None:
    @operator(name, types=NUMBERS)
    def definition(x: Tensor, axis: Sizes, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        return cumulative(kind, x, axis_of(single("axis", axis), x.rank), bool(exclusive), bool(reverse))


_define("CumSum", "sum")
_define("CumProd", "prod")


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    # Equal infinities have no difference.
    gap = expr.where(equal(a, b), 0, abs(a - b))
    return maximum(a, b) + expr.apply("log1p", exp(-gap))


@operator("LogCumSumExp", types=FLOATS)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return scanned(x, axis_of(axis, x.rank), _log_add_exp, -math.inf)

"""Pooling."""

from __future__ import annotations

from collections.abc import Callable

from gpufsa.core import expr
from gpufsa.core.division import flatten, larger, smaller, unflatten
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, ceil_div, product, require
from gpufsa.core.tensor import Map, Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import FLOATS, NUMBERS, Context, operator
from gpufsa.layer_support.tools import astype, equal, mean, power, reduced, sqrt, widened
from gpufsa.layer_support.windows import Window, window


def pooled(
    kind: str, x: Tensor, geometry: Window, value: Callable[[Shape, Shape], Expr] | None = None
) -> Tensor:
    """A reduction of each window, over the positions that lie inside the input.

    `value` gives the term for an index of the output and one of the input; by default it is x there.
    """

    def element(i: Shape) -> Expr:
        def term(tap: Shape) -> Expr:
            source = geometry.source(i[2:], tap)
            at = (*i[:2], *source)
            v = value(i, at) if value else x[at]
            return expr.select(expr.inside(source, x.shape[2:]), v, expr.identity(kind, v.dtype))

        return expr.reduce(kind, geometry.kernel, term)

    require(x.rank >= 3, f"the input {x.info} has no spatial axis")
    return Map((*x.shape[:2], *geometry.output), element)


def _winners(x: Tensor, largest: Tensor, geometry: Window, column_major: int) -> Tensor:
    """The flat index in x of the first element of each window that is its largest."""
    spatial = x.shape[2:]

    def candidate(i: Shape, at: Shape) -> Expr:
        found = equal(x[at], largest[i]) | ~equal(x[at], x[at])
        return expr.where(found, expr.as_expr(flatten(at[2:], spatial), DataType.S32), DataType.S32.highest)

    first = pooled("min", x, geometry, candidate)

    def element(i: Shape) -> Expr:
        place = expr.as_index(first[i])
        if column_major:
            place = flatten(unflatten(place, spatial)[::-1], spatial[::-1])
        index = expr.as_expr(flatten(i[:2], x.shape[:2]) * product(spatial) + place)
        # A dilated window can miss the input altogether.
        return expr.where(equal(first[i], DataType.S32.highest), -1, index)

    return Map(first.shape, element)


@operator("MaxPool", types=NUMBERS)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
    context: Context,
) -> tuple[Tensor, ...]:
    geometry = window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = pooled("max", x, geometry)
    return (y, _winners(x, y, geometry, storage_order)) if context.wants(1) else (y,)


@operator("AveragePool", types=FLOATS)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    geometry = window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    total = pooled("sum", widened(x), geometry)

    def element(i: Shape) -> Expr:
        # Declared padding counts on request; the overhang that ceil_mode adds never does.
        count = expr.const(1, total.dtype)
        for axis, first in enumerate(geometry.source(i[2:], [0] * len(kernel_shape))):
            low = -geometry.before[axis] * count_include_pad
            high = x.shape[axis + 2] + geometry.after[axis] * count_include_pad
            step = geometry.dilations[axis]
            skipped = larger(ceil_div(low - first, step), 0)
            count *= smaller(ceil_div(high - first, step), kernel_shape[axis]) - skipped
        return total[i] / count

    return astype(Map(total.shape, element), x.dtype)


def _lp(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    require(p > 0, f"p is {p}, but must be positive")
    size = abs(widened(x))
    if p in (1, 2):
        return astype(total(size) if p == 1 else sqrt(total(size * size)), x.dtype)
    return astype(power(total(power(size, p)), 1 / p), x.dtype)


@operator("LpPool", types=FLOATS)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: float = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    geometry = window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _lp(x, p, lambda powers: pooled("sum", powers, geometry))


@operator("GlobalLpPool", types=FLOATS)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _lp(x, p, lambda powers: reduced("sum", powers, range(2, x.rank)))


@operator("GlobalAveragePool", types=FLOATS)
def global_average_pool(x: Tensor) -> Tensor:
    return astype(mean(widened(x), range(2, x.rank)), x.dtype)


@operator("GlobalMaxPool", types=FLOATS)
def global_max_pool(x: Tensor) -> Tensor:
    return reduced("max", x, range(2, x.rank))

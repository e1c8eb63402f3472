"""Pooling."""

from __future__ import annotations

from collections.abc import Callable

from gpufsa.core import expr
from gpufsa.core.division import larger, smaller
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, ceil_div, require
from gpufsa.core.tensor import Map, Tensor
from gpufsa.layer_support.registry import FLOATS, NUMBERS, operator
from gpufsa.layer_support.tools import astype, mean, reduced, widened
from gpufsa.layer_support.windows import Window, window


def pooled(kind: str, x: Tensor, geometry: Window, value: Callable[[Shape], Expr] | None = None) -> Tensor:
    """A reduction of each window, over the positions that lie inside the input."""

    def element(i: Shape) -> Expr:
        def term(tap: Shape) -> Expr:
            source = geometry.source(i[2:], tap)
            v = (value or x.__getitem__)((*i[:2], *source))
            return expr.select(expr.inside(source, x.shape[2:]), v, expr.identity(kind, v.dtype))

        return expr.reduce(kind, geometry.kernel, term)

    require(x.rank >= 3, f"the input {x.info} has no spatial axis")
    return Map((*x.shape[:2], *geometry.output), element)


@operator("MaxPool", types=NUMBERS)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    return pooled("max", x, window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode))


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


@operator("GlobalAveragePool", types=FLOATS)
def global_average_pool(x: Tensor) -> Tensor:
    return astype(mean(widened(x), range(2, x.rank)), x.dtype)


@operator("GlobalMaxPool", types=FLOATS)
def global_max_pool(x: Tensor) -> Tensor:
    return reduced("max", x, range(2, x.rank))

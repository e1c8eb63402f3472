"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from gpufsa.core import expr
from gpufsa.core.division import clamp, larger, smaller
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require, same
from gpufsa.core.tensor import Map, Tensor, constant
from gpufsa.layer_support.registry import Sizes, operator
from gpufsa.layer_support.tools import axes_of, one_of, scalar


def _source(position: Size, size: Size, before: Size, after: Size, mode: str) -> Size:
    """Where an output position reads. Negative pads crop before the others repeat what is left."""
    if before <= 0 and after <= 0:
        return position - before
    start = max(-before, 0)
    length = size - start - max(-after, 0)
    require(length >= 1, f"mode {mode!r} has no elements to repeat")
    at = position - max(before, 0)
    if mode == "edge" or same(length, 1):
        return start + clamp(at, 0, length - 1)
    if mode == "wrap":
        return start + at % length
    period = 2 * (length - 1)
    # One reflection at each end, which is the usual case, needs no division.
    at = larger(at, -at) if before < length and after < length else at % period
    return start + smaller(at, period - at)


@operator("Pad", since=11)
def pad(
    x: Tensor,
    pads: Sizes,
    constant_value: Tensor | None = None,
    axes: Sizes | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = axes_of(range(x.rank) if axes is None else axes, x.rank)
    require(len(pads) == 2 * len(chosen), f"there are {len(pads)} pads for {len(chosen)} axes")
    ends = dict(zip(chosen, zip(pads, pads[len(chosen) :], strict=False), strict=True))
    sides = [(size, *ends.get(axis, (0, 0))) for axis, size in enumerate(x.shape)]
    absent = constant_value is None or constant_value.empty
    fill = 0 if absent or constant_value is None else scalar("constant_value", constant_value)

    def element(i: Shape) -> Expr:
        if mode != "constant":
            return x[[_source(at, *side, mode) for at, side in zip(i, sides, strict=True)]]
        source = [at - before for at, (_, before, _) in zip(i, sides, strict=True)]
        return expr.select(expr.inside(source, x.shape), x[source], fill)

    return Map([sum(side) for side in sides], element)


@operator("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return pad(x, list(pads), constant(value, x.dtype), mode=mode)


@operator("CenterCropPad")
def centre_crop_pad(x: Tensor, shape: Sizes, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = axes_of(range(x.rank) if axes is None else axes, x.rank)
    require(len(shape) == len(chosen), f"there are {len(shape)} sizes for {len(chosen)} axes")
    growth = [size - x.shape[axis] for axis, size in zip(chosen, shape, strict=True)]
    # The odd element is added or removed at the end.
    before = [larger(n, 0) // 2 - larger(-n, 0) // 2 for n in growth]
    return pad(x, before + [n - b for n, b in zip(growth, before, strict=True)], axes=list(chosen))

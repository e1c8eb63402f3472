"""Resize and Upsample.

Coordinates are float32, as in the runtimes that models are checked against: that decides
which neighbour is nearest when a scale is not exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gpufsa.core import expr
from gpufsa.core.division import exact_quotient
from gpufsa.core.expr import Expr
from gpufsa.core.host import size_from
from gpufsa.core.sizes import Shape, Size, require, same
from gpufsa.core.tensor import Map, Tensor, constant, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.interpolation import Tap, clamped, cubic, interpolated, neighbours, tent, whole
from gpufsa.layer_support.registry import Context, Sizes, operator
from gpufsa.layer_support.tools import astype, axes_of, floor, maximum, minimum, one_of, real, replaced

TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
# A coordinate this close to halfway is a tie that the scale's rounding has moved.
TIE = 1e-6
# From a coordinate and the scale to the nearest position.
Rounding = Callable[[Expr, Expr], Expr]
ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": lambda x, _: floor(x) + expr.cast(x - floor(x) > 0.5 + TIE, x.dtype),
    "round_prefer_ceil": lambda x, _: floor(x) + expr.cast(x - floor(x) >= 0.5 - TIE, x.dtype),
    "floor": lambda x, _: floor(x),
    "ceil": lambda x, _: expr.apply("ceil", x),
}


def _float(size: Size) -> Expr:
    return expr.as_expr(size, DataType.F32)


@dataclass
class _Axis:
    """An axis that goes from `size` to `output` elements. `roi` is the part to crop, from 0 to 1."""

    size: Size
    output: Size
    scale: Expr
    transform: str
    roi: Sequence[Expr] = ()

    @functools.cached_property
    def coordinates(self) -> Tensor:
        """Where each output lies in the input. With known sizes this is a table."""
        return Map([self.output], lambda i: self._coordinate(_float(i[0])))

    def _coordinate(self, at: Expr) -> Expr:
        last, lone = _float(self.size - 1), self.output == 1
        match self.transform:
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "align_corners" | "pytorch_half_pixel" if lone:
                return _float(0)
            case "align_corners":
                return at * last / (self.output - 1)
            case "tf_crop_and_resize":
                start, end = self.roi
                if lone:
                    return 0.5 * (start + end) * last
                return start * last + at * (end - start) * last / (self.output - 1)
        centred = (at + 0.5) / self.scale - 0.5
        if self.transform != "half_pixel_symmetric":
            return centred
        return _float(self.size) / 2 * (1 - _float(self.output) / (self.scale * self.size)) + centred

    @property
    def factor(self) -> int | None:
        """The scale, if it is known to be a whole number."""
        return _whole_number(self.scale)


def _whole_number(e: Expr) -> int | None:
    return int(e.value) if e.op == "const" and float(e.value).is_integer() else None


def _by_scale(size: Size, scale: Expr) -> tuple[Size, Expr]:
    if scale.op == "const":
        require(0 < scale.value < 2**31, f"a scale is {scale.value}, but must be positive and finite")
    factor = _whole_number(scale)
    return size * factor if factor else size_from(floor(scale * size), at_least=0), scale


def _by_sizes(sizes: Sequence[Size], wanted: Sequence[Size], policy: str) -> list[tuple[Size, Expr]]:
    scales = []
    for size, output in zip(sizes, wanted, strict=True):
        require(not same(size, 0) or output == 0, f"an empty axis cannot be resized to {output}")
        factor = 1 if same(size, 0) else exact_quotient(output, size)
        scales.append(_float(factor) if isinstance(factor, int) else _float(output) / size)
    if one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller")) == "stretch":
        return list(zip(wanted, scales, strict=True))
    scale = functools.reduce(minimum if policy == "not_larger" else maximum, scales)
    return [(size_from(floor(scale * size + 0.5), at_least=0), scale) for size in sizes]


def _shape(x: Tensor, axes: Mapping[int, _Axis]) -> list[Size]:
    return [axes[a].output if a in axes else size for a, size in enumerate(x.shape)]


def _nearest(x: Tensor, axes: Mapping[int, _Axis], rounding: Rounding, repeats: bool) -> Tensor:
    """`repeats` says that a whole scale repeats each element, which is index arithmetic."""

    def source(axis: _Axis, at: Size) -> Size:
        if repeats and axis.factor:
            return at // axis.factor
        return clamped(whole(rounding(axis.coordinates[at], axis.scale)), axis.size)

    return Map(
        _shape(x, axes), lambda i: x[[source(axes[a], at) if a in axes else at for a, at in enumerate(i)]]
    )


def _linear(x: Tensor, axes: Mapping[int, _Axis]) -> Tensor:
    """All axes in one pass: four loads cost less than storing a half-resized image."""

    def taps(a: int, at: Size) -> list[Tap]:
        if a not in axes:
            return [Tap(at, expr.const(1, x.dtype))]
        around = neighbours(expr.cast(axes[a].coordinates[at], x.dtype), "linear")
        return [Tap(clamped(position, x.shape[a]), weight) for position, weight in around]

    return Map(_shape(x, axes), lambda i: interpolated([taps(*item) for item in enumerate(i)], x.__getitem__))


def _filtered(
    x: Tensor,
    a: int,
    axis: _Axis,
    kernel: Callable[[Expr], Expr],
    radius: int,
    antialias: bool,
    exclude: bool,
) -> Tensor:
    """One axis through a filter that is zero past `radius`. Antialiasing widens it to the scale."""
    narrowing = minimum(axis.scale, 1) if antialias else _float(1)
    half = size_from(expr.apply("ceil", radius / narrowing), at_least=1)

    def position(at: Size, k: Size) -> Expr:
        return whole(floor(axis.coordinates[at])) + (k + 1 - half)

    def weight(i: Shape) -> Expr:
        source = position(*i)
        value = kernel((expr.cast(source, DataType.F32) - axis.coordinates[i[0]]) * narrowing)
        return expr.where((source >= 0) & (source < axis.size), value, 0) if exclude else value

    weights = raw = Map([axis.output, 2 * half], weight)
    if antialias or exclude:
        totals = Map([axis.output], lambda i: expr.reduce("sum", [2 * half], lambda k: raw[i[0], k[0]]))
        weights = Map(raw.shape, lambda i: raw[i] / totals[i[0]])

    def element(i: Shape) -> Expr:
        def term(k: Shape) -> Expr:
            value = x[replaced(i, a, clamped(position(i[a], k[0]), axis.size))]
            return value * expr.cast(weights[i[a], k[0]], x.dtype)

        return expr.reduce("sum", [2 * half], term)

    return Map(replaced(x.shape, a, axis.output), element)


def _restored(y: Tensor, dtype: DataType) -> Tensor:
    """Interpolated values in the input's type: integers round and saturate."""
    if y.dtype is dtype or dtype.is_float:
        return astype(y, dtype)

    def element(v: Expr) -> Expr:
        rounded = expr.cast(maximum(expr.apply("round", v), dtype.lowest), dtype)
        return expr.where(v >= dtype.highest, dtype.highest, rounded)

    return pointwise(element, y)


def _extrapolated(y: Tensor, axes: Mapping[int, _Axis], value: float) -> Tensor:
    def element(i: Shape) -> Expr:
        places = ((axis.coordinates[i[a]], axis.size) for a, axis in axes.items())
        return expr.where(expr.all_of(*((at >= 0) & (at <= size - 1) for at, size in places)), y[i], value)

    return Map(y.shape, element)


def _resized_axes(
    x: Tensor,
    chosen: Sequence[int],
    outputs: Sequence[tuple[Size, Expr]],
    transform: str,
    roi: Tensor | None = None,
) -> dict[int, _Axis]:
    axes = {}
    for k, (a, (output, scale)) in enumerate(zip(chosen, outputs, strict=True)):
        axis = _Axis(x.shape[a], output, scale, transform)
        if transform == "tf_crop_and_resize":
            require(
                roi is not None and roi.size == 2 * len(chosen), "roi needs a start and an end for each axis"
            )
            assert roi is not None
            axis.roi = [expr.cast(roi[at], DataType.F32) for at in (k, k + len(chosen))]
        elif axis.factor == 1:
            continue
        axes[a] = axis
    return axes


def _scaled(x: Tensor, chosen: Sequence[int], scales: Tensor, context: Context) -> list[tuple[Size, Expr]]:
    require(scales.size == len(chosen), f"there are {scales.size} scales for {len(chosen)} axes")
    factors = (expr.cast(e, DataType.F32) for e in context.host.expressions(scales))
    return [_by_scale(x.shape[a], scale) for a, scale in zip(chosen, factors, strict=True)]


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    context: Context,
) -> Tensor:
    transform = one_of("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMS)
    chosen = axes_of(axes or range(x.rank), x.rank)
    if scales is not None and not scales.empty:
        require(not sizes, "it has both scales and sizes")
        outputs = _scaled(x, chosen, scales, context)
    else:
        require(len(sizes or ()) == len(chosen), f"it needs scales or sizes for {len(chosen)} axes")
        # The batch usually keeps its size, but under another symbol.
        pairs = zip(chosen, sizes or (), strict=True)
        wanted = [x.shape[a] if a < x.rank - 2 and size == x.shape[a] else size for a, size in pairs]
        outputs = _by_sizes([x.shape[a] for a in chosen], wanted, keep_aspect_ratio_policy)
    resized = _resized_axes(x, chosen, outputs, transform, roi)
    if one_of("mode", mode, ("nearest", "linear", "cubic")) == "nearest":
        rounding = ROUNDINGS[one_of("nearest_mode", nearest_mode, ROUNDINGS)]
        centred = "half_pixel" in transform and "tf" not in transform and nearest_mode.startswith("round")
        y = _nearest(x, resized, rounding, centred or (transform, nearest_mode) == ("asymmetric", "floor"))
    elif mode == "linear" and not antialias:
        y = _restored(_linear(real(x), resized), x.dtype)
    else:
        kernel: Callable[[Expr], Expr] = tent if mode == "linear" else lambda d: cubic(d, cubic_coeff_a)
        radius = 1 if mode == "linear" else 2
        y = real(x)
        for a, axis in resized.items():
            y = _filtered(y, a, axis, kernel, radius, bool(antialias), bool(exclude_outside))
        y = _restored(y, x.dtype)
    return _extrapolated(y, resized, extrapolation_value) if transform == "tf_crop_and_resize" else y


@operator("Resize", since=10)
@operator("Upsample", since=9)
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest", context: Context) -> Tensor:
    def rounding(at: Expr, scale: Expr) -> Expr:
        return expr.where(scale < 1, expr.apply("ceil", at), floor(at))

    axes = _resized_axes(x, range(x.rank), _scaled(x, range(x.rank), scales, context), "asymmetric")
    if one_of("mode", mode, ("nearest", "linear", "bilinear")) == "nearest":
        return _nearest(x, axes, rounding, repeats=True)
    return _restored(_linear(real(x), axes), x.dtype)


@operator("Upsample", since=7)
def upsample_by_attribute(
    x: Tensor, *, scales: list[float], mode: str = "nearest", context: Context
) -> Tensor:
    return upsample(x, constant(scales, DataType.F32), mode=mode, context=context)

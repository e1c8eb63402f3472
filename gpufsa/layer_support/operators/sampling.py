"""Sampling images at places that come from data. No place, however far off, causes a stray read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpufsa.core import expr
from gpufsa.core.division import flatten
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, product, require, same
from gpufsa.core.tensor import Contraction, Map, Tensor
from gpufsa.core.types import show_shape
from gpufsa.layer_support.interpolation import Tap, clamped, corners, interpolated, neighbours, whole
from gpufsa.layer_support.operators.convolution import check_filters, with_bias
from gpufsa.layer_support.registry import FLOATS, Context, Sizes, operator
from gpufsa.layer_support.tools import astype, floor, maximum, minimum, one_of, real, reshaped
from gpufsa.layer_support.windows import window

_GRID_MODES = {
    "nearest": "nearest",
    "linear": "linear",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}
# A bin of a region may exceed the image by this many samples. More would stall the device.
MAX_EXTRA_SAMPLES = 4096


def _zero_padded(x: Tensor, outer: Shape, coordinates: Sequence[Expr], mode: str = "linear") -> Expr:
    """An image of x, surrounded by zeros, at some coordinates."""
    taps = [[Tap(expr.as_index(at), weight) for at, weight in neighbours(c, mode)] for c in coordinates]
    return interpolated(taps, lambda at: expr.select(expr.inside(at, x.shape[2:]), x[(*outer, *at)], 0))


def _reflected(position: Expr, size: Size, align_corners: int) -> Expr:
    """A position mirrored into an axis, at the centres of the end pixels or at their outer edges."""
    if same(size, 1):
        return position
    if align_corners:
        at = expr.apply("rem", abs(position), 2 * (size - 1))
        return minimum(at, 2 * (size - 1) - at)
    at = expr.apply("rem", maximum(position, -1 - position), 2 * size)
    return minimum(at, 2 * size - 1 - at)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = _GRID_MODES[one_of("mode", mode, _GRID_MODES)]
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    problem = f"the grid {grid.info} does not fit the input {x.info}"
    require(x.rank == grid.rank >= 3, problem)
    require(grid.shape[-1] == x.rank - 2, problem)
    require(grid.shape[0] == x.shape[0], problem)
    image = real(x)

    def coordinate(i: Shape, axis: int) -> Expr:
        # The grid lists the last axis first.
        unit, size = expr.cast(grid[(i[0], *i[2:], x.rank - 1 - axis)], image.dtype), x.shape[axis]
        return (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2

    def taps(at: Expr, size: Size) -> list[Tap]:
        around = neighbours(at, mode)
        if padding_mode == "reflection":
            around = [(_reflected(position, size, align_corners), weight) for position, weight in around]
        return [Tap(clamped(position, size), weight) for position, weight in around]

    def element(i: Shape) -> Expr:
        coordinates = [coordinate(i, axis) for axis in range(2, x.rank)]
        if padding_mode == "zeros":
            return _zero_padded(image, i[:2], coordinates, mode)
        return interpolated(list(map(taps, coordinates, x.shape[2:])), lambda at: image[(*i[:2], *at)])

    return astype(Map((*x.shape[:2], *grid.shape[1:-1]), element), x.dtype)


@operator("AffineGrid", types=FLOATS)
def affine_grid(theta: Tensor, size: Sizes, *, align_corners: int = 0) -> Tensor:
    spatial = size[2:]
    rank, matrices = len(spatial), real(theta)
    require(theta.shape[1:] == (rank, rank + 1), f"theta {theta.info} does not transform {rank} axes")

    def unit(at: Size, extent: Size) -> Expr:
        position = expr.as_expr(at, matrices.dtype)
        if not align_corners:
            return (2 * position + 1) / extent - 1
        return position - 1 if extent == 1 else 2 * position / (extent - 1) - 1

    def element(i: Shape) -> Expr:
        point = reversed(list(map(unit, i[1:-1], spatial)))
        terms = (matrices[i[0], i[-1], k] * value for k, value in enumerate(point))
        return sum(terms, matrices[i[0], i[-1], rank])

    return astype(Map((theta.shape[0], *spatial, rank), element), theta.dtype)


def _check_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    require(x.rank == 4, f"the input {x.info} is not a batch of images")
    require(
        rois.rank == 2 and rois.shape[1] == columns, f"rois {rois.info} are not rows of {columns} numbers"
    )


@operator("RoiAlign", types=FLOATS)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    context: Context,
) -> Tensor:
    _check_regions(x, rois, 4)
    require(batch_indices.size == rois.shape[0], "it needs one batch index for each region")
    require(sampling_ratio >= 0, f"sampling_ratio is {sampling_ratio}, but may not be negative")
    transform = coordinate_transformation_mode or ("half_pixel" if context.since(16) else "output_half_pixel")
    centred = (
        one_of("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
        == "half_pixel"
    )
    average = one_of("mode", mode, ("avg", "max")) == "avg"
    image, boxes, bins = real(x), real(rois), (output_height, output_width)

    def span(i: Shape, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where a bin starts, its length, and how many samples it takes. Boxes list x before y."""
        start, end = (boxes[i[0], k - axis] * spatial_scale - 0.5 * centred for k in (1, 3))
        length = (end - start if centred else maximum(end - start, 1)) / bins[axis]
        if sampling_ratio:
            return start + length * i[2 + axis], length, expr.const(sampling_ratio, image.dtype)
        count = maximum(expr.apply("ceil", length), 0)
        sane = count <= x.shape[2 + axis] + MAX_EXTRA_SAMPLES
        count = expr.check(sane, expr.where(sane, count, 0), "a region is far larger than the image, or NaN")
        return start + length * i[2 + axis], length, count

    def taps(at: Expr, size: Size) -> list[Tap]:
        around = neighbours(minimum(maximum(at, 0), size - 1), "linear")
        return [Tap(clamped(position, size), weight) for position, weight in around]

    def element(i: Shape) -> Expr:
        sample = expr.checked_index(batch_indices[i[0]], x.shape[0], negative=False)
        spans = [span(i, 0), span(i, 1)]

        def term(k: Shape) -> Expr:
            steps = (expr.as_expr(step, image.dtype) + 0.5 for step in k)
            point = [start + step * length / n for step, (start, length, n) in zip(steps, spans, strict=True)]
            near = expr.all_of(*((at >= -1) & (at <= n) for at, n in zip(point, x.shape[2:], strict=True)))
            values = corners(list(map(taps, point, x.shape[2:])), lambda at: image[(sample, i[1], *at)])
            return expr.where(near, functools.reduce(Expr.__add__ if average else maximum, values), 0)

        samples = spans[0][2] * spans[1][2]
        total = expr.reduce("sum" if average else "max", [expr.as_index(whole(s[2])) for s in spans], term)
        return expr.where(samples > 0, total / samples if average else total, 0)

    return astype(Map((rois.shape[0], x.shape[1], *bins), element), x.dtype)


@operator("MaxRoiPool", types=FLOATS)
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Tensor:
    _check_regions(x, rois, 5)
    require(len(pooled_shape) == 2, f"pooled_shape {pooled_shape} is not a height and a width")
    boxes = real(rois)

    def span(i: Shape, axis: int) -> tuple[Expr, Expr]:
        """A bin's first position and its number of positions. Boxes list x before y."""
        scaled = (boxes[i[0], k - axis] * spatial_scale for k in (2, 4))
        start, end = (expr.where(v < 0, -floor(0.5 - v), floor(v + 0.5)) for v in scaled)
        length = maximum(end - start + 1, 1) / pooled_shape[axis]
        edges = floor(length * i[2 + axis]), expr.apply("ceil", length * (i[2 + axis] + 1))
        first, last = (minimum(maximum(whole(edge + start), 0), x.shape[2 + axis]) for edge in edges)
        return first, last - first

    def element(i: Shape) -> Expr:
        sample = expr.checked_index(whole(boxes[i[0], 0]), x.shape[0], negative=False)
        (top, height), (left, width) = span(i, 0), span(i, 1)
        row, column, *counts = map(expr.as_index, (top, left, height, width))
        largest = expr.reduce("max", counts, lambda k: x[sample, i[1], row + k[0], column + k[1]])
        return expr.where((height > 0) & (width > 0), largest, 0)

    return Map((rois.shape[0], x.shape[1], *pooled_shape), element)


@operator("DeformConv", types=FLOATS)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    check_filters(x, w, group, kernel_shape, "X")
    geometry = window(x.shape[2:], w.shape[2:], "NOTSET", pads, strides, dilations)
    (batch, channels), rank, image = x.shape[:2], x.rank - 2, real(x)
    require(
        offset_group >= 1 and channels % offset_group == 0,
        f"{channels} channels do not form {offset_group} groups",
    )
    places = offset_group * product(geometry.kernel)
    for name, given, depth in (("offset", offset, places * rank), ("mask", mask, places)):
        wanted = (batch, depth, *geometry.output)
        require(
            given is None or given.shape == wanted, f"{name} does not have the shape {show_shape(wanted)}"
        )

    def sample(i: Shape) -> Expr:
        n, position, tap, channel = i[0], i[1 : 1 + rank], i[1 + rank : -1], i[-1]
        place = flatten((channel // (channels // offset_group), *tap), (offset_group, *geometry.kernel))
        shifts = (expr.cast(offset[(n, place * rank + axis, *position)], image.dtype) for axis in range(rank))
        coordinates = [shift + at for shift, at in zip(shifts, geometry.source(position, tap), strict=True)]
        value = _zero_padded(image, (n, channel), coordinates)
        return value if mask is None else value * expr.cast(mask[(n, place, *position)], image.dtype)

    patches, filters = Map((batch, *geometry.output, *geometry.kernel, channels), sample), w.shape[0] // group

    def factors(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        (n, g, f), (*tap, channel) = i[:3], k
        weight = expr.cast(w[(g * filters + f, channel, *tap)], image.dtype)
        return patches[(n, *i[3:], *tap, g * w.shape[1] + channel)], weight

    y = Contraction((batch, group, filters, *geometry.output), (*geometry.kernel, w.shape[1]), factors)
    return with_bias(astype(reshaped(y, (batch, w.shape[0], *geometry.output)), x.dtype), bias)

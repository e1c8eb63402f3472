"""3x3 convolutions on CPU devices by Winograd's F(4x4, 3x3), which needs a quarter of the products.

One kernel transforms the input tiles, multiplies, and transforms back into the store hook.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufsa.core import expr
from gpufsa.core.division import flatten, rejoin, unflatten
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import Index, Shape, Size, Var, ceil_div, hint, product, same
from gpufsa.core.types import DataType
from gpufsa.workloads.builder import Builder
from gpufsa.workloads.codegen.writer import Kernel
from gpufsa.workloads.groups import extents, spread
from gpufsa.workloads.kinds.operands import Operands

# Toom-Cook at the points 0, 1, -1, 2, -2 and infinity. The template holds the other two transforms.
_FILTER = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


@dataclass(frozen=True)
class WinogradSchedule:
    """A register tile of `rows` image tiles by `vectors`; a work-item's share is as in CpuSchedule."""

    rows: int
    vectors: int
    row_tiles: int
    column_tiles: int


class Tiles:
    """The output in tiles of 4x4, each computed from 6x6 inputs."""

    def __init__(self, operands: Operands) -> None:
        self._product = operands.product
        *self._images, self._y, self._x = self._product.m
        self.shape = (
            product(extents(self._images)),
            ceil_div(self._y.extent, 4),
            ceil_div(self._x.extent, 4),
        )
        self.count = product(self.shape)

    def _place(self, tile: Size, y: Size, x: Size) -> Shape:
        image, down, across = unflatten(tile, self.shape)
        return image, down * 4 + y, across * 4 + x

    def pixel(self, tile: Size, y: Size, x: Size, channel: Size) -> Expr:
        """The padded input. `a` depends on position plus tap alone, so the position may run two further."""
        image, y, x = self._place(tile, y, x)
        tap_y, tap_x, depth = self._product.k
        at = {self._y: y, self._x: x, tap_y: 0, tap_x: 0, depth: channel} | spread(self._images, image)
        within = expr.all_of(y < self._y.extent + 2, x < self._x.extent + 2)
        return expr.select(within, substitute(self._product.a, at), 0)

    def row(self, tile: Size, y: Size, x: Size) -> tuple[Size, Expr]:
        """An output's row in the product, and whether it exists."""
        place = self._place(tile, y, x)
        shape = (self.shape[0], self._y.extent, self._x.extent)
        return rejoin(flatten(place, shape), final=True), expr.inside(place, shape)


def _slides(a: Expr, position: Var, tap: Var) -> bool:
    return same(tap.extent, 3) and substitute(a, {position: Index.of(position) + Index.of(tap), tap: 0}) is a


def schedules(operands: Operands, builder: Builder) -> list[WinogradSchedule]:
    p, width = operands.product, builder.target.vector_width
    if not (operands.constant_b and len(p.k) == 3 and len(p.m) >= 2 and not p.batch):
        return []
    if not (_slides(p.a, p.m[-2], p.k[0]) and _slides(p.a, p.m[-1], p.k[1])):
        return []
    tiles, channels, columns = hint(Tiles(operands).count), hint(p.k[2].extent), hint(operands.columns)
    # The weights grow fourfold, which pays only if enough tiles use them. Halves are too coarse for it.
    narrow = builder.precision == "fp16" or p.b.dtype is not DataType.F32
    if (
        narrow
        or tiles < 12
        or not 32 <= channels <= 512
        or columns < 32
        or operands.run_length("a", "k", width) < width
    ):
        return []
    vectors = 4 if width == 16 else 2
    rows = min((6, 5, 4), key=lambda r: -(-tiles // r) * (r + 0.7))
    all_rows, all_columns = -(-tiles // rows), -(-columns // (vectors * width))
    # The transformed inputs of a work-item, 36 floats a tile and channel, should stay in cache.
    row_blocks = -(-all_rows // max(4096 // (channels * rows), 16 // rows))
    units = builder.target.compute_units
    column_blocks = (
        1 if row_blocks >= 4 * units else min(units // np.gcd(units, row_blocks).item(), all_columns)
    )
    return [WinogradSchedule(rows, vectors, -(-all_rows // row_blocks), -(-all_columns // column_blocks))]


def build(operands: Operands, builder: Builder, tile: WinogradSchedule) -> Kernel:
    width, tiles = builder.target.vector_width, Tiles(operands)
    panel, channels = tile.vectors * width, hint(operands.product.k[2].extent)

    def transformed(b: Any) -> Any:
        both_ways = np.kron(_FILTER, _FILTER).astype(np.float32)
        return (both_ways @ b.reshape(9, -1)).reshape(36, channels, -1, panel).transpose(2, 0, 1, 3)

    row_blocks = ceil_div(tiles.count, tile.rows * tile.row_tiles)
    column_blocks = ceil_div(operands.columns, panel * tile.column_tiles)
    shape = (-(-hint(operands.columns) // panel), 36, channels, panel)
    return builder.writer().render(
        "winograd_cpu.cl",
        groups=[row_blocks * column_blocks * builder.spacing],
        local_size=[1],
        flops=operands.flops,
        operands=operands,
        weights=operands.packed(panel, 1, transformed, f"Winograd panels of {panel}", shape=shape),
        tile=tile,
        image=tiles,
        C=channels,
        W=width,
        spacing=builder.spacing,
        row_blocks=row_blocks,
    )

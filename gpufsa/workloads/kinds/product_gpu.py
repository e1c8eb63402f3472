"""Convolutions and matrix products on GPUs, in portable OpenCL: an implicit GEMM in tiles."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core.sizes import ceil_div, hint
from gpufsa.workloads.builder import Builder
from gpufsa.workloads.codegen.writer import Kernel
from gpufsa.workloads.kinds.operands import Operands


@dataclass(frozen=True)
class GpuSchedule:
    """A work-group's tile, and a work-item's part of it.

    Where the output is too small to fill the device, `slices` teams share the depth. A depth
    of zero means no local memory: every work-item reads its own operands.
    """

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.slices

    @property
    def local_bytes(self) -> int:
        tiles = 2 * self.depth * (self.rows + self.columns + 8)
        return 4 * max(tiles, (self.slices > 1) * self.slices * self.rows * self.columns)


_TILES = (
    (64, 128, 16, 8, 8),
    (128, 64, 16, 8, 8),
    (64, 64, 16, 8, 4),
    (64, 64, 32, 8, 8, 2),
    (128, 32, 16, 8, 4),
    (128, 16, 16, 4, 4),
    (64, 32, 32, 8, 4, 4),
    (32, 64, 32, 4, 8, 4),
    (32, 32, 16, 4, 4),
    (32, 32, 32, 4, 4, 2),
    (32, 32, 64, 4, 4, 4),
    (16, 32, 64, 4, 4, 8),
    (16, 16, 128, 4, 4, 16),
)
_WITHOUT_LOCAL = ((32, 64, 0, 8, 4), (16, 16, 0, 4, 4), (4, 4, 0, 4, 4))


def schedules(operands: Operands, builder: Builder) -> list[GpuSchedule]:
    batches, m, n, k = map(hint, operands.product.sizes)
    target = builder.target

    def cost(s: GpuSchedule) -> float:
        groups = batches * -(-m // s.rows) * -(-n // s.columns)
        waves = -(-groups // target.compute_units)
        work = s.rows * s.columns * (k + 32) * (1 + 2 / s.item_rows + 2 / s.item_columns)
        return waves * work * (1 + 8 / s.rows + 8 / s.columns) * (1 + 128 / min(waves * s.threads, 512))

    tiled = sorted((GpuSchedule(*tile) for tile in _TILES), key=cost)
    direct = [GpuSchedule(*tile) for tile in _WITHOUT_LOCAL]
    # Where local memory is ordinary cached memory, as on Mali, copying into it gains nothing.
    found = direct + tiled if target.kind == "gpu" and not target.dedicated_local else tiled + direct
    return [s for s in found if s.threads <= target.max_work_group and s.local_bytes <= target.local_bytes]


def build(operands: Operands, builder: Builder, tile: GpuSchedule) -> Kernel:
    row_blocks, column_blocks = ceil_div(operands.rows, tile.rows), ceil_div(operands.columns, tile.columns)
    return builder.writer().render(
        "product_gpu.cl" if tile.depth else "product_direct.cl",
        groups=[row_blocks * column_blocks * operands.batches],
        local_size=[tile.threads],
        flops=operands.flops,
        operands=operands,
        weights=operands.packed(4, 4, lambda b: b, "rows") if operands.constant_b else None,
        tile=tile,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )

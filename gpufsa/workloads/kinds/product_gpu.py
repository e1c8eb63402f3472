"""Convolutions and matrix products on GPUs, in portable OpenCL: an implicit GEMM in tiles."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core.sizes import ceil_div, hint
from gpufsa.core.target import Target
from gpufsa.workloads.builder import Builder
from gpufsa.workloads.codegen.writer import Kernel
from gpufsa.workloads.groups import Group
from gpufsa.workloads.kinds.operands import Operands


@dataclass(frozen=True)
class GpuSchedule:
    """A work-group's tile, a work-item's part of it, and the number of slices of the depth."""

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns)

    @property
    def local_bytes(self) -> int:
        return 2 * self.depth * (self.rows + self.columns + 8) * 4


_TILES = (
    (128, 128, 8, 8, 8),
    (128, 64, 16, 8, 8),
    (64, 64, 16, 8, 4),
    (64, 64, 16, 4, 4),
    (128, 32, 16, 8, 4),
    (32, 32, 16, 4, 4),
    (16, 16, 8, 4, 4),
)


def schedules(operands: Operands, target: Target) -> list[GpuSchedule]:
    batches, m, n, k = map(hint, operands.product.sizes)

    def cost(s: GpuSchedule) -> float:
        groups = batches * -(-m // s.rows) * -(-n // s.columns)
        waves = -(-groups // target.compute_units)
        return waves * s.rows * s.columns * k * (1 + 24 / s.rows + 24 / s.columns)

    found = [GpuSchedule(*tile) for tile in _TILES]
    fitting = [s for s in found if s.threads <= target.max_work_group and s.local_bytes <= target.local_bytes]
    return sorted(fitting, key=cost)


def build(group: Group, builder: Builder) -> list[Kernel]:
    operands = Operands(group, builder)
    tile = builder.choose(operands.work, schedules(operands, builder.target))
    row_blocks, column_blocks = ceil_div(operands.rows, tile.rows), ceil_div(operands.columns, tile.columns)
    kernel = builder.writer().render(
        "product_gpu.cl",
        groups=[row_blocks * column_blocks * operands.batches],
        local_size=[tile.threads],
        flops=operands.flops,
        operands=operands,
        weights=operands.packed(128, 32, lambda b: b, "rows") if operands.constant_b else None,
        tile=tile,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
    )
    return [kernel]

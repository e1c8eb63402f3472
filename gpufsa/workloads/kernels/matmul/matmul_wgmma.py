"""Large matmuls and convolutions of halves on Hopper, whose tensor cores read local memory themselves."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core.profiles.costs import TensorCores
from gpufsa.core.sizes import Size, ceil_div
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.family import Family, single
from gpufsa.workloads.kernels.matmul.staging import CHUNK_BYTES, StagedMatmul, has_few_steps, operand_type
from gpufsa.workloads.kernels.matmul.tile_cost import Counts, occupancy
from gpufsa.workloads.kernels.matmul.work import MatmulWork
from gpufsa.workloads.kernels.space import Space

# A team is four warps, which NVIDIA calls a warpgroup.
TEAM = 128


@dataclass(frozen=True)
class Schedule:
    """A work-group's tile and a team's part; local memory holds `stages` tiles, `chunks` * 16 bytes deep.

    With an `overlap` of 1, a tile's products start before those of the last are done. That takes up a stage.
    """

    rows: int
    columns: int
    team_rows: int
    team_columns: int
    chunks: int
    stages: int
    overlap: int

    @property
    def threads(self) -> int:
        return TEAM * (self.rows // self.team_rows) * (self.columns // self.team_columns)

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.chunks * CHUNK_BYTES


def counts(work: MatmulWork, s: Schedule) -> Counts:
    steps, sums = ceil_div(work.hints[3] * 2, CHUNK_BYTES * s.chunks), s.team_rows * s.team_columns // TEAM
    # Its operands take no registers.
    per_unit, rounds = occupancy(work, s, sums - 32, s.local_bytes * min(steps, s.stages) // s.stages)
    return Counts(
        load=per_unit * steps * s.chunks * (s.rows + s.columns),
        store=per_unit * s.rows * s.columns,
        step=rounds * steps / (s.stages - 1 - s.overlap),
        multiply=per_unit * steps * s.chunks * s.rows * s.columns,
        epilogue=rounds * sums,
        start=rounds,
    )


def _costs(work: MatmulWork) -> TensorCores | None:
    usable = work.target.warp_groups and operand_type(work) is DataType.F16
    return work.profile.tensor_cores if usable else None


def _fits(work: MatmulWork, s: Schedule) -> bool:
    return s.threads <= work.target.max_work_group and s.local_bytes <= work.target.static_local_bytes


def schedules(work: MatmulWork) -> list[Schedule]:
    if (cores := _costs(work)) is None:
        return []
    costs = cores.team_matmul
    legal = [s for tile in costs.tiles if _fits(work, s := Schedule(*tile))]
    # A work-item that gathers one whole row knows, as it is compiled, where each of its elements lies.
    gathers = has_few_steps(work) and not work.prefers_depth("a")
    return sorted(
        legal, key=lambda s: (gathers != (s.threads == s.rows), counts(work, s).microseconds(costs))
    )


def _pays(work: MatmulWork) -> bool:
    """Smaller products gain nothing, and the large tiles would slow a chain down."""
    (batches, rows, columns, depth), cores = work.hints, _costs(work)
    is_large = cores is not None and 2 * batches * rows * columns * depth >= cores.least_team_flops
    return is_large and min(rows, columns, depth) >= 64


def space(work: MatmulWork) -> Space | None:
    if (cores := _costs(work)) is None:
        return None

    def legal(s: Schedule) -> bool:
        whole = s.rows % s.team_rows == 0 and s.columns % s.team_columns == 0
        # A work-item's sums and 32 more must fit its registers.
        sums = s.team_rows * s.team_columns // TEAM
        return whole and sums <= 128 and s.threads * (sums + 32) <= 1 << 16 and _fits(work, s)

    columns = (32, 64, 96, 128, 192, 256)
    values = [(64, 128, 192, 256), columns, (64, 128), columns, (4, 8, 16), (3, 4, 5, 6), (0, 1)]
    return Space(Schedule, values, legal, lambda s: counts(work, s).microseconds(cores.team_matmul))


class MatmulWgmma(StagedMatmul):
    template = "matmul_wgmma"
    # The hardware swizzles by the bits of an address.
    alignment = 1024

    def __init__(self, work: MatmulWork, schedule: Schedule) -> None:
        self.busy_stages = 1 + schedule.overlap
        super().__init__(work, schedule)

    @property
    def panel(self) -> int:
        return min(self.schedule.chunks, 8)

    @property
    def sizes(self) -> dict[str, Size]:
        return super().sizes | {"WM": self.schedule.team_rows, "WN": self.schedule.team_columns}


FAMILY = Family("matmul_wgmma", "matmul", schedules, single(MatmulWgmma), _pays, space=space)

"""Matmuls and convolutions on NVIDIA's tensor cores, through inline PTX."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core.sizes import Size, ceil_div
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.family import Family, LocalArray, single
from gpufsa.workloads.kernels.matmul.staging import CHUNK_BYTES, StagedMatmul, operand_type
from gpufsa.workloads.kernels.matmul.tile_cost import Counts, occupancy
from gpufsa.workloads.kernels.matmul.work import MatmulWork
from gpufsa.workloads.kernels.space import Space, doublings


@dataclass(frozen=True)
class Schedule:
    """A work-group's tile and a warp's part; `stages` tiles, `chunks` * 16 bytes deep, are in flight.

    `slices` warps share each part along the depth.
    """

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    chunks: int
    stages: int
    slices: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.slices * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.chunks * CHUNK_BYTES


def counts(work: MatmulWork, s: Schedule, dtype: DataType | None = None) -> Counts:
    itemsize = (dtype or operand_type(work) or DataType.F32).itemsize
    steps = ceil_div(work.hints[3] * itemsize, CHUNK_BYTES * s.chunks)
    sums = s.warp_rows * s.warp_columns // 32
    per_unit, rounds = occupancy(work, s, sums)
    lines = s.rows + s.columns + s.threads // 32 // s.slices * (s.warp_rows + s.warp_columns)
    return Counts(
        load=per_unit * steps * s.chunks * lines,
        store=per_unit * s.rows * s.columns,
        step=rounds * steps / (s.stages - 1) / s.slices**0.5,
        multiply=rounds * steps * sums * s.chunks / s.slices,
        epilogue=rounds * sums * s.slices**0.5,
        start=rounds,
    )


def _is_usable(work: MatmulWork, dtype: DataType | None) -> bool:
    return work.target.has_tensor_cores and (dtype or operand_type(work)) is not None


def _is_legal(work: MatmulWork, s: Schedule, sliced: bool) -> bool:
    whole = s.warp_rows <= s.rows and s.warp_columns <= s.columns and 2 * s.slices <= s.chunks
    fits = (
        s.threads <= min(work.target.max_work_group, 256) and s.local_bytes <= work.target.static_local_bytes
    )
    return whole and fits and (sliced or s.slices == 1)


def schedules(work: MatmulWork, dtype: DataType | None = None, sliced: bool = True) -> list[Schedule]:
    """`dtype` is that of operands that are no floats. Unless `sliced`, no schedule has several slices."""
    if work.profile.tensor_cores is None or not _is_usable(work, dtype):
        return []
    costs = work.profile.tensor_cores.matmul
    legal = [s for tile in costs.tiles if _is_legal(work, s := Schedule(*tile), sliced)]

    def rank(s: Schedule) -> tuple[bool, float]:
        """Slices pay only while compute units are idle."""
        return s.slices > 1 and occupancy(work, s, 0)[0] > 1, counts(work, s, dtype).microseconds(costs)

    return sorted(legal, key=rank)


def space(work: MatmulWork, dtype: DataType | None = None, sliced: bool = True) -> Space | None:
    if work.profile.tensor_cores is None or not _is_usable(work, dtype):
        return None
    costs = work.profile.tensor_cores.matmul
    values = [
        doublings(16, 256),
        doublings(32, 256),
        (16, 32, 64),
        (32, 64),
        (4, 8, 16),
        (3, 4, 5, 6),
        (1, 2, 4),
    ]
    return Space(
        Schedule,
        values,
        lambda s: _is_legal(work, s, sliced),
        lambda s: counts(work, s, dtype).microseconds(costs),
    )


class MatmulMma(StagedMatmul):
    template = "matmul_mma"
    # For bytes: whether the template is to keep `row_sum` and `column_sum`.
    row_sums = column_sums = False

    @property
    def sizes(self) -> dict[str, Size]:
        s = self.schedule
        warps = {"WARPS": s.threads // 32 // s.slices, "SLICES": s.slices}
        return super().sizes | {"WM": s.warp_rows, "WN": s.warp_columns} | warps

    @property
    def local_arrays(self) -> list[LocalArray]:
        """In the end, the slices' sums meet where the tiles were."""
        (tiles,), s = super().local_arrays, self.schedule
        return [tiles._replace(shape=(max(tiles.shape[0], (s.slices - 1) * s.rows * s.columns // 4),))]


FAMILY = Family("matmul_mma", "matmul", schedules, single(MatmulMma), chains=("groups",), space=space)

"""The cost model that ranks the tiles of a matmul on a GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpufsa.core.profiles.costs import TileCosts
from gpufsa.core.sizes import ceil_div
from gpufsa.workloads.kernels.matmul.work import MatmulWork


class Counts(NamedTuple):
    """What a launch does of each thing that `TileCosts` has a price for."""

    load: float
    store: float
    step: float
    multiply: float
    epilogue: float
    start: float

    def microseconds(self, costs: TileCosts) -> float:
        return sum(count * getattr(costs, name) for name, count in zip(self._fields, self, strict=True))


def occupancy(work: MatmulWork, schedule: Any, sums: int, local_bytes: int = 0) -> tuple[int, int]:
    """The work-groups of each compute unit, and the rounds that they take, given how many fit at once.

    `local_bytes` is for a kernel that needs less than its schedule says.
    """
    (batches, m, n, _), tiling = work.hints, work.profile.tiling
    assert tiling is not None
    groups = batches * ceil_div(m, schedule.rows) * ceil_div(n, schedule.columns)
    per_unit = ceil_div(groups, work.target.cores)
    registers = schedule.threads * (sums + tiling.spare_registers)
    resident = min(tiling.registers // registers, tiling.local_bytes // (local_bytes or schedule.local_bytes))
    return per_unit, ceil_div(per_unit, max(resident, 1))

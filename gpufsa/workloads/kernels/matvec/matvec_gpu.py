"""Matrix-vector products on GPUs. A work-item has four columns and a slice of the depth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from gpufsa.core import expr
from gpufsa.core.division import smaller
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Size, ceil_div, hint, same
from gpufsa.core.target import WARP
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.quantised import PANEL
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import Family, LocalArray, Store, single, var
from gpufsa.workloads.kernels.matmul import staging
from gpufsa.workloads.kernels.matmul.work import MatmulWork
from gpufsa.workloads.kernels.matvec.work import MatvecKernel, MatvecWork
from gpufsa.workloads.kernels.space import Space, doublings


@dataclass(frozen=True)
class Schedule:
    """A work-group takes so many `columns` of one row. With `integer` it rounds the row to bytes."""

    threads: int
    columns: int
    integer: bool


def lies_by_column(work: MatmulWork) -> bool:
    """Whether float weights are packed with each column contiguous, as tensor cores have them."""
    return not work.matmul.quantised and bool(work.profile.tensor_cores and staging.operand_type(work))


def _packed(work: MatmulWork) -> Constant:
    """Float weights as the matmuls for many rows have them."""
    return staging.packed(work) if lies_by_column(work) else work.packed(4, 4, lambda b: b, "rows")


def weight(work: MatmulWork, k: Size, n: Size) -> Expr:
    """One of the packed float weights."""
    return _packed(work)[(0, n, k) if lies_by_column(work) else (0, k, n)]


def schedules(work: MatvecWork) -> list[Schedule]:
    if work.profile.tiling is None:
        return []
    decoding, (_, rows, columns, _) = work.profile.decoding, work.hints
    wanted = decoding.groups_per_unit * work.target.cores
    narrowest = 4 if lies_by_column(work) else PANEL
    found = []
    for integer in (True, False) if work.quantised and work.quantised.integer_dot else (False,):
        for threads in dict.fromkeys(map(work.context.threads, decoding.threads)):
            # Neighbouring work-items read neighbouring memory, so a warp's worth shares each column.
            widest = max(threads // 8 if lies_by_column(work) else threads, 4)
            widths = [min(narrowest << i, widest) for i in range(6)]
            ranked = sorted(set(widths), key=lambda n: abs(math.log(rows * ceil_div(columns, n) / wanted)))
            found += [Schedule(threads, width, integer) for width in ranked[:2]]
    return [s for s in found if work.context.fits(s.threads, MatvecGpu(work, s).local_bytes)]


def space(work: MatvecWork) -> Space | None:
    if not (offered := schedules(work)):
        return None
    by_column = lies_by_column(work)

    def legal(s: Schedule) -> bool:
        shared = s.columns <= max(s.threads // 8 if by_column else s.threads, 4)
        return shared and work.context.fits(s.threads, MatvecGpu(work, s).local_bytes)

    integer = sorted({s.integer for s in offered})
    return Space(
        Schedule, [work.context.group_sizes, doublings(4 if by_column else PANEL, 512), integer], legal
    )


class MatvecGpu(MatvecKernel):
    template = "matvec_gpu"
    by_sub_groups = False

    def __init__(self, work: MatvecWork, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        self.by_column = lies_by_column(work)
        if not self.quantised:
            self.step, self.steps = 8, hint(work.depth) // 8
            self.k = var("step", self.steps) * self.step
        self._quads = ceil_div(hint(work.columns), 4)
        self.slices = schedule.threads * 4 // schedule.columns
        self.blocks = ceil_div(hint(work.columns), schedule.columns)
        self.n = var("quad", self._quads) * 4 + lane(4)
        # The steps whose loads are in flight together.
        self.unroll = max(work.profile.decoding.loads_in_flight // (4 * len(self.names)), 1)
        # With few registers, weights are loaded only once the earlier ones have been used.
        self.loads_in_turn = work.profile.decoding.loads_in_flight < 4

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.work.rows * self.blocks,)

    @property
    def sizes(self) -> dict[str, Size]:
        shares = {"THREADS": self.threads, "COLUMNS": self.schedule.columns, "SLICES": self.slices}
        kept = self.slices // self.slices_in_a_warp if self.slices_in_a_warp > 1 else min(self.slices, 16)
        return super().sizes | shares | {"QUADS": self._quads, "FAN": min(self.threads, 16), "KEPT": kept}

    @property
    def exchanges(self) -> bool:
        """Whether the members of a warp can add up their sums without local memory."""
        return bool(self.work.target.ptx) and self.threads % WARP == 0

    @property
    def apart(self) -> int:
        """How far apart the work-items are that have neighbouring slices of the same columns."""
        return 1 if self.by_column else self.schedule.columns // 4

    @property
    def slices_in_a_warp(self) -> int:
        return min(max(WARP // self.apart, 1), self.slices) if self.exchanges else 1

    @property
    def local_arrays(self) -> list[LocalArray]:
        """An odd pitch spreads the slices over all banks."""
        pitch = self.schedule.columns // 4 | 1
        arrays = [LocalArray("float4", f"{name}_parts", (self.slices, pitch)) for name in self.names]
        arrays += [LocalArray("float", f"{e.attr}_shares", (self.threads,)) for e in self._sums.values()]
        if self.schedule.integer:
            arrays.append(LocalArray("int4", "bytes", (self.step // 16, self.steps)))
            arrays.append(LocalArray("float2", "factors", (self.steps,)))
        return arrays

    @cached_property
    def _weights(self) -> dict[str, Constant]:
        return {name: _packed(product) for name, product in self.work.products.items()}

    def streams(self, tensor: Tensor) -> bool:
        """A decoder's weights would otherwise push out its cache of keys, and even the kernels' code."""
        is_large = hint(tensor.size) >= hint(self.work.columns * self.work.depth) // 8
        return tensor.constant and is_large and same(self.work.rows, 1)

    def weights(self, name: str) -> Constant:
        return self._weights[name]

    def column(self, name: str, j: int) -> Expr:
        """A step of the work-item's column j."""
        n = smaller(var("quad", self._quads) * 4 + j, self.work.columns - 1)
        return expr.cast(self.weights(name)[0, n, self.k + lane(self.step)], DataType.F32)

    def row(self, name: str, i: int) -> Expr:
        """Row i of a step."""
        return expr.cast(self.weights(name)[0, self.k + i, self.n], DataType.F32)

    @property
    def result(self) -> Store:
        return self.work.store(0, self.m, var("n", self.work.columns))


class MatvecSubGroup(MatvecGpu):
    """Sub-groups sum the statistics of a norm, which saves a barrier for each."""

    by_sub_groups = True
    extensions = ("cl_khr_subgroups",)


def _sub_group_schedules(work: MatvecWork) -> list[Schedule]:
    offered = schedules(work) if work.target.sub_groups else []
    return [s for s in offered if MatvecGpu(work, s).statistics]


SUB_GROUP = Family(
    "matvec_sub_group",
    "matvec",
    _sub_group_schedules,
    single(MatvecSubGroup),
    space=lambda work: space(work) if _sub_group_schedules(work) else None,
)
FAMILY = Family("matvec_gpu", "matvec", schedules, single(MatvecGpu), chains=("groups",), space=space)

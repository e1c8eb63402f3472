"""Convolutions with few filters on CPUs. Filters would not fill a vector, so its lanes are pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpufsa.core.division import smaller
from gpufsa.core.rewrite import Rewriter
from gpufsa.core.sizes import Index, Var, ceil_div, guard, hint
from gpufsa.workloads.kernels.family import Family, Kernel
from gpufsa.workloads.kernels.matmul import matmul_cpu
from gpufsa.workloads.kernels.matmul.work import MatmulWork, Rearranged
from gpufsa.workloads.kernels.space import Space


class Transposed(Rearranged):
    """The same work, with pixels for columns. The last vector of each line overlaps the one before."""

    def __init__(self, work: MatmulWork) -> None:
        old, width = work.matmul, work.target.vector_width
        *lines, x = old.m
        guard(x.extent >= width)
        vector, lane = Var(ceil_div(x.extent, width)), Var(width)
        along = Rewriter({x: smaller(Index.of(vector) * width, x.extent - width) + Index.of(lane)})
        pixels, total = along(old.a), along(old.total)
        matmul = replace(old, m=old.n, n=[*lines, vector, lane], a=old.b, b=pixels, total=total)
        super().__init__(work, matmul, along)


def _suits(work: MatmulWork) -> bool:
    """Whether filters leave half a vector empty, and two vectors' worth of pixels lie side by side."""
    if work.profile.blocking is None or not work.constant_b or not work.runs_along("a", "m"):
        return False
    return 2 * work.hints[2] <= work.target.vector_width <= hint(work.matmul.m[-1].extent) // 2


def schedules(work: MatmulWork) -> list[matmul_cpu.Schedule]:
    return matmul_cpu.schedules(Transposed(work)) if _suits(work) else []


def space(work: MatmulWork) -> Space | None:
    return matmul_cpu.space(Transposed(work)) if _suits(work) else None


def kernels(work: MatmulWork, schedule: matmul_cpu.Schedule) -> Sequence[Kernel]:
    return [matmul_cpu.MatmulCpu(Transposed(work), schedule)]


FAMILY = Family("matmul_cpu_thin", "matmul", schedules, kernels, chains=("threads",), space=space)

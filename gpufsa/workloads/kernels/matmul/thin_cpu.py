"""Convolutions with few filters on CPUs. Filters would not fill a vector, so its lanes are pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpufsa.core import expr
from gpufsa.core.rewrite import Rewriter
from gpufsa.core.sizes import Index, Size, Var, hint, round_up
from gpufsa.workloads.kernels.family import Family, Kernel, Store
from gpufsa.workloads.kernels.matmul import matmul_cpu
from gpufsa.workloads.kernels.matmul.work import MatmulWork, Rearranged
from gpufsa.workloads.kernels.space import Space


class Transposed(Rearranged):
    """The same work, with pixels for columns. Each line of them is padded to whole vectors."""

    def __init__(self, work: MatmulWork) -> None:
        old = work.matmul
        *lines, x = old.m
        padded = Var(round_up(x.extent, work.target.vector_width))
        along, self._inside = Rewriter({x: Index.of(padded)}), expr.as_expr(Index.of(padded) < x.extent)
        pixels = expr.select(self._inside, along(old.a), 0)
        matmul = replace(old, m=old.n, n=[*lines, padded], a=old.b, b=pixels, total=along(old.total))
        super().__init__(work, matmul, along)

    def store(self, batch: Size, m: Size, n: Size) -> Store:
        store = super().store(batch, m, n)
        return store._replace(guard=store.guard & self.matmul.at(self._inside, n=n))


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

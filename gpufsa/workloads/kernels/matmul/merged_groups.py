"""Convolutions in narrow groups on tensor cores: several become one, with zeros between their weights.

That multiplies the arithmetic, but a tile is full, and a pixel's channels are read in long runs. An infinity
in the input meets those zeros, and gives NaN in the other groups. So this is never done in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpufsa.core import expr
from gpufsa.core.division import unflatten
from gpufsa.core.rewrite import Rewriter, substitute
from gpufsa.core.sizes import Index, Var, hint
from gpufsa.workloads.fusion.groups import Matmul
from gpufsa.workloads.kernels.family import Family, Kernel
from gpufsa.workloads.kernels.matmul import matmul_mma
from gpufsa.workloads.kernels.matmul.work import MatmulWork, Rearranged
from gpufsa.workloads.kernels.space import Space

# The narrowest tile.
COLUMNS = 32


def _groups_to_merge(work: MatmulWork) -> int:
    """As many as fill a tile, if their channels lie side by side."""
    if work.context.precision == "fp32" or not work.has_adjacent_groups:
        return 1
    groups = hint(work.matmul.batch[-1].extent)
    return max((n for n in range(1, COLUMNS // hint(work.columns) + 1) if groups % n == 0), default=1)


class MergedGroups(Rearranged):
    """The same work, with `count` of its batches in each one."""

    def __init__(self, work: MatmulWork, count: int) -> None:
        old = work.matmul
        (*batch, group), (filter_,), (*taps, channel) = old.batch, old.n, old.k
        outer = [Var(hint(group.extent) // count)] * (hint(group.extent) > count)
        first = Index.of(outer[0]) * count if outer else 0
        n, k = Var(filter_.extent * count), Var(channel.extent * count)
        own, within = unflatten(Index.of(n), (count, filter_.extent))
        read, place = unflatten(Index.of(k), (count, channel.extent))
        by_column = Rewriter({group: first + own, filter_: within, channel: place})
        a = substitute(old.a, {group: first + read, channel: place})
        b = expr.where(expr.all_of(own >= read, own <= read), by_column(old.b), 0)
        matmul = Matmul([*batch, *outer], old.m, [n], [*taps, k], a, b, by_column(old.total))
        super().__init__(work, matmul, by_column)


def merged(work: MatmulWork) -> MatmulWork | None:
    count = _groups_to_merge(work) if work.target.has_tensor_cores else 1
    return MergedGroups(work, count) if count > 1 else None


def schedules(work: MatmulWork) -> list[matmul_mma.Schedule]:
    return matmul_mma.schedules(wider) if (wider := merged(work)) else []


def space(work: MatmulWork) -> Space | None:
    return matmul_mma.space(wider) if (wider := merged(work)) else None


def kernels(work: MatmulWork, schedule: matmul_mma.Schedule) -> Sequence[Kernel]:
    return [matmul_mma.MatmulMma(MergedGroups(work, _groups_to_merge(work)), schedule)]


FAMILY = Family("matmul_mma_groups", "matmul", schedules, kernels, chains=("groups",), space=space)

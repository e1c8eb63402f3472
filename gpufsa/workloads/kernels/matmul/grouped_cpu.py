"""Convolutions in narrow groups on CPUs, for images whose channels lie last. A vector holds several groups.

Each lane multiplies its own input channel by the weight of each filter in its group, into a sum for each.
Those sums are diagonals of the group's matrix: turned within the group and added up, they give the filters'
results. So the inner loop moves no lanes, and groups never meet, not even through a zero.
"""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.core.division import smaller, unflatten
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import Rewriter, substitute
from gpufsa.core.sizes import Index, Size, Var, ceil_div, hint
from gpufsa.core.tensor import Constant
from gpufsa.workloads.fusion.groups import Matmul
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import Family, Kernel, Store, var
from gpufsa.workloads.kernels.matmul.matmul_cpu import registers
from gpufsa.workloads.kernels.matmul.work import MatmulKernel, MatmulWork, Rearranged
from gpufsa.workloads.kernels.space import Space, doublings

# The pixels of a work-item.
BLOCK_ROWS = 48


@dataclass(frozen=True)
class Schedule:
    """A register tile has so many `rows`, which are pixels. A work-item does `row_tiles` of them."""

    rows: int
    row_tiles: int


class Diagonals(Rearranged):
    """The same work, with a vector's worth of groups in each batch, and a group's diagonals in the depth.

    The last batch overlaps the one before if the groups do not fill it. Here `a` depends on the column.
    """

    def __init__(self, work: MatmulWork) -> None:
        old, width = work.matmul, work.target.vector_width
        (*batch, group), (filter_,), (*taps, channel) = old.batch, old.n, old.k
        self.channels, groups = hint(channel.extent), hint(group.extent)
        count = width // self.channels
        outer = [Var(ceil_div(groups, count))] * (groups > count)
        first = smaller(Index.of(outer[0]) * count, groups - count) if outer else 0
        n, diagonal = Var(width), Var(self.channels)
        own, within = unflatten(Index.of(n), (count, self.channels))
        by_lane = Rewriter({group: first + own, filter_: within, channel: within})
        turned = (within + self.channels - Index.of(diagonal)) % self.channels
        b = substitute(old.b, {group: first + own, filter_: turned, channel: within})
        matmul = Matmul(
            [*batch, *outer], old.m, [n], [*taps, diagonal], by_lane(old.a), b, by_lane(old.total)
        )
        super().__init__(work, matmul, by_lane)


def _suits(work: MatmulWork) -> bool:
    """Whether groups have as many filters as channels, and several of them lie side by side in a vector."""
    matmul, width = work.matmul, work.target.vector_width
    if work.profile.blocking is None or not work.has_adjacent_groups:
        return False
    channels, groups = hint(matmul.k[-1].extent), hint(matmul.batch[-1].extent)
    return work.columns == channels and width % channels == 0 and channels < width <= groups * channels


def _most_rows(work: MatmulWork) -> int:
    """Each pixel takes a register for its input, and one for each diagonal. One more holds weights."""
    return (registers(work.target.vector_width) - 1) // (hint(work.columns) + 1)


def schedules(work: MatmulWork) -> list[Schedule]:
    if not _suits(work):
        return []
    rows = _most_rows(work)
    share = ceil_div(work.hints[1], work.target.compute_units) if isinstance(work.rows, int) else BLOCK_ROWS
    return [Schedule(rows, ceil_div(min(share, BLOCK_ROWS), rows))]


def space(work: MatmulWork) -> Space | None:
    if not _suits(work):
        return None
    return Space(Schedule, [range(1, _most_rows(work) + 1), doublings(1, 32)], any_count=("row_tiles",))


class GroupedCpu(MatmulKernel):
    template = "grouped_cpu"
    long_groups = True
    work: Diagonals

    def __init__(self, work: Diagonals, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        self.width, self._n = work.target.vector_width, lane(work.target.vector_width)
        self._taps = hint(work.depth) // work.channels

    @property
    def block(self) -> tuple[int, int]:
        return self.schedule.rows * self.schedule.row_tiles, self.width

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.row_blocks,)

    @property
    def sizes(self) -> dict[str, Size]:
        tiles = {"MR": self.schedule.rows, "MC": self.block[0]}
        return {
            "M": self.work.rows,
            "K": self.work.depth,
            "BATCHES": self.work.batches,
            "TAPS": self._taps,
        } | tiles

    def pack(self) -> Constant:
        return self.work.packed(self.width, 1, lambda b: b, "diagonals")

    def pixel(self, row: int) -> Expr:
        """The channels that the row in the C variable `m<row>` reads for one `tap`."""
        matmul, k = self.work.matmul, var("tap", self._taps) * self.work.channels
        at = {"batch": self.batch, "m": var(f"m{row}", self.work.rows), "n": self._n, "k": k}
        result: Expr = matmul.at(matmul.a, **at)
        return result

    def turn(self, diagonal: int) -> str:
        """The swizzle that takes each lane of a diagonal's sum to its filter's."""
        size = self.work.channels
        return "s" + "".join(f"{n - n % size + (n + diagonal) % size:x}" for n in range(self.width))

    @property
    def result(self) -> Store:
        return self.work.store(self.batch, self.m, self._n)


def kernels(work: MatmulWork, schedule: Schedule) -> list[Kernel]:
    return [GroupedCpu(Diagonals(work), schedule)]


FAMILY = Family("grouped_cpu", "matmul", schedules, kernels, chains=("threads",), space=space)

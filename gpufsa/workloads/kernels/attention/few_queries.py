"""What the attention kernels for a few queries share, as a decoder has for each token.

A work-group takes the queries of all heads that share a key head, and one of several runs of the keys.
If there is more than one run, a second kernel merges their results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpufsa.core import expr
from gpufsa.core.division import smaller
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import Size, ceil_div, hint, same, variable
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.attention.work import AttentionWork
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import Kernel, Store, var


@dataclass(frozen=True)
class Schedule:
    """A work-group takes so many `queries`, and `keys` at a step. There are at most `splits` runs."""

    queries: int
    keys: int
    threads: int
    splits: int


def heads_sharing_keys(work: AttentionWork) -> int:
    """How many neighbouring batches have the same keys and values."""
    head = work.matmul.batch[-1] if work.matmul.batch else None
    if head is None or not isinstance(head.extent, int):
        return 1

    def is_shared(count: int) -> bool:
        member = variable(count)
        index = {head: variable(hint(head.extent) // count) * count + member}
        operands = (substitute(e, index) for e in (work.attention.key, work.matmul.b))
        return not any(e.free & expr.as_expr(member).free for e in operands)

    return next((n for n in range(head.extent, 1, -1) if head.extent % n == 0 and is_shared(n)), 1)


def pays(work: AttentionWork) -> bool:
    """Its vectors lie along the head, so they had better be contiguous in memory."""
    return work.storage.is_contiguous(work.attention.key, work.attention.depth) and work.runs_along("b", "n")


def splits_to_fill(work: AttentionWork, queries: int) -> int:
    """The runs of keys that give the device work-groups enough."""
    sharing = heads_sharing_keys(work)
    groups = hint(work.batches) // sharing * ceil_div(sharing * hint(work.rows), queries)
    wanted = work.profile.decoding.attention_groups_per_unit * work.target.cores
    return max(round(wanted / groups), 1)


class FewQueries(Kernel):
    """Its template counts the sets of queries in the C variable `unit`, and their members in `i`.

    It reads heads in DEPTH and WIDTH vectors of `width`, which it counts in `d` and `nv`.
    """

    work: AttentionWork
    decodes = True

    def __init__(self, work: AttentionWork, schedule: Schedule, width: int) -> None:
        super().__init__(work, schedule)
        self.width, self.nan_is_zero = width, work.attention.nan_is_zero
        self.sharing = heads_sharing_keys(work)
        self.queries = self.sharing * hint(work.rows)
        self.blocks = ceil_div(self.queries, schedule.queries)
        self.units = work.batches // self.sharing * self.blocks
        self.depth, self.vectors = ceil_div(work.head, width), ceil_div(hint(work.columns), width)
        self.splits = smaller(ceil_div(work.depth, work.profile.decoding.attention_keys), schedule.splits)
        self._first_batch = var("unit", self.units) // self.blocks * self.sharing
        self._n = var("nv", self.vectors) * width + lane(width)

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def sizes(self) -> dict[str, Size]:
        s, head = self.schedule, {"DEPTH": self.depth, "WIDTH": self.vectors}
        tiles = {"BM": s.queries, "BN": s.keys, "THREADS": self.threads, "SPLITS": self.splits}
        return {"K": self.work.depth, "QUERIES": self.queries, "BLOCKS": self.blocks} | tiles | head

    def _place(self, i: Size) -> tuple[Size, Size]:
        """The batch and row of a unit's query. Those past the last repeat it."""
        query = var("unit", self.units) % self.blocks * self.schedule.queries + i
        query = smaller(query, self.queries - 1)
        return self._first_batch + query // self.work.rows, query % self.work.rows

    @property
    def _own(self) -> tuple[Size, Size]:
        return self._place(var("i", self.schedule.queries))

    @property
    def result(self) -> Store:
        return self.work.store(*self._own, self._n)


class SplitKernel(FewQueries):
    """The kernel that reads the keys. Its template has their run in `split`, and a key in `k`."""

    def __init__(self, work: AttentionWork, schedule: Schedule, width: int) -> None:
        super().__init__(work, schedule, width)
        self.is_split = not same(self.splits, 1)
        runs = (self.units, schedule.queries, schedule.splits)
        # For each run of keys: the weighted sum of its values, and its highest score and total weight.
        self.sums, self.scales = (Tensor((*runs, n), DataType.F32) for n in (self.vectors * width, 2))
        self.writes = [*work.group.results, *[self.sums, self.scales] * self.is_split]
        self._d, self._k = var("d", self.depth) * width + lane(width), var("k", work.depth)

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.units * self.splits,)

    @property
    def flops(self) -> Size:
        return self.work.flops

    @property
    def query(self) -> Expr:
        return self.work.query(*self._own, self._d)

    @property
    def key(self) -> Expr:
        return self.work.key(self._first_batch, self._k, self._d)

    @property
    def value(self) -> Expr:
        return self.work.value(self._first_batch, self._k, self._n)

    def score(self, i: Size, k: Size) -> Expr:
        """From the C variable `dot`."""
        return self.work.score(*self._place(i), k)

    @cached_property
    def partial(self) -> tuple[Store, Store]:
        """The stores of a run's `total`, and of its `scale`, which is a float2."""
        run = var("unit", self.units), var("i", self.schedule.queries), var("split", self.schedule.splits)
        pair = lane(2)
        return (
            Store(self.sums, (*run, self._n), expr.named("total", DataType.F32, self._n)),
            Store(self.scales, (*run, pair), expr.named("scale", DataType.F32, pair)),
        )


class Merge(FewQueries):
    """A work-item merges the runs for one vector of one result. With a single run it is not launched."""

    template = "attention_merge"

    def __init__(self, first: SplitKernel) -> None:
        super().__init__(first.work, first.schedule, first.width)
        self.sum, self.scale = (store.tensor[store.at] for store in first.partial)
        self.reads = [first.sums, first.scales, *self.work.group.body.tensors]
        self.reads.sort(key=lambda tensor: tensor.serial)

    @property
    def sizes(self) -> dict[str, Size]:
        taken = max(self.work.profile.decoding.loads_in_flight // 2, 4)
        return super().sizes | {"TAKEN": min(taken, self.schedule.splits)}

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.units * smaller(self.splits - 1, 1),)


def with_merge(
    kernel: Callable[[AttentionWork, Schedule], SplitKernel],
) -> Callable[[AttentionWork, Schedule], Sequence[Kernel]]:
    """`Family.kernels` for a kernel that splits the keys."""

    def kernels(work: AttentionWork, schedule: Schedule) -> Sequence[Kernel]:
        first = kernel(work, schedule)
        return [first, Merge(first)] if first.is_split else [first]

    return kernels

"""Attention for a few queries on NVIDIA's GPUs, whose warps add up a dot product without local memory.

A few neighbouring work-items read one key together, and its value at the same time. Nothing waits at a
barrier until the end.
"""

from __future__ import annotations

from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Size, ceil_div, hint
from gpufsa.core.target import WARP
from gpufsa.workloads.kernels.attention import few_queries
from gpufsa.workloads.kernels.attention.few_queries import Schedule, SplitKernel
from gpufsa.workloads.kernels.attention.work import AttentionWork
from gpufsa.workloads.kernels.family import Family, LocalArray, var
from gpufsa.workloads.kernels.space import Space, doublings

# The elements of a head that one work-item has, and the most keys that it loads at once.
WIDTH, MAX_TURNS = 8, 8


def _lanes(work: AttentionWork) -> int:
    """The work-items that share a key."""
    return 1 << (ceil_div(max(work.head, hint(work.columns)), WIDTH) - 1).bit_length()


def _is_usable(work: AttentionWork) -> bool:
    return bool(work.target.ptx) and work.attention.has_few_rows and work.context.threads() >= WARP


def _fits(work: AttentionWork, schedule: Schedule) -> bool:
    return work.context.fits(schedule.threads, AttentionFewWarps(work, schedule).local_bytes)


def schedules(work: AttentionWork) -> list[Schedule]:
    if not _is_usable(work):
        return []
    sharing, threads = few_queries.heads_sharing_keys(work) * hint(work.rows), work.context.threads()
    counts = dict.fromkeys(min(sharing, most) for most in (work.profile.decoding.attention_queries, 2))
    keys = 4 * threads // _lanes(work)
    offered = (Schedule(n, keys, threads, few_queries.splits_to_fill(work, n)) for n in counts)
    return [schedule for schedule in offered if _fits(work, schedule)]


def space(work: AttentionWork) -> Space | None:
    def legal(s: Schedule) -> bool:
        return _fits(work, s) and s.threads <= s.keys * _lanes(work) <= MAX_TURNS * s.threads

    queries = range(1, work.profile.decoding.attention_queries + 1)
    values = [queries, doublings(4, 1024), doublings(WARP, 512), doublings(1, 64)]
    return Space(Schedule, values, legal) if _is_usable(work) else None


class AttentionFewWarps(SplitKernel):
    template = "attention_few_warps"

    def __init__(self, work: AttentionWork, schedule: Schedule) -> None:
        super().__init__(work, schedule, WIDTH)
        self.lanes = _lanes(work)
        self.turns = schedule.keys * self.lanes // schedule.threads

    @property
    def sizes(self) -> dict[str, Size]:
        slices = {"LANES": self.lanes, "SLICES": self.threads // self.lanes, "TURNS": self.turns}
        return super().sizes | slices | {"WARPS": self.threads // WARP}

    @property
    def local_arrays(self) -> list[LocalArray]:
        each = self.threads // WARP, self.schedule.queries
        return [LocalArray("float8", "parts", (*each, self.vectors)), LocalArray("float2", "scales", each)]

    @property
    def own_score(self) -> Expr:
        return self.score(var("i", self.schedule.queries), var("k", self.work.depth))


FAMILY = Family(
    "attention_few_warps",
    "attention",
    schedules,
    few_queries.with_merge(AttentionFewWarps),
    few_queries.pays,
    chains=("groups",),
    space=space,
)

"""Attention on NVIDIA's tensor cores, through inline PTX. A warp has sixteen queries."""

from __future__ import annotations

from gpufsa.core.sizes import hint
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.attention.fragments import FragmentAttention, operand_type
from gpufsa.workloads.kernels.attention.work import AttentionWork, Schedule
from gpufsa.workloads.kernels.family import Family, single
from gpufsa.workloads.kernels.space import Space, doublings


def schedules(work: AttentionWork) -> list[Schedule]:
    cores, dtype = work.profile.tensor_cores, operand_type(work)
    if cores is None or dtype is None:
        return []
    keys = 64 if dtype is DataType.F16 and max(work.head, hint(work.columns)) <= 64 else 32
    queries = cores.attention_queries_for_few if work.has_few_queries else cores.attention_queries
    offered = (Schedule(count, n, 2 * count) for n in (keys, keys // 2) for count in queries)
    fitting = [s for s in offered if AttentionMma(work, s).is_legal]
    return [s for s in fitting if s.keys == fitting[0].keys]


def space(work: AttentionWork) -> Space | None:
    if not (offered := schedules(work)):
        return None
    values = [doublings(32, 128), doublings(16, offered[0].keys), doublings(64, 256)]
    return Space(Schedule, values, lambda s: AttentionMma(work, s).is_legal)


class AttentionMma(FragmentAttention):
    template = "attention_mma"

    def __init__(self, work: AttentionWork, schedule: Schedule) -> None:
        # One instruction spans two chunks. An odd pitch spreads eight lines over all banks.
        super().__init__(work, schedule, multiple=2, padding=1)


FAMILY = Family(
    "attention_mma", "attention", schedules, single(AttentionMma), chains=("groups",), space=space
)

"""Attention on halves on Hopper, whose tensor cores read local memory themselves."""

from __future__ import annotations

from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.attention.fragments import FragmentAttention, operand_type
from gpufsa.workloads.kernels.attention.work import AttentionWork, Schedule
from gpufsa.workloads.kernels.family import Family, single
from gpufsa.workloads.kernels.space import Space


class AttentionWgmma(FragmentAttention):
    template = "attention_wgmma"
    # The hardware swizzles by the bits of an address.
    alignment = 1024

    def __init__(self, work: AttentionWork, schedule: Schedule) -> None:
        super().__init__(work, schedule, multiple=4, padding=0)
        # The chunks of a line that lie together. The next ones come after those of all other lines.
        self.panel = 4 if self.key_chunks % 8 or self.value_chunks % 8 else 8


def space(work: AttentionWork) -> Space | None:
    if not work.target.warp_groups or operand_type(work) is not DataType.F16:
        return None
    return Space(Schedule, [(64, 128), (64, 128, 32), (128, 256)], lambda s: AttentionWgmma(work, s).is_legal)


def schedules(work: AttentionWork) -> list[Schedule]:
    """Long steps pay for many keys, and large blocks of queries once there are enough to fill the device."""
    if (whole := space(work)) is None:
        return []
    _, rows, _, depth = work.hints
    keys = 128 if depth > 256 and work.head <= 64 else 64
    queries = 128 if not work.has_few_queries and rows >= 128 and (keys == 128 or rows % 128 == 0) else 64
    return sorted(whole, key=lambda s: (s.keys != keys, s.queries != queries))


FAMILY = Family(
    "attention_wgmma", "attention", schedules, single(AttentionWgmma), chains=("groups",), space=space
)

"""The product workload: picks the schedule for a convolution or matrix product."""

from __future__ import annotations

from typing import Any

from gpufsa.workloads.builder import Builder
from gpufsa.workloads.codegen.writer import Kernel
from gpufsa.workloads.groups import Group
from gpufsa.workloads.kinds import product_cpu, product_gpu, product_tensor, winograd_cpu, winograd_gpu
from gpufsa.workloads.kinds.operands import Operands


def build(group: Group, builder: Builder) -> list[Kernel]:
    operands = Operands(group, builder)
    families: list[Any] = (
        [winograd_cpu, product_cpu] if builder.target.is_cpu else [product_tensor, winograd_gpu, product_gpu]
    )
    candidates = {s: family for family in families for s in family.schedules(operands, builder)}
    schedule = builder.choose(operands.work, list(candidates))
    return [candidates[schedule].build(operands, builder, schedule)]

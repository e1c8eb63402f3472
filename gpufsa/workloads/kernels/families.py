"""The table of kernel families. Planning, tuning, chains and the tests all read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpufsa.core.errors import DeviceError
from gpufsa.core.profiles import STAND_INS
from gpufsa.workloads.fusion.appends import Append
from gpufsa.workloads.fusion.attention import Attention
from gpufsa.workloads.fusion.groups import Group, RoutineGroup
from gpufsa.workloads.kernels.attention import (
    attention_cpu,
    attention_direct,
    attention_few_cpu,
    attention_few_gpu,
    attention_few_warps,
    attention_gpu,
    attention_mma,
    attention_wgmma,
)
from gpufsa.workloads.kernels.attention.work import AttentionWork
from gpufsa.workloads.kernels.family import Candidate, Context, Family, Work
from gpufsa.workloads.kernels.int8 import int8_cpu, int8_direct, int8_gpu, int8_mma
from gpufsa.workloads.kernels.int8.work import Int8Work, is_int8
from gpufsa.workloads.kernels.maps import (
    append,
    elementwise,
    reduction,
    reduction_sub_group,
    transpose_cpu,
    windows,
)
from gpufsa.workloads.kernels.maps.work import MapWork
from gpufsa.workloads.kernels.matmul import (
    grouped_cpu,
    matmul_cpu,
    matmul_direct,
    matmul_gpu,
    matmul_mma,
    matmul_sub_group,
    matmul_wgmma,
    merged_groups,
    thin_cpu,
)
from gpufsa.workloads.kernels.matmul.work import MatmulWork
from gpufsa.workloads.kernels.matvec import matvec_cpu, matvec_gpu
from gpufsa.workloads.kernels.matvec.work import MatvecWork, suits_matvec
from gpufsa.workloads.kernels.routines import determinant, recurrence, scan, scatter, sort, suppression
from gpufsa.workloads.kernels.routines.work import RoutineWork
from gpufsa.workloads.kernels.winograd import winograd_cpu, winograd_gpu
from gpufsa.workloads.options import Chooser

# Of two families that offer a schedule for the same work, the earlier is the default.
FAMILIES: tuple[Family, ...] = (
    merged_groups.FAMILY,
    matmul_wgmma.FAMILY,
    matmul_mma.FAMILY,
    winograd_gpu.FAMILY,
    matmul_sub_group.FAMILY,
    matmul_gpu.FAMILY,
    matmul_direct.HALF_IMAGE,
    matmul_direct.HALF,
    matmul_direct.IMAGE,
    matmul_direct.FAMILY,
    winograd_cpu.FAMILY,
    grouped_cpu.FAMILY,
    thin_cpu.FAMILY,
    matmul_cpu.FAMILY,
    matvec_gpu.SUB_GROUP,
    matvec_gpu.FAMILY,
    matvec_cpu.FAMILY,
    int8_mma.FAMILY,
    int8_gpu.FAMILY,
    int8_direct.FAMILY,
    int8_cpu.VNNI,
    int8_cpu.FAMILY,
    attention_few_warps.FAMILY,
    attention_few_gpu.SUB_GROUP,
    attention_few_gpu.FAMILY,
    attention_few_cpu.FAMILY,
    attention_wgmma.FAMILY,
    attention_mma.FAMILY,
    attention_direct.FAMILY,
    attention_gpu.FAMILY,
    attention_cpu.FAMILY,
    reduction_sub_group.FAMILY,
    reduction.FAMILY,
    windows.FAMILY,
    transpose_cpu.FAMILY,
    elementwise.FAMILY,
    append.FAMILY,
    scan.FAMILY,
    sort.FAMILY,
    scatter.CLAIM,
    scatter.ACCUMULATE,
    recurrence.FAMILY,
    suppression.FAMILY,
    determinant.FAMILY,
)


def work_of(group: Group | RoutineGroup, context: Context) -> Work:
    if isinstance(group, RoutineGroup):
        return RoutineWork(group, context)
    if isinstance(group, Append):
        return MapWork(group, context, "append")
    if isinstance(group, Attention):
        return AttentionWork(group, context)
    if suits_matvec(group, context):
        return MatvecWork(group, context)
    if group.matmul:
        return Int8Work(group, context) if is_int8(group) else MatmulWork(group, context)
    return MapWork(group, context, "reduction" if reduction.suits(group, context) else "elementwise")


def usable_work(group: Group | RoutineGroup, context: Context) -> tuple[Work, list[Candidate]]:
    """A group's work and its candidates.

    Where all its families are avoided, it is work for slower ones: those of elementwise kernels for a
    reduction, and else those of the first of `STAND_INS` that has any.
    """
    work = work_of(group, context)
    if offered := candidates(work):
        return work, offered
    target = context.target
    others = [work_of(group, replace(context, target=target.with_profile(p))) for p in STAND_INS]
    if isinstance(group, Group) and work.kind == "reduction":
        others = [MapWork(group, context)]
    for other in others if target.avoided else ():
        if offered := candidates(other):
            return other, offered
    problem = f"No kernel family can compute {work.name} on {target.name}."
    if target.avoided:
        problem += f" 'gpufsa check' found these to give wrong values: {', '.join(target.avoided)}."
        problem += " Update the driver, or use another device. A check that passes clears them."
    raise DeviceError(problem)


def candidates(work: Work) -> list[Candidate]:
    """Every legal schedule for a piece of work. The first is the default."""
    usable = (f for f in FAMILIES if f.kind == work.kind and f.name not in work.target.avoided)
    families = sorted(usable, key=lambda f: not f.pays(work))
    return [Candidate(family, schedule) for family in families for schedule in family.schedules(work)]


def choose(chooser: Chooser | None, work: Work, offered: Sequence[Candidate]) -> Candidate:
    """What a chooser picks for a piece of work. Without one, it is the default."""
    choice = chooser(work, offered) if chooser else 0
    return choice if isinstance(choice, Candidate) else offered[choice]

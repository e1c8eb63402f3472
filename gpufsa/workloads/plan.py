"""A plan: the kernels that compute some tensors, and the memory they need. It needs no device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpufsa.core.sizes import hint
from gpufsa.core.target import Precision, Target
from gpufsa.core.tensor import Input, Tensor
from gpufsa.workloads import folding
from gpufsa.workloads.builder import ROUTINES, Builder, Chooser
from gpufsa.workloads.codegen.writer import Kernel
from gpufsa.workloads.fusion import Fusion
from gpufsa.workloads.groups import Group, RoutineGroup, layers_of
from gpufsa.workloads.kinds import elementwise, product_cpu, product_gpu, reduction
from gpufsa.workloads.layout import Storage
from gpufsa.workloads.memory import MemoryPlan, plan_memory


@dataclass(frozen=True)
class Options:
    precision: Precision = "fp32"
    fusion: bool = True
    chooser: Chooser | None = None


@dataclass(frozen=True)
class Plan:
    """`reasons` says why each stored tensor was not fused into its readers."""

    outputs: tuple[Tensor, ...]
    kernels: tuple[Kernel, ...]
    storage: Storage
    memory: MemoryPlan
    reasons: dict[Tensor, str]


def make_plan(outputs: Sequence[Tensor], target: Target, options: Options) -> Plan:
    """Plan the outputs, which are stored row-major. Inputs and constants among them need no kernel."""
    outputs = tuple(dict.fromkeys(t for t in outputs if not (t.constant or isinstance(t, Input))))
    fusion = Fusion(outputs, target, options.fusion)
    builder = Builder(target, Storage(), options.precision, chooser=options.chooser)
    fixed = set(outputs)
    kernels: list[Kernel] = []
    for group in fusion.groups:
        if isinstance(group, Group):
            folding.fold_scales(group)
            builder.storage.choose(group, fixed, group.root.dtype)
        kernels += _kernels(group, replace(builder, layers=layers_of(group.members)))
    scratch = {t: hint(builder.storage.nbytes(t)) for k in kernels for t in k.writes if t not in fixed}
    memory = plan_memory([kernel.tensors for kernel in kernels], scratch)
    return Plan(outputs, tuple(kernels), builder.storage, memory, fusion.reasons)


def _kernels(group: Group | RoutineGroup, builder: Builder) -> list[Kernel]:
    if isinstance(group, RoutineGroup):
        return ROUTINES[group.routine.kind](group.routine, builder)
    if group.product:
        return (product_cpu if builder.target.is_cpu else product_gpu).build(group, builder)
    return (reduction if reduction.suits(group, builder) else elementwise).build(group, builder)

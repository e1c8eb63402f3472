"""Chains for plans that an NVIDIA GPU runs faster than the host can enqueue them.

Each work-group draws one ticket. NVIDIA's GPUs keep a started group running. A chain has the
registers and local memory of its greediest kernel, which is why float32 matmuls do not join.
"""

from __future__ import annotations

from collections.abc import Sequence

from gpufsa.core.sizes import Size, hint
from gpufsa.core.target import Target
from gpufsa.workloads.kernels.chains.chain import Chain
from gpufsa.workloads.kernels.codegen.source import Source, declaration, dimensions, function_text
from gpufsa.workloads.kernels.family import Context, Kernel


class GroupChain(Chain):
    template, kind = "chain_nvidia", "groups"
    builds_slowly = True

    @staticmethod
    def takes(kernel: Kernel, context: Context) -> bool:
        """One that streams large weights reads them faster on its own, and for longer than a launch takes."""
        cores = context.target.profile.tensor_cores
        streamed = sum(hint(context.storage.nbytes(t)) for t in kernel.reads if kernel.streams(t))
        return cores is None or streamed <= context.target.compute_units * cores.chained_bytes

    @staticmethod
    def pays(members: Sequence[Source], target: Target) -> bool:
        """With dynamic sizes the answer is a guard, so larger ones get a plan without chains."""
        cores, kernels = target.profile.tensor_cores, [member.kernel for member in members]
        if cores is None:
            return False
        if not any(kernel.on_tensor_cores for kernel in kernels):
            # A token's plan gets no guard, since it has to serve a cache of any length.
            return any(kernel.decodes for kernel in kernels)
        flops_per_group = cores.flops_per_launch // cores.groups_per_launch
        work = sum(member.kernel.flops + member.grid[0] * flops_per_group for member in members)
        return bool(work <= len(kernels) * target.compute_units * cores.flops_per_launch)

    @property
    def threads(self) -> int:
        return max(member.kernel.threads for member in self.members)

    @property
    def grid(self) -> tuple[Size, ...]:
        return (sum(member.grid[0] for member in self.members),)

    @property
    def alignment(self) -> int:
        return max([16, *(a.alignment for member in self.members for a in member.kernel.local_arrays)])

    @property
    def most_parameters(self) -> int:
        return max(len(member.parameters) for member in self.members)

    def function(self, member: Source) -> str:
        """It is told its work-group, and is lent its local arrays."""
        name, arrays = f"{member.name}_part", member.kernel.local_arrays
        fields = " ".join(f"{declaration(array)};" for array in arrays) or "int none;"
        lent = [
            f"local {a.ctype} (*const {a.name}){dimensions(a.shape[1:])} = lent->{a.name};" for a in arrays
        ]
        parameters = ["const uint group", f"local {name}_arrays *lent", *member.parameters.values()]
        text = function_text(parameters, ["const uint thread = get_local_id(0);", *lent, member.body])
        struct = f"typedef struct {{ {fields} }} {name}_arrays;"
        return f"{struct}\nstatic __attribute__((always_inline)) void {name}{text}"

"""Chains for PoCL on a CPU, whose threads otherwise sleep between launches and wake too late to help.

One work-item for each core draws tickets until none is left. They are threads of the operating
system, and one that has waited long offers its core to the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpufsa.core.sizes import Size
from gpufsa.core.target import Target
from gpufsa.workloads.kernels.chains.chain import Chain
from gpufsa.workloads.kernels.codegen.source import OUT_OF_LINE, Source, function_text
from gpufsa.workloads.runtime.build import MAX_PROCESSES


class ThreadChain(Chain):
    template, kind = "chain_pocl", "threads"
    long_groups = True

    @staticmethod
    def pays(members: Sequence[Source], target: Target) -> bool:
        return target.can_wait and target.profile.max_threads == 1

    @staticmethod
    def compiled_at_once(target: Target) -> int:
        return min(target.compute_units, MAX_PROCESSES)

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.context.target.compute_units,)

    @property
    def sizes(self) -> dict[str, Size]:
        target = self.context.target
        return {
            "CORES": target.compute_units,
            "MOST_PARTS": target.profile.parts_per_thread * target.compute_units,
        }

    def source(self) -> Source:
        """The steps are long and only make calls, so they are a function that LLVM need not optimise."""
        chain = super().source()
        name, parameters = f"{chain.name}_steps", chain.parameters.values()
        steps = (
            f"{OUT_OF_LINE} __attribute__((optnone))\nvoid {name}{function_text(parameters, [chain.body])}"
        )
        call = f"{name}({', '.join(parameter.name for parameter in parameters)});"
        return replace(chain, body=call, helpers={**chain.helpers, name: steps})

    def function(self, member: Source) -> str:
        """It does a range of the member's work-groups."""
        loop = "#pragma clang loop unroll(disable)\nfor (uint group = range.x; group < range.y; ++group) {"
        statements = ["const uint thread = 0;", loop, member.body, "}"]
        parameters = ["const uint2 range", *member.parameters.values()]
        # LLVM neither unrolls nor duplicates a cold function's loops, so it compiles one sooner.
        cold = " __attribute__((cold))" * member.kernel.calls_its_hot_loop
        return f"{OUT_OF_LINE}{cold}\nvoid {member.name}_part{function_text(parameters, statements)}"

"""What all chains share: a kernel that passes its own arguments on to its members."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from gpufsa.core.target import Target
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen.source import Argument, Source
from gpufsa.workloads.kernels.codegen.writer import KernelWriter
from gpufsa.workloads.kernels.family import ChainKind, Context, Kernel
from gpufsa.workloads.runtime.program import COUNTERS

Slots = Mapping[Tensor, int]


class Counters(Tensor):
    """Words that are zero before a launch, and that the launch leaves zero."""


class Step(NamedTuple):
    """One member's turn: the C for its number of work-groups, and for each of its arguments."""

    function: Source
    groups: str
    arguments: list[str]


class Chain(Kernel):
    """Its template has the `steps`, and the pointer to its `counters`."""

    kind: ClassVar[ChainKind]
    # Whether it takes the driver much longer to build than its members do.
    builds_slowly: ClassVar[bool] = False

    def __init__(self, members: Sequence[Source], context: Context, slots: Slots) -> None:
        super().__init__(None, None)
        self.members, self.context, self._slots = members, context, slots
        # Equal members are one function.
        self.functions = {member.name: member for member in members}
        self.writes = []

    @staticmethod
    def takes(kernel: Kernel, context: Context) -> bool:
        """Whether a kernel joins, given that its family can."""
        return True

    @staticmethod
    def pays(members: Sequence[Source], target: Target) -> bool:
        """Whether the device can run this kind of chain, and these kernels are faster in one."""
        raise NotImplementedError

    @staticmethod
    def compiled_at_once(target: Target) -> int:
        """How many chains it pays to make of a plan with much code, for them to compile side by side."""
        return 1

    def function(self, member: Source) -> str:
        """A member as a function named NAME_part."""
        raise NotImplementedError

    def source(self) -> Source:
        writer = KernelWriter(self, self.context, restrict=False)
        # The first tensor in a slot stands for all, since each buffer adds to the cost of a launch.
        first: dict[int, Tensor] = {}

        def passed(argument: Argument) -> str:
            if not isinstance(argument, Tensor):
                return writer.passed(argument)
            if argument in self._slots:
                argument = first.setdefault(self._slots[argument], argument)
            # What is declared read-only may be read through a cache that misses other groups' writes.
            return writer.buffer(argument, write=not argument.constant, role="buffer")

        # Tickets drawn and parts done, in different cache lines.
        counters = writer.buffer(Counters((COUNTERS,), DataType.U32), write=True, role="counters")
        steps = [
            Step(self.functions[m.name], writer.size(m.grid[0]), [*map(passed, m.parameters)])
            for m in self.members
        ]
        chain = writer.render(counters=counters, steps=steps)
        helpers = {name: text for source in (*self.members, chain) for name, text in source.helpers.items()}
        parts = {f"{name}_part": self.function(member) for name, member in self.functions.items()}
        return replace(chain, helpers=helpers | parts)

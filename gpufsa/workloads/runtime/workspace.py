"""What the programs on one queue share: weights, the buffers for intermediates, and random streams."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from gpufsa.core.errors import DeviceError, ScheduleWarning
from gpufsa.core.formulas import Numbers
from gpufsa.core.phases import Phases
from gpufsa.core.weak import Interned, WeakKeys
from gpufsa.opencl.queue import Queue
from gpufsa.workloads.runtime.program import KernelInfo, Launch, Program
from gpufsa.workloads.runtime.random_keys import RandomKeys

if TYPE_CHECKING:
    from gpufsa.workloads.runtime.executable import Executable

# Gives the data of the weights with some key, as an array.
ReadWeights = Callable[[str], Any]


@dataclass(eq=False)
class ConstantBuffer:
    """Weights on the device. They stay for as long as an executable holds this."""

    buffer: Any


class Traced(NamedTuple):
    """A kernel that was enqueued. `numbers` has the values of the program's formulas in that run."""

    kernel: KernelInfo
    event: Any
    numbers: Numbers
    launch: Launch
    program: Program


class Workspace:
    """Set `trace` to a list to have each kernel that is enqueued added to it."""

    def __init__(self, queue: Queue, phases: Phases) -> None:
        self.queue, self.phases = queue, phases
        self.slots: list[Any] = []
        self.random_keys = RandomKeys()
        self.trace: list[Traced] | None = None
        self.executables: WeakKeys[Executable, None] = WeakKeys()
        self.constants: Interned[ConstantBuffer] = Interned()
        self.rejections: list[str] = []

    def constant(self, key: str, read: ReadWeights) -> ConstantBuffer:
        """Weights, which are read and copied to the device unless they are there."""
        return self.constants.get(key, lambda: ConstantBuffer(self.queue.weights(read(key))))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[Traced]]:
        """Gives a list of the kernels that are enqueued meanwhile."""
        self.trace = []
        try:
            yield self.trace
        finally:
            self.trace = None

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """Leaves the kernels that are enqueued meanwhile out of the trace."""
        trace, self.trace = self.trace, None
        try:
            yield
        finally:
            self.trace = trace

    def report(self, rejection: str) -> None:
        """Warn, once, of something that the driver rejected."""
        if rejection not in self.rejections:
            warnings.warn(rejection, ScheduleWarning, stacklevel=2)
            self.rejections.append(rejection)

    def reserve(self, sizes: Sequence[int]) -> None:
        """Grow the slots to at least these sizes."""
        target = self.queue.device.target
        if sum(sizes) > target.memory:
            raise DeviceError(
                f"The intermediates need {sum(sizes):,} bytes, but the device has {target.memory:,}."
            )
        self.slots += [None] * (len(sizes) - len(self.slots))
        for slot, nbytes in enumerate(sizes):
            old = self.slots[slot]
            if old is None or old.size < nbytes:
                for executable in self.executables:
                    executable.unbind()
                # A sequence that grows by a token a run should not reallocate every time.
                roomy = min(old.size * 5 // 4 if old else 0, target.max_allocation)
                self.slots[slot] = old = None
                self.slots[slot] = self.queue.allocate(max(nbytes, roomy))

    def release(self) -> None:
        """Drop every buffer now, whatever still refers to the executables."""
        for executable in self.executables:
            executable.unbind()
        for constant in self.constants.values():
            constant.buffer = None
        self.slots.clear()

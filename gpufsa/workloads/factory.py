"""WorkloadFactory: makes runnable workloads for one device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import pyopencl as cl

from gpufsa.core.errors import DeviceError, InputError
from gpufsa.core.phases import Phases
from gpufsa.core.target import PRECISIONS, Precision
from gpufsa.opencl.access import claim_driver, failure
from gpufsa.opencl.discovery import working_device
from gpufsa.opencl.queue import Queue
from gpufsa.workloads.options import Options
from gpufsa.workloads.planning.tuning import Tuning
from gpufsa.workloads.runtime.workspace import Workspace

# The planner is imported only where it is used: running a stored program needs none of it.
if TYPE_CHECKING:
    from gpufsa.core.sizes import Symbol
    from gpufsa.core.tensor import Tensor
    from gpufsa.workloads.compiler import Compiler
    from gpufsa.workloads.sketch import Sketch
    from gpufsa.workloads.workload import Workload

Result = TypeVar("Result")


class WorkloadFactory:
    """Turns sketches into workloads, which share its queue, constants and scratch memory.

    With `chains`, many kernels may run as one launch. `profiling` times each launch, and so implies none.
    """

    def __init__(
        self,
        device: Any = None,
        precision: Precision = "fp32",
        fusion: bool = True,
        *,
        profiling: bool = False,
        chains: bool = True,
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}.")
        self.phases = Phases()
        with self.phases("device"):
            self.device = working_device(device)
        self.target = self.device.probed
        self.options = Options(precision, fusion, Tuning(self.target), chains and not profiling)
        self.queue = Queue(self.device, profiling)
        self.workspace = Workspace(self.queue, self.phases)
        self.lock = threading.RLock()
        self._closed = False

    def compiler(
        self, outputs: Sequence[Tensor], symbols: Mapping[Symbol, str], fusion_budget: int = 1
    ) -> Compiler:
        """What makes this device's programs for some tensors."""
        from gpufsa.workloads.compiler import Compiler

        options = replace(self.options, fusion_budget=fusion_budget)
        return Compiler(outputs, self.target, options, self.workspace.report, symbols)

    def exclusively(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function that uses the queue, with no other thread doing so, and wait for its copies."""
        claim_driver()
        try:
            with self.lock:
                if self._closed:
                    raise InputError("The session is closed.")
                try:
                    result = work(*arguments)
                    self.queue.wait()
                    return result
                finally:
                    # The caller may free its arrays next.
                    self.queue.settle()
        except cl.Error as error:
            raise failure(self.target.name, error) from error
        except MemoryError as error:
            raise DeviceError(f"The host is out of memory. {error}") from error

    def finish_builds(self) -> None:
        """Build any chains that runs do without while they are being built. The next run tries them."""

        def take_chains() -> None:
            with self.phases("build"):
                for executable in self.workspace.executables:
                    executable.take_chains(wait=True)

        self.exclusively(take_chains)

    def close(self) -> None:
        """Wait for the work under way, and give the device memory back."""
        claim_driver()
        with self.lock:
            if not self._closed:
                self._closed = True
                self.workspace.release()
                self.queue.close()

    def create(self, sketch: Sketch) -> Workload:
        from gpufsa.workloads.workload import Workload

        if not sketch.outputs:
            raise InputError("The sketch has no output: call sketch.output() first.")
        return self.exclusively(Workload, self, sketch)

"""Chains that the driver takes long to build. No run waits for them: a thread builds them meanwhile."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable

from gpufsa.opencl.device import Device
from gpufsa.opencl.queue import BoundKernel, Queue
from gpufsa.workloads.runtime.build import build_kernels
from gpufsa.workloads.runtime.program import Program

# The first of these binds the arguments, and the second is the first to be replayed.
TIMED_RUNS = 8


def seconds(enqueue: Callable[[], object], queue: Queue) -> float:
    """The least time, by the host's clock, from enqueueing some launches until they are done."""
    times = []
    queue.finish()
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        enqueue()
        queue.finish()
        times.append(time.perf_counter() - start)
    return min(times)


def wins(with_chains: float, without: float) -> bool:
    """A tie goes to the chains, since they leave the host free."""
    return with_chains <= without


class LateChains:
    """Builds `program`, which is some program with its `chained` launches in place of its own."""

    def __init__(self, unchained: Program, device: Device) -> None:
        self.program = unchained._replace(launches=unchained.chained, chained=())
        self._device = device
        self._outcome: list[BoundKernel] | Exception = []
        self._thread: threading.Thread | None = None

    def is_done(self, wait: bool = False) -> bool:
        """The first call starts the build."""
        if self._thread is None:
            context = contextvars.copy_context()  # It may name another cache folder.
            self._thread = threading.Thread(target=context.run, args=(self._build,), name="gpufsa chains")
            self._thread.start()
        self._thread.join(None if wait else 0)
        return not self._thread.is_alive()

    def kernels(self) -> list[BoundKernel]:
        """A kernel object for each launch, once the build is done. If it failed, this raises its error."""
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _build(self) -> None:
        try:
            self._outcome = build_kernels(self.program, self._device)
        except Exception as error:
            self._outcome = error

"""Having PoCL finish compiling kernels, on several cores.

PoCL does most of its compiling at a kernel's first launch, and under one lock for the whole process.
But it keeps what it compiled in its cache on disk. So other processes launch some of the kernels, with
nothing to do, and this one then finds them there. Run as a module, this file is such a process.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gpufsa.opencl import binaries, pocl_cache
from gpufsa.opencl.building import built
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import all_devices
from gpufsa.opencl.processes import has_python


class IdleLaunch(NamedTuple):
    """A kernel that returns at once if its arguments are zero. `types` are NumPy's, or "" for buffers."""

    name: str
    types: Sequence[str]
    groups: int

    def run(self, program: Any, queue: Any) -> None:
        kernel = cl.Kernel(program, self.name)
        for position, dtype in enumerate(self.types):
            kernel.set_arg(position, np.dtype(dtype).type(0) if dtype else None)
        cl.enqueue_nd_range_kernel(queue, kernel, (self.groups,), (1,)).wait()


# A launch, and the program that holds its kernel.
Job = tuple[IdleLaunch, Any]


class Assistants:
    """Up to `count` processes on the same device. They start at once, so as to be ready for their jobs."""

    def __init__(self, device: Device, count: int) -> None:
        self._device, self._processes = device, list[Any]()
        self._threads: list[threading.Thread] = []
        usable = has_python() and pocl_cache.is_shared(device.cl)
        try:
            for _ in range(min(count, device.target.compute_units - 1) if usable else 0):
                self._processes.append(_started(device))
        except OSError as error:
            _warn(f"could not be started: {error}")

    def share(self, jobs: Sequence[Job], do_here: Callable[[IdleLaunch], None]) -> None:
        """Do some jobs, in their order. This waits for no process that has not taken one."""
        left, at_work = deque(jobs), [threading.Lock() for _ in self._processes]
        for process, lock in zip(self._processes, at_work, strict=True):
            self._threads.append(threading.Thread(target=self._pass_on, args=(process, left, lock)))
            self._threads[-1].start()
        for launch, _ in _taken_from(left):
            do_here(launch)
        for process, lock in zip(self._processes, at_work, strict=True):
            with lock:
                if process.poll() is not None:
                    _warn(f"ended with status {process.returncode}")

    def _pass_on(self, process: Any, jobs: deque[Job], at_work: threading.Lock) -> None:
        if not process.stdout.readline():
            return
        with at_work:
            for launch, program in _taken_from(jobs):
                options = program.get_build_info(self._device.cl, cl.program_build_info.OPTIONS)
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps([program.source, options, launch]), file=process.stdin, flush=True)
                if not process.stdout.readline():
                    process.wait()
                    return

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            process.communicate()


def _started(device: Device) -> Any:
    # PoCL compiles in one of its threads, which must not be tied to the core that ours is on.
    own = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "POCL_AFFINITY": "0",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *binaries.identity(device.cl)],
        env=os.environ | pocl_cache.settings() | own,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # This keeps Ctrl-C from it.
    )


def _taken_from(jobs: deque[Job]) -> Iterator[Job]:
    """The jobs that no other thread takes first."""
    with contextlib.suppress(IndexError):
        while True:
            yield jobs.popleft()


def _warn(what: str) -> None:
    warnings.warn(f"Kernels are compiled on fewer cores, since a process for that {what}.", stacklevel=1)


def _assist(identity: list[str]) -> None:
    """Write a line when ready, and another for each job that has been read and done."""
    device = Device(next(device for device in all_devices() if binaries.identity(device) == identity))
    queue, build = cl.CommandQueue(device.context), functools.cache(functools.partial(built, device.context))
    print(flush=True)
    for source, options, launch in map(json.loads, sys.stdin):
        IdleLaunch(*launch).run(build(source, (options,)), queue)
        print(flush=True)


if __name__ == "__main__":
    _assist(sys.argv[1:])

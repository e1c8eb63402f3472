"""The threads that PoCL runs work-groups on: one for each of the machine's CPUs."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyopencl as cl

_SETTINGS = {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_PTHREAD_MIN_THREADS", "POCL_CPU_MAX_CU_COUNT"}
_started = False


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set()


@contextmanager
def pinned() -> Iterator[None]:
    """If PoCL starts within this, each of its threads keeps to a CPU of its own.

    Some schedulers otherwise wake them all on one. PoCL gives thread i to CPU i whatever the
    process is allowed, so this is only for a process that has every CPU and the default threads.
    """
    global _started
    wanted = not _started and _SETTINGS.isdisjoint(os.environ)
    _started = True
    if not wanted or _allowed_cpus() != set(range(os.cpu_count() or 1)):
        yield
        return
    os.environ["POCL_AFFINITY"] = "1"
    try:
        yield
    finally:
        # A child process may be given fewer CPUs.
        os.environ.pop("POCL_AFFINITY", None)


def can_wait(device: Any) -> bool:
    """Whether its work-groups are threads of x86-64 Linux, with a CPU for each."""
    return (
        device.platform.name == "Portable Computing Language"
        and bool(device.type & cl.device_type.CPU)
        and platform.machine() == "x86_64"
        and device.max_compute_units <= len(_allowed_cpus())
    )

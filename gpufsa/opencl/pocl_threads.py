"""The threads that PoCL runs work-groups on: one for each of the machine's CPUs."""

from __future__ import annotations

import os
import platform
import sys
from typing import Any

import pyopencl as cl

from gpufsa.opencl.cpu_quota import cpu_quota
from gpufsa.opencl.pocl_cache import PLATFORM

_SETTINGS = {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_PTHREAD_MIN_THREADS", "POCL_CPU_MAX_CU_COUNT"}


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set()


def settings() -> dict[str, str]:
    """The environment in which each of PoCL's threads keeps to a CPU of its own.

    Some schedulers otherwise wake them all on one. PoCL gives thread i to CPU i whatever the
    process is allowed, so this is only for a process that has every CPU and the default threads.
    """
    wanted = _SETTINGS.isdisjoint(os.environ) and _allowed_cpus() == set(range(os.cpu_count() or 1))
    return {"POCL_AFFINITY": "1"} if wanted else {}


def can_wait(device: Any) -> bool:
    """Whether its work-groups are threads of x86-64 Linux, with a whole CPU for each."""
    return (
        device.platform.name == PLATFORM
        and bool(device.type & cl.device_type.CPU)
        and platform.machine() == "x86_64"
        and device.max_compute_units <= min(len(_allowed_cpus()), cpu_quota())
    )

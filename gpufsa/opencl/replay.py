"""Enqueueing many launches in one call. At batch 1 the host's time per launch is the model's time."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gpufsa.core.errors import DeviceError
from gpufsa.opencl.queue import Launch, Queue


@functools.cache
def _library() -> Callable[..., int] | None:
    """The loop of replay.c, if it was built, bound to the OpenCL library that pyopencl uses."""
    built = importlib.util.find_spec("gpufsa.opencl._replay")
    if built is None or os.name != "posix":
        return None
    loop = ctypes.CDLL(built.origin).gpufsa_replay
    loop.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    # In the dynamic linker's order: what is preloaded, as Oclgrind is, and then pyopencl's own.
    for scope in (None, cl._cl.__file__):
        if enqueue := getattr(ctypes.CDLL(scope), "clEnqueueNDRangeKernel", None):
            return functools.partial(loop, ctypes.cast(enqueue, ctypes.c_void_p))
    return None


def replayer(queue: Queue, launches: Sequence[Launch]) -> Callable[[], None] | None:
    """A function that enqueues launches at their present sizes, if the C loop is there and can."""
    loop = _library()
    if loop is None:
        return None
    table = np.zeros((len(launches), 8), np.uintp)
    for row, launch in zip(table, launches, strict=True):
        rank = len(launch.local_size)
        row[: 2 + rank] = launch.kernel.int_ptr, rank, *launch.global_size
        row[5 : 5 + rank] = launch.local_size
    arguments = queue.cl.int_ptr, table.ctypes.data, len(table)

    def replay(_alive: Any = (table, queue, launches)) -> None:
        if status := loop(*arguments):
            cause = cl.status_code.to_string(status, "error %d")  # type: ignore[operator]
            raise DeviceError(f"{queue.device.target.name} failed to launch a kernel: {cause}.")

    return replay

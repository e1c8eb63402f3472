"""The host's memory: aligned arrays for buffers to lie on, and returning what is freed to the system."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np

# OpenCL starts every buffer at a multiple of its widest vector's size, and kernels rely on that.
BUFFER_ALIGNMENT = 128


def aligned(nbytes: int, alignment: int) -> Any:
    """An empty array of bytes whose address is a multiple of some number."""
    memory = np.empty(nbytes + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]


def release_free_pages() -> None:
    """glibc keeps the pages of freed buffers, though no larger one fits there. This changes no setting."""
    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))

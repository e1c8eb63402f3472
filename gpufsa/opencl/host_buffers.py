"""Buffers that the host fills and reads by itself, on a device whose memory is coherent with its own.

For a small tensor, a command to copy it takes far longer than the copy, and so does making a new buffer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import pyopencl as cl

from gpufsa.core.types import DataType
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.host_memory import BUFFER_ALIGNMENT, aligned

# Tensors by their shapes and NumPy types.
_Stock = dict[tuple[tuple[int, ...], Any], list[TensorHandle]]


class HostBuffers:
    """The tensors that a run has `taken` serve the next run too."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._free: _Stock = {}
        self.taken: _Stock = defaultdict(list)

    def take(self, shape: tuple[int, ...], dtype: Any) -> TensorHandle:
        """A tensor with a window, whose contents are left over from earlier."""
        free = self._free.get(form := (shape, dtype))
        handle = free.pop() if free else self._new(shape, DataType.from_numpy(dtype))
        self.taken[form].append(handle)
        return handle

    def _new(self, shape: tuple[int, ...], dtype: DataType) -> TensorHandle:
        memory = aligned(math.prod(shape) * dtype.itemsize, BUFFER_ALIGNMENT)
        buffer = cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        return TensorHandle(buffer, shape, dtype, window=memory.view(dtype.numpy).reshape(shape))

    def recycle(self) -> None:
        """Call once the device is done with all that were taken. The others are freed."""
        self._free, self.taken = self.taken, defaultdict(list)

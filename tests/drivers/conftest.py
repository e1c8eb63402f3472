"""Tests here get poisoned buffers between guard bands, and fail on any report from Oclgrind."""

import math
import re

import numpy as np
import pyopencl as cl
import pytest

from gpufsa.opencl.discovery import open_device
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.queue import Queue

# As a float this is NaN, and as an integer -1.
POISON = 0xFF


class Watch:
    def __init__(self, capfd):
        self.simulated = "Oclgrind" in open_device().target.driver
        # Oclgrind sees every access outside a buffer, reads too, if the buffer is exact.
        self.band = 0 if self.simulated else 4096
        self._capfd, self._buffers = capfd, []

    def allocate(self, queue, nbytes):
        nbytes = queue._checked(nbytes)
        poison = np.full(nbytes + 2 * self.band, POISON, np.uint8)
        # Written through the queue: NVIDIA keeps a buffer's initial contents, bands and all, on the host.
        whole = cl.Buffer(queue.device.context, cl.mem_flags.READ_WRITE, poison.size)
        cl.enqueue_copy(queue.cl, whole, poison)
        if not self.band:
            return whole
        part = whole.get_sub_region(self.band, nbytes)
        self._buffers.append((queue, whole, part))
        return part

    def faults(self):
        """What went wrong since the last call."""
        found = []
        while self._buffers:
            queue, whole, _ = self._buffers.pop()
            data = np.empty(whole.size, np.uint8)
            cl.enqueue_copy(queue.cl, data, whole)
            if (data[: self.band] != POISON).any() or (data[-self.band :] != POISON).any():
                found.append(f"Invalid write beside a buffer of {whole.size - 2 * self.band} bytes")
        reports = re.sub(r"\d+ warnings? generated\.", "", self._capfd.readouterr().err).strip()
        return [*found, reports[:3000]] if self.simulated and reports else found


@pytest.fixture(autouse=True)
def watch(monkeypatch, capfd):
    watch = Watch(capfd)

    def empty(queue, shape, dtype):
        return TensorHandle(watch.allocate(queue, math.prod(shape) * dtype.itemsize), tuple(shape), dtype)

    monkeypatch.setattr(Queue, "allocate", lambda queue, nbytes: watch.allocate(queue, nbytes))
    monkeypatch.setattr(Queue, "empty", empty)
    monkeypatch.setattr(Queue, "empty_for_host", empty)
    monkeypatch.setattr(Queue, "borrow", Queue.upload)
    yield watch
    if faults := watch.faults():
        pytest.fail("\n".join(faults), pytrace=False)

"""A CPU reads large inputs where NumPy put them, which is seldom where a whole vector would start."""

import numpy as np
import pytest

from gpufsa.opencl import queue
from gpufsa.opencl.discovery import open_device
from tests.harness import Model, assert_close, floats


def at_offset(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def test_every_kind_of_kernel_reads_inputs_at_any_address(monkeypatch):
    if open_device().target.kind != "cpu":
        pytest.skip("needs a CPU device")
    monkeypatch.setattr(queue, "MIN_IN_PLACE_BYTES", 0)
    model, lend, lent = Model(), queue.Queue._lend, []
    x, halves = model.input(floats(256, 256)), model.input(floats(4, 64, dtype=np.float16))
    for op in ("Relu", "LogSoftmax", "Transpose"):
        model.add(op, x)
    model.add("TopK", x, np.array([3]), outputs=2)
    model.add("MatMul", model.add("Softmax", model.add("MatMul", x, x)), x)
    model.add("MatMul", model.input(floats(1, 256)), floats(256, 64))
    model.add("MatMulInteger", model.input(np.full((8, 128), 3, np.uint8)), np.ones((128, 32), np.int8))
    model.add("Neg", halves)
    session, expected = model.session(), model.expected()
    monkeypatch.setattr(queue.Queue, "_lend", lambda q, array, how: lent.append(array) or lend(q, array, how))
    for offset in (16, 48, 4):
        feeds = {name: at_offset(array, offset) for name, array in model.feeds.items()}
        assert_close(session.run(None, feeds), expected, 1e-3, 1e-3)
        assert any(array is feeds[x] for array in lent) == (offset != 4)

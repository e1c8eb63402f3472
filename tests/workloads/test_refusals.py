"""A driver may refuse a kernel that its reported limits allow."""

import math

import numpy as np
import pyopencl as cl
import pytest

import gpufsa
from gpufsa.opencl import replay
from gpufsa.opencl.device import Device
from tests.harness import Model, as_gpu, assert_close, floats, launches


def product_and_softmax():
    model = Model()
    model.add("Softmax", model.add("MatMul", model.input(floats(70, 9)), floats(9, 130)))
    return model


def picky(refuses):
    """A GPU whose compiler fails on some sources."""
    device = Device(as_gpu().cl, as_gpu().target)
    device.build = lambda source: Device.build(device, "#error too hard" if refuses(source) else source)
    return device


def limit_launches(monkeypatch, most):
    enqueue = cl.enqueue_nd_range_kernel

    def limited(queue, kernel, size, group):
        # The driver itself refuses a group that is not the one a kernel requires.
        return enqueue(queue, kernel, size, group if math.prod(group) <= most else (1,) * len(group))

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", limited)


def test_a_schedule_that_does_not_build_gives_way_to_the_next():
    model = product_and_softmax()
    first, second = launches(model.session(device=as_gpu()), model.feeds)
    kernels = launches(model.check(device=picky(lambda source: first.name in source)), model.feeds)
    assert kernels[0].choices != first.choices and kernels[-1].name == second.name


def test_a_kernel_that_never_builds_names_its_layer():
    model = product_and_softmax()
    session = model.session(device=picky(lambda source: "reduction_" in source))
    with pytest.raises(gpufsa.DeviceError, match=r"(?s)Softmax 'Softmax1'.*too hard"):
        session.run(None, model.feeds)


def test_work_groups_shrink_until_the_driver_launches_them(monkeypatch):
    model = product_and_softmax()
    assert max(k.local_size[0] for k in launches(model.session(device=as_gpu()), model.feeds)) > 32
    limit_launches(monkeypatch, 32)
    assert max(k.local_size[0] for k in launches(model.check(device=as_gpu()), model.feeds)) <= 32


def test_work_groups_still_shrink_after_a_first_run_that_was_too_large(monkeypatch):
    model = Model()
    model.add("Cast", model.input(np.arange(500).astype("u1"), ["n"]), to=1)
    session = model.session(device=as_gpu(max_allocation=1 << 16))
    limit_launches(monkeypatch, 32)
    with pytest.raises(gpufsa.DeviceError, match="120,000 bytes"):
        session.run(None, {"x0": np.ones(30_000, "u1")})
    assert_close(session.run(None, model.feeds), model.expected())


def test_a_launch_that_fails_later_is_an_error_and_the_next_run_is_right(monkeypatch):
    monkeypatch.setattr(replay, "_library", lambda: None)
    model = product_and_softmax()
    session = model.check(device=as_gpu())
    with monkeypatch.context() as patch, pytest.raises(gpufsa.DeviceError, match="refused the launch"):
        limit_launches(patch, 1)
        session.run(None, model.feeds)
    assert_close(session.run(None, model.feeds), model.expected())

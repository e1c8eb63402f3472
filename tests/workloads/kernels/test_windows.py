"""Depthwise convolutions and pooling in register tiles, on images whose channels lie last."""

from dataclasses import replace

import numpy as np
import pytest

from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from tests.harness import Model, as_gpu, floats, launches


@pytest.fixture(params=["native", "small-gpu"])
def device(request):
    """Devices that take this family wherever it can serve."""
    real = open_device() if request.param == "native" else as_gpu()
    device, maps = Device(real.cl, real.target), replace(real.target.profile.maps, tiled_windows=8)
    device.probed = device.probed.with_profile(replace(real.target.profile, maps=maps, items_per_unit=0))
    return device


def image(model, channels, *sides, declared=None):
    """An intermediate with its channels last."""
    data = floats(2, *sides, channels)
    x = model.input(data, declared and [2, *declared, channels])
    return model.add("Transpose", model.add("Tanh", x), perm=[0, len(sides) + 1, *range(1, len(sides) + 1)])


def channels_last(model, y, rank=4):
    model.add("Transpose", y, perm=[0, *range(2, rank), 1])


def depthwise(model, x, channels, kernel, **attributes):
    y = model.add("Conv", x, floats(channels, 1, *kernel), floats(channels), group=channels, **attributes)
    channels_last(model, model.add("HardSwish", y), len(kernel) + 2)


def windows_in(session, feeds):
    return sum(kernel.template == "windows" for kernel in launches(session, feeds))


def test_windows_of_many_shapes(device):
    model = Model()
    depthwise(model, image(model, 32, 9, 19), 32, (3, 3), pads=[1] * 4)
    depthwise(model, image(model, 21, 3, 11), 21, (5, 5), pads=[2] * 4, strides=[2, 1])
    depthwise(model, image(model, 16, 8, 7), 16, (7, 7), pads=[3] * 4)
    depthwise(model, image(model, 6, 11, 23), 6, (3, 2), pads=[0, 3, 4, 0], strides=[1, 2], dilations=[2, 3])
    depthwise(model, image(model, 40, 37), 40, (9,), pads=[8, 0])
    depthwise(model, image(model, 8, 4, 5, 10), 8, (2, 3, 3), pads=[1] * 6)
    geometry = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    channels_last(model, model.add("MaxPool", image(model, 20, 10, 21), ceil_mode=1, **geometry))
    channels_last(model, model.add("AveragePool", image(model, 16, 9, 20), count_include_pad=1, **geometry))
    assert windows_in(model.check(device=device), model.feeds) == 8


def test_one_program_serves_lines_shorter_and_longer_than_a_tile(device):
    model = Model()
    x = image(model, 24, 6, 13, declared=["height", "width"])
    depthwise(model, x, 24, (5, 5), pads=[2] * 4)
    session = model.check(
        *({"x0": floats(2, h, w, 24)} for h, w in [(2, 2), (3, 7), (5, 8), (4, 9), (2, 33)]), device=device
    )
    assert windows_in(session, model.feeds) == 1 and session.startup.planned == 1


def test_an_infinite_weight_meets_the_padding(device):
    model, weights = Model(), floats(16, 1, 3, 3)
    weights[3, 0, 0, 1] = np.inf
    channels_last(model, model.add("Conv", image(model, 16, 5, 9), weights, group=16, pads=[1] * 4))
    with np.errstate(invalid="ignore"):
        session = model.check(oracle="reference", device=device)
    assert (
        windows_in(session, model.feeds) == 1
        and np.isnan(session.run(None, model.feeds)[0][:, 0, :, 3]).all()
    )

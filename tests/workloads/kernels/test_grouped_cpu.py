"""Convolutions in narrow groups, several of which share a CPU's vector."""

import numpy as np
import pytest

from gpufsa.opencl.discovery import open_device
from tests.harness import Model, floats, launches


@pytest.fixture
def width():
    target = open_device().probed
    if target.profile.blocking is None or target.vector_width < 8:
        pytest.skip("needs a CPU device with vectors of 8")
    return target.vector_width


def channels_last(model, image, shape=None):
    last = model.add("Abs", model.input(image, shape))
    return model.add("Transpose", last, perm=[0, image.ndim - 1, *range(1, image.ndim - 1)])


def count(model):
    return sum(
        "grouped_cpu" in kernel.schedule for kernel in launches(model.session(cache=False), model.feeds)
    )


def test_groups_that_do_not_fill_the_last_vector_with_any_window_and_image(width):
    model = Model()
    x = channels_last(model, floats(2, 9, 7, 40), ["n", "h", "w", 40])
    model.add("Add", model.add("Conv", x, floats(40, 4, 3, 3), floats(40), group=10, pads=[1] * 4), x)
    model.add("Conv", x, floats(40, 8, 2, 3), group=5, strides=[2, 1], dilations=[1, 2], pads=[1, 2, 0, 2])
    model.add("Sigmoid", model.add("Conv", x, floats(40, 4, 1, 1), group=10))
    model.add("Conv", channels_last(model, floats(1, 101, 16)), floats(16, 4, 5), group=4, pads=[4, 0])
    model.check(*(model.feeds | {"x0": floats(*shape, 40)} for shape in [(1, 1, 1), (3, 20, 2)]), atol=1e-4)
    assert count(model) == (4 if width == 16 else 3)


def test_an_infinity_stays_in_its_group(width):
    model, image = Model(), floats(1, 6, 6, 32)
    image[0, 3, 3, 5] = np.inf
    model.add("Conv", channels_last(model, image), abs(floats(32, 4, 3, 3)), group=8, pads=[1] * 4)
    (result,) = model.session().run(None, model.feeds)
    assert np.isfinite(result).all(axis=(0, 2, 3)).tolist() == [channel // 4 != 1 for channel in range(32)]
    assert count(model) == 1


def test_other_groups_are_left_to_other_families(width):
    model = Model()
    x = channels_last(model, floats(1, 6, 6, 48))
    model.add("Conv", x, floats(96, 4, 3, 3), group=12)
    model.add("Conv", x, floats(48, 6, 3, 3), group=8)
    model.add("Conv", model.input(floats(1, 48, 6, 6)), floats(48, 4, 3, 3), group=12)
    model.check(atol=1e-4)
    assert count(model) == 0

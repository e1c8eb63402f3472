"""Convolutions with few filters, whose vectors lie along the pixels."""

import pytest

from gpufsa.opencl.discovery import open_device
from tests.harness import Model, floats, launches


def test_lines_of_any_length_with_groups_epilogues_and_either_layout():
    if open_device().target.kind != "cpu":
        pytest.skip("needs a CPU device")
    model = Model()
    x = model.input(floats(2, 8, 5, 37), ["n", 8, "h", "w"])
    model.add("Add", model.add("Conv", x, floats(8, 4, 3, 3), floats(8), group=2, pads=[1] * 4), x)
    hidden = model.add("Relu", model.add("Conv", x, floats(4, 8, 2, 5), dilations=[1, 2], pads=[0, 8, 1, 0]))
    model.add("Conv", hidden, floats(24, 4, 1, 1))
    model.add("Tanh", model.add("Conv", model.input(floats(1, 9, 301)), floats(3, 9, 7) / 8, pads=[6, 0]))
    others = (model.feeds | {x: floats(2, 8, 3, width)} for width in (16, 17, 64, 3, 15))
    model.check(*others, atol=1e-4)
    session = model.session(cache=False)
    assert sum("thin" in kernel.schedule for kernel in launches(session, model.feeds)) == 3

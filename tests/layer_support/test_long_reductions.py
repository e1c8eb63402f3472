import numpy as np

from tests.harness import Model, floats, launches


def test_a_few_long_rows_take_two_passes(device):
    model = Model()
    model.add("ReduceMean", model.input(floats(200_001) + 1, ["length"]), keepdims=0)
    model.add("ReduceMax", model.input(-np.abs(floats(3, 2, 301, 300))), [0, 2, 3])
    model.add("ReduceSum", model.input(np.arange(450_000).reshape(-1, 3)), [0], keepdims=0)
    session = model.check(model.feeds | {"x0": floats(1 << 18) + 1}, device=device)
    assert len(launches(session, model.feeds)) == 6

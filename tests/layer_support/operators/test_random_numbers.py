import numpy as np
import pytest
from onnx import helper

import gpufsa
from tests.harness import Model, assert_close, floats

COUNT = 40_000
# Five standard errors of a mean of COUNT numbers of deviation one.
MARGIN = 5 / COUNT**0.5


def test_distributions(device):
    model = Model()
    x = model.input(np.full(COUNT, 0.2, np.float32), ["count"])
    model.add("RandomNormalLike", x, mean=3.0, scale=2.0)
    model.add("RandomUniformLike", x, low=-1.0, high=3.0)
    model.add("RandomUniform", shape=[COUNT], dtype=10)
    model.add("Bernoulli", x, dtype=9)
    logits = np.float32([[0, -np.inf, np.log(3), -np.inf], [-np.inf, 900, 900, 900]])
    model.add("Multinomial", model.input(logits), sample_size=COUNT)
    normal, uniform, halves, coins, classes = model.session(device=device, seed=1).run(None, model.feeds)
    below = [np.mean(normal < 3 + 2 * deviations) for deviations in (-2, -1, 0, 1, 2)]
    np.testing.assert_allclose(below, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=MARGIN / 2)
    np.testing.assert_allclose(np.histogram(uniform, 4, (-1, 3))[0] / COUNT, 0.25, atol=MARGIN / 2)
    assert halves.dtype == np.float16 and 0 <= halves.min() < 0.01 and 0.99 < halves.max() < 1
    assert coins.dtype == bool and abs(coins.mean() - 0.2) < MARGIN / 2
    shares = np.array([np.bincount(row, minlength=4) / COUNT for row in classes])
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75, 0], [0, 1 / 3, 1 / 3, 1 / 3]], atol=MARGIN / 2)
    assert classes.dtype == np.int32 and not shares[np.isinf(logits)].any()
    correlations = np.corrcoef([normal, np.roll(normal, 1), uniform, halves, coins]) - np.eye(5)
    assert np.abs(correlations).max() < MARGIN


def test_seeds_decide_the_series():
    model = Model()
    model.add("RandomNormal", shape=[8])
    model.add("RandomNormal", shape=[8])
    model.add("RandomNormal", shape=[8], seed=5.0)

    def series(**options):
        session = model.session(**options)
        return np.array([session.run(None, {}) for _ in range(2)])

    first = series(seed=3)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(series(seed=3, fusion=False), first)
    for a, b in [(first, series(seed=4)), (series(), series())]:
        assert (a == b).all(axis=(0, 2)).tolist() == [False, False, True]
    with pytest.raises(gpufsa.Error, match="seed is -1"):
        model.session(seed=-1)


def test_dropout_follows_its_mode():
    model, x = Model(), floats(COUNT)
    model.add("Dropout", model.input(x), model.input(np.float32(0.25)), model.input(True), outputs=2)
    session = model.session(seed=0)
    y, mask = session.run(None, model.feeds)
    assert abs(mask.mean() - 0.75) < MARGIN / 2
    assert_close(y, x * mask / np.float32(0.75))
    assert_close(session.run(None, model.feeds | {"x2": np.array(False)}), [x, np.ones(COUNT, bool)], 0, 0)
    with pytest.raises(gpufsa.Error, match="ratio must be"):
        session.run(None, model.feeds | {"x1": np.array(1, np.float32)})


@pytest.mark.parametrize("opset", [7, 10, 13])
def test_dropout_passes_data_on_by_default(opset):
    model = Model(opset)
    model.add("Dropout", model.input(floats(3)))
    model.check()


def test_scalars_empty_tensors_and_a_single_class():
    model = Model()
    model.add("RandomNormalLike", model.input(np.int64(1)), dtype=1, mean=2.0, scale=0.0)
    model.add("RandomUniformLike", model.input(floats(0, 3)))
    model.add("Multinomial", model.input(floats(2, 1)), dtype=7)
    assert_close(
        model.session().run(None, model.feeds), [np.float32(2), floats(0, 3), np.zeros((2, 1), np.int64)]
    )


def test_each_trip_of_a_loop_draws_anew():
    names = [helper.make_tensor_value_info(*info, []) for info in [("trip", 7), ("go", 9), ("number", 1)]]
    draw = helper.make_node("RandomUniformLike", ["trip"], ["number"], dtype=1, seed=1.0)
    model = Model()
    model.add("Loop", np.int64(6), np.True_, body=helper.make_graph([draw], "body", names[:2], names[1:]))
    session = model.session()
    assert len(np.unique([session.run(None, {}) for _ in range(2)])) == 12

import numpy as np
import onnx.defs
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats, launches


def scatter_feeds(rng, slots, count):
    """Many updates for each slot, some of them at negative indices."""
    return {
        "x0": floats(slots, 5),
        "x1": rng.integers(-slots, slots, (count, 1)),
        "x2": rng.integers(-slots, slots, (count, 5)),
        "x3": floats(count, 5, seed=1),
    }


def scatter_model(reductions):
    model = Model()
    shapes = [["slots", 5], ["count", 1], ["count", 5], ["count", 5]]
    data, rows, elements, updates = map(
        model.input, scatter_feeds(np.random.default_rng(0), 7, 40).values(), shapes
    )
    for reduction in reductions:
        model.add("ScatterND", data, rows, updates, reduction=reduction)
        model.add("ScatterElements", data, elements, updates, reduction=reduction)
    return model


def test_duplicates_apply_in_the_order_listed(device):
    rng = np.random.default_rng(1)
    feeds = [scatter_feeds(rng, *sizes) for sizes in [(2, 2), (3, 1500), *rng.integers(2, 300, (6, 2))]]
    model = scatter_model(["none", "add"])
    session = model.check(*feeds, device=device, oracle="reference", rtol=0, atol=0)
    assert len(session._factory.workspace.executables) == 1


def test_reductions_types_and_axes(device):
    rng = np.random.default_rng(2)
    model = Model()
    along = model.input(rng.integers(-4, 4, (2, 6, 3), np.int32))
    model.add("ScatterElements", floats(3, 4, 5), along, floats(2, 6, 3), axis=1, reduction="mul")
    model.add("ScatterElements", floats(3, 7, 4), along, floats(2, 6, 3), axis=-1)
    pairs = model.input(rng.integers(0, 3, (2, 4, 2)))
    model.add(
        "ScatterND", rng.integers(0, 2**60, (3, 3)), pairs, rng.integers(0, 2**60, (2, 4)), reduction="max"
    )
    model.add("ScatterND", floats(3, 4, 2), pairs, floats(2, 4, 2), reduction="min")
    model.add("ScatterND", floats(3, 4) > 1, pairs, floats(2, 4) > 0, reduction="add")
    model.add("ScatterND", floats(3, 4), model.input(np.zeros((0, 2), np.int64)), floats(0))
    model.check(device=device)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx lacks the mean")
def test_integer_means_round_down():
    model = Model(29)
    data, indices = model.input(np.int8([-3, 120, 7])), model.input([[0], [1], [1]])
    model.add("ScatterND", data, indices, np.int8([0, 125, 127]), reduction="mean")
    assert_close(model.session().run(None, model.feeds)[0], np.int8([-2, 124, 7]))


@pytest.mark.parametrize("stray", [7, -8, 2**32])
@pytest.mark.parametrize(("name", "layer"), [("x1", "ScatterND"), ("x2", "ScatterElements")])
def test_a_stray_index_names_its_layer(name, layer, stray):
    model = scatter_model(["none", "add"])
    session, wrong = model.session(), model.feeds[name].copy()
    wrong[3] = stray
    with pytest.raises(gpufsa.Error, match=f"{layer}.*out of range"):
        session.run(None, model.feeds | {name: wrong})
    assert_close(session.run(None, model.feeds), model.expected(oracle="reference"))


def test_constant_indices_make_one_kernel():
    model = Model(11)
    model.add(
        "Relu", model.add("ScatterND", model.input(floats(4, 3)), [[2], [-1]], model.input(floats(2, 3)))
    )
    assert len(launches(model.check(), model.feeds)) == 1
    model.add("ScatterND", "x0", [[2], [4]], "x1")
    with pytest.raises(gpufsa.Error, match=r"ScatterND.*out of range"):
        model.session()


def test_max_unpool_and_old_scatter():
    model = Model(9)
    x, indices = model.input(floats(2, 2, 2, 2)), model.input(np.arange(16).reshape(2, 2, 2, 2) * 4 + 1)
    model.add("MaxUnpool", x, indices, kernel_shape=[2, 2], strides=[2, 2])
    model.add("MaxUnpool", x, indices, [2, 2, 5, 5], kernel_shape=[2, 2], strides=[2, 2])
    model.add("Scatter", model.input(floats(2, 4)), [[1, 3]], floats(1, 2), axis=1)
    model.check()

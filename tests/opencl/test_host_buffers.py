"""On a CPU, small tensors pass through buffers that every run uses again."""

import numpy as np
import pyopencl as cl
import pytest

from gpufsa.opencl.discovery import working_device
from tests.harness import Model, assert_close, floats


@pytest.fixture(autouse=True)
def coherent():
    target = working_device().probed
    assert target.coherent or "Portable" not in target.driver
    if not target.coherent:
        pytest.skip("needs a CPU device that works in place")


def sum_and_product():
    model = Model()
    x, y = (model.input(floats(3, 5, seed=seed), ["rows", 5]) for seed in (0, 1))
    return model, model.add("Add", x, y), model.add("Mul", x, y)


def feeds_of(seed, rows=3):
    return {"x0": floats(rows, 5, seed=seed), "x1": floats(5, rows, seed=seed + 1).T}


def test_results_of_one_shape_share_nothing_with_each_other_or_with_later_runs():
    model, total, product = sum_and_product()
    session, runs = model.session(), [feeds_of(seed, rows) for seed, rows in enumerate([3, 3, 3, 8, 3, 0, 3])]
    results = [session.run([total, product, total], feeds) for feeds in runs]
    for (x, y), result in zip(map(dict.values, runs), results, strict=True):
        assert_close(result, [x + y, x * y, x + y])
        assert all(array.flags.owndata for array in result)


def test_a_steady_run_makes_no_buffer_and_enqueues_no_copy(monkeypatch):
    model, total, product = sum_and_product()
    session, feeds = model.session(), feeds_of(5)
    session.run(None, model.feeds)
    for name in ("Buffer", "enqueue_copy"):
        monkeypatch.setattr(cl, name, None)
    assert_close(session.run([product], feeds), [feeds["x0"] * feeds["x1"]])
    assert_close(session.run([total], feeds), [feeds["x0"] + feeds["x1"]])


def test_streams_keep_their_state_out_of_them():
    model, total, product = sum_and_product()
    session = model.session()
    streams, states = [session.stream({total: "x0"}) for _ in range(2)], [np.zeros((3, 5), np.float32)] * 2
    for turn in range(9):
        y, own = floats(3, 5, seed=turn), turn % 2
        assert_close(streams[own].run([product], {"x1": y}), [states[own] * y])
        states[own] = states[own] + y
        session.run(None, feeds_of(turn))


@pytest.mark.parametrize("rows", [0, 2])
def test_state_that_is_fed_does_not_grow_in_one(rows):
    model = Model()
    past, new = (model.input(floats(2, 5), [name, 5]) for name in ("past", "new"))
    present = model.add("Concat", past, new, axis=0)
    session, first = model.session(), floats(2, 5, seed=7)
    stream = session.stream({present: past})
    stream.run(None, {past: first, new: first[:rows]})
    for _ in range(3):
        assert_close(session.run(None, model.feeds), model.expected())
    assert_close(stream.run(None, {new: first[:1]}), [np.concatenate([first, first[:rows], first[:1]])])

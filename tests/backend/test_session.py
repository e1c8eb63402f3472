"""A session under threads, forks, interruptions and bad data."""

import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats

TABLE, WEIGHTS = floats(10, 8), floats(8, 12)


def lookup():
    """Several kernels with intermediates between them, and an index check."""
    model = Model()
    rows = model.add("Gather", TABLE, model.input(np.arange(4), ["n"]))
    model.add("Softmax", model.add("MatMul", model.output(model.add("Tanh", rows)), WEIGHTS))
    return model


def feed(length):
    return {"x0": np.random.default_rng(length).integers(-10, 10, length)}


def expected(feeds):
    rows = np.tanh(TABLE[feeds["x0"]])
    scores = np.exp(rows @ WEIGHTS)
    return [rows, scores / scores.sum(1, keepdims=True)]


def assert_right(session, length=5):
    assert_close(session.run(None, feed(length)), expected(feed(length)))


def test_eight_threads_with_mixed_shapes(device):
    session = lookup().session(device=device)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: assert_right(session, i * 7 % 61), range(400)))


def test_threads_with_a_session_each():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: assert_right(lookup().session(), 2 + i), range(8)))


def test_repeated_runs_are_bit_identical(device):
    session = lookup().session(device=device)
    first = session.run(None, feed(33))
    for other in (2, 90, 1, 33):
        session.run(None, feed(other))
        assert [a.tobytes() for a in session.run(None, feed(33))] == [a.tobytes() for a in first]


@pytest.mark.parametrize("on_device", [False, True])
def test_outputs_outlive_later_runs_and_the_session(on_device):
    with lookup().session() as session:
        lengths = [6, 6, 7, 50, 6]
        feeds = [{"x0": (feed(n)["x0"] + i) % 10} for i, n in enumerate(lengths)]
        results = [session.run(None, f, on_device=on_device) for f in feeds]
    for outputs, given in zip(results, feeds, strict=True):
        assert_close([a.get() if on_device else a for a in outputs], expected(given))


def test_outputs_share_memory_with_no_feed_constant_or_other_output():
    model = Model()
    for source in (model.input(floats(6)), model.constant(floats(6))):
        model.add("Identity", source)
        model.add("Identity", source)
    session = model.session()
    for on_device in (False, True):
        x = pyopencl.array.to_device(session.queue, floats(6)) if on_device else floats(6)
        for _ in range(2):
            for output in session.run(None, {"x0": x}, on_device=on_device):
                assert_close(output.get() if on_device else output, floats(6))
                output[:] = np.zeros(6, np.float32)


def test_a_closed_session_says_so():
    session = lookup().session()
    assert_right(session)
    session.close()
    session.close()
    assert [output.name for output in session.get_outputs()] == ["Tanh1_0", "Softmax3_0"]
    with pytest.raises(gpufsa.InputError, match="closed"):
        session.run(None, feed(5))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_after_a_fork_the_error_says_to_spawn():
    session = lookup().session()
    assert_right(session)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            signal.alarm(30)
            for use in (lambda: session.run(None, feed(5)), lookup().session, gpufsa.WorkloadFactory):
                with pytest.raises(gpufsa.DeviceError, match="Spawn"):
                    use()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(session)


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({}, "'x0' is missing"),
        ([np.arange(3)], "must map input names"),
        ({"x0": np.arange(3), "y": 1}, "no input 'y'"),
        ({"x0": floats(3)}, "is float32, but the model takes int64"),
        ({"x0": np.zeros((3, 1), np.int64)}, "has shape 3x1"),
        ({"x0": [[1], [2, 3]]}, "not an array"),
        *(({"x0": np.array([0, i])}, "Gather 'Gather0'.*out of range") for i in (10, -11, 2**32, -(2**63))),
    ],
)
def test_after_a_bad_feed_the_next_run_is_right(feeds, words):
    session = lookup().session()
    with pytest.raises(gpufsa.InputError, match=words):
        session.run(None, feeds)
    assert_right(session)


def test_feeds_in_any_memory_layout():
    session, indices = lookup().session(), np.arange(10)
    frozen = np.frombuffer(b"." + indices.tobytes(), np.int64, offset=1)
    on_device = pyopencl.array.to_device(session.queue, indices)[3:]
    for x in (
        indices[::-2],
        indices.astype(">i8"),
        np.broadcast_to(indices[3], 4),
        frozen,
        [1, 2],
        on_device,
    ):
        assert_close(session.run(None, {"x0": x}), expected({"x0": x.get() if x is on_device else x}))


def out_of_memory():
    code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
    return cl.MemoryError(cl._cl._ErrorRecord(routine="clCreateBuffer", code=code, msg=""))


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (KeyboardInterrupt, KeyboardInterrupt),
        (MemoryError, gpufsa.DeviceError),
        (out_of_memory, gpufsa.DeviceError),
    ],
    ids=["Ctrl-C", "host memory", "device memory"],
)
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("apart", [False, True], ids=["chained if it can be", "launched apart"])
def test_after_a_fault_at_any_call_to_the_driver_the_next_run_is_right(
    monkeypatch, fault, raised, warm, apart
):
    countdown = [-1]

    def failing(function):
        def call(*arguments, **keywords):
            countdown[0] -= 1
            if countdown[0] == 0:
                raise fault()
            return function(*arguments, **keywords)

        return call

    for name in ("Buffer", "enqueue_copy", "enqueue_nd_range_kernel"):
        monkeypatch.setattr(cl, name, failing(getattr(cl, name)))
    for position in range(1, 100):
        session = lookup().session(profiling=apart)
        if warm:
            assert_right(session, 3)
        countdown[0] = position
        # The stray index leaves an error code on the device, which must not reach the next run.
        with pytest.raises((raised, gpufsa.InputError)) as caught:
            session.run(None, {"x0": np.arange(40)})
        countdown[0] = -1
        assert_right(session, 40)
        assert_right(session, 3)
        if caught.type is gpufsa.InputError:
            break
    assert (5 if apart else 3) < position < 99


def test_stray_indices_name_their_layer():
    model, data = Model(), floats(4, 3)
    x, good = model.input(data), np.array([[0, 1, 2]])
    model.add("GatherElements", x, model.input(good))
    model.add("GatherND", x, model.input(good[:, :2]))
    model.add("ScatterElements", x, model.input(good), floats(1, 3))
    model.add("ScatterElements", x, model.input(good), floats(1, 3), reduction="add")
    model.add("ScatterND", x, model.input(good.T), floats(3, 3))
    session = model.check()
    for node in model.nodes:
        for stray in (4, -5, 2**32 + 1, 2**63 - 1):
            indices = model.feeds[node.input[1]].copy()
            indices[0, 0] = stray
            with pytest.raises(gpufsa.InputError, match=f"'{node.name}'.*out of range"):
                session.run(None, model.feeds | {node.input[1]: indices})
    assert_close(session.run(None, model.feeds), model.expected())


def test_integer_division_by_zero_gives_zero():
    model = Model()
    for dtype in (np.int32, np.int64):
        lowest = np.iinfo(dtype).min
        a, b = model.input(np.array([7, -7, lowest], dtype)), model.input(np.array([0, 0, -1], dtype))
        model.add("Div", a, b)
        model.add("Mod", a, b)
    results = [result.tolist() for result in model.session().run(None, model.feeds)]
    assert results == [[0, 0, -(2**31)], [0, 0, 0], [0, 0, -(2**63)], [0, 0, 0]]


def test_bools_whose_bytes_are_neither_0_nor_1():
    model = Model()
    flags = model.input(np.resize(np.uint8([255, 0, 2, 1, 0]), 40).view(bool))
    model.add("NonZero", flags)
    model.add("Not", flags)
    truth = np.resize([True, False, True, True, False], 40)
    assert_close(model.session().run(None, model.feeds), [np.array(truth.nonzero()), ~truth])


def test_an_output_fed_to_another_session_may_be_dropped_at_once():
    """Its buffer returns to the first session's pool while the second has yet to read it."""
    first, second = Model(), Model()
    first.add("Neg", first.input(floats(256, 256)))
    x = y = second.input(floats(256, 256))
    for _ in range(20):
        y = second.add("Tanh", second.add("MatMul", y, floats(256, 256) / 32))
    second.add("Add", x, y)
    producer, consumer = first.session(), second.session()
    inputs = [floats(256, 256, seed=seed) for seed in range(6)]
    outputs = [
        consumer.run(None, {"x0": producer.run(None, {"x0": x}, on_device=True)[0]}, on_device=True)[0]
        for x in inputs
    ]
    for x, output in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(output.get(), second.expected({"x0": -x})[0], atol=1e-4)

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import gpufsa
from gpufsa import DataType as T
from gpufsa import TensorInfo
from gpufsa.opencl.queue import Queue
from tests.harness import Model, floats
from tests.sketches import data_for


@pytest.fixture
def uploads(monkeypatch):
    """The arrays that are given to a device, in order. Weights that happen to start a page are not copied."""
    written, upload, weights = [], Queue.upload, Queue.weights
    monkeypatch.setattr(Queue, "upload", lambda q, array: written.append(array) or upload(q, array))
    monkeypatch.setattr(Queue, "weights", lambda q, array: written.append(array) or weights(q, array))
    return written


def adding(offsets, factory=None):
    sketch = gpufsa.Sketch()
    sketch.output(sketch.create_op("Add", [sketch.input(TensorInfo((3, 5))), sketch.constant(offsets)]))
    return (factory or gpufsa.WorkloadFactory()).create(sketch)


def count(uploads, array):
    return sum(written.tobytes() == array.tobytes() for written in uploads)


def test_a_constant_is_uploaded_at_the_first_run_and_never_again(uploads):
    factory, offsets = gpufsa.WorkloadFactory(), floats(5)
    uploads.clear()
    workload = adding(offsets, factory)
    assert not uploads
    builds = factory.device.builds
    for seed in range(3):
        x = floats(3, 5, seed=seed)
        np.testing.assert_array_equal(workload.run(x)[0], x + offsets)
        assert count(uploads, offsets) == 1
    assert factory.device.builds == builds


def test_a_session_uploads_its_weights_once_for_all_shapes(uploads):
    model, offsets = Model(), floats(5)
    x = model.input(floats(3, 5), ["rows", 5])
    model.add("Add", x, offsets)
    session = model.session(cache=False)
    assert count(uploads, offsets) == 0
    for rows in (3, 3, 7, 1):
        np.testing.assert_array_equal(session.run(None, {x: floats(rows, 5)})[0], floats(rows, 5) + offsets)
        assert count(uploads, offsets) == 1


def test_constants_of_all_eight_types(uploads):
    rng, sketch, factory = np.random.default_rng(0), gpufsa.Sketch(), gpufsa.WorkloadFactory()
    infos = [TensorInfo((2, 3), t) for t in (T.F16, T.F32, T.S32)]
    infos += [TensorInfo((2, 3), t, 0.5) for t in (T.QASYMM8, T.QASYMM8_SIGNED, T.QSYMM8, T.QSYMM16)]
    infos += [TensorInfo((2, 3), T.QSYMM8_PER_CHANNEL, [0.5, 0.25])]
    arrays = [data_for(rng, info) for info in infos]
    for info, array in zip(infos, arrays, strict=True):
        sketch.output(sketch.create_op("Constant", [], info, value=array))
    assert [y.info for y in sketch.outputs] == infos
    uploads.clear()
    workload = factory.create(sketch)
    assert not uploads
    for _ in range(2):
        for result, array in zip(workload.enqueue(), arrays, strict=True):
            np.testing.assert_array_equal(result.get(), array, strict=True)
            result.set(np.zeros_like(array))
        assert len(uploads) == 8


def test_a_constant_is_a_copy():
    offsets = floats(5)
    workload = adding(offsets)
    offsets[:] = 0
    np.testing.assert_array_equal(workload.run(np.zeros((3, 5), np.float32))[0][0], floats(5))


def test_enqueue_does_not_wait():
    workload = adding(floats(5))
    if "NVIDIA" in workload.queue.device.vendor:
        pytest.skip("on NVIDIA's driver a process that has run this user-event gate does not exit")
    x = pyopencl.array.to_device(workload.queue, floats(3, 5))
    workload.run(x)
    # Nothing on the queue can run until the gate opens.
    gate = cl.UserEvent(workload.queue.context)
    waiting = [cl.enqueue_barrier(workload.queue, wait_for=[gate])]
    try:
        (once,) = workload.enqueue(x)
        (twice,) = workload.enqueue(once)
        waiting.append(cl.enqueue_marker(workload.queue))
        assert waiting[-1].command_execution_status > cl.command_execution_status.RUNNING
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    cl.wait_for_events(waiting)
    np.testing.assert_array_equal(twice.get(), floats(3, 5) + floats(5) + floats(5))
    np.testing.assert_array_equal(once.get(), floats(3, 5) + floats(5))


def test_inputs_that_do_not_fit_are_refused():
    workload = adding(floats(5))
    for arrays, message in [([], "has 1 inputs"), ([floats(5, 3)], "5x3"), ([np.zeros((3, 5))], "float64")]:
        with pytest.raises(gpufsa.InputError, match=message):
            workload.run(*arrays)

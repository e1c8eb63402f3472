"""Memory stays flat however long a process runs."""

import gc
import resource
import sys
import weakref
from pathlib import Path

import pytest

from gpufsa.opencl.queue import MAX_IDLE_BYTES
from tests.harness import Model, assert_close, floats

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def block(seed=0, width=64):
    model = Model()
    x = model.input(floats(5, width), ["n", width])
    hidden = model.add("Softmax", model.add("MatMul", x, floats(width, width, seed=seed) / 8))
    model.add("Add", model.add("Slice", hidden, [0], [2**62], [0], [2]), model.add("ReduceMax", x))
    return model


def collect():
    while gc.collect():  # Each round frees what the entries of weak tables held in the one before.
        pass
    gc.collect()  # A tuple is no longer tracked one round after the tuples in it.


def resident_bytes():
    collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def device_bytes(session):
    workspace = session._factory.workspace
    buffers = [*workspace.slots, *(constant.buffer for constant in workspace.constants.values())]
    return workspace.queue._pool.managed_bytes + sum(buffer.size for buffer in buffers if buffer)


def test_close_frees_the_device_memory():
    session = block().check()
    assert device_bytes(session) > 0
    session.close()
    assert device_bytes(session) == 0


def test_a_session_that_is_dropped_leaves_no_weights_behind():
    session = block().check()
    values = (value for layer in session._runner.graph().layers for value in layer.inputs)
    references = [weakref.ref(value.constant) for value in values if value.constant]
    references.append(weakref.ref(session._factory.workspace))
    references += map(weakref.ref, session._factory.workspace.executables)
    del session, values
    collect()
    assert len(references) > 1 and not any(reference() for reference in references)


def test_growing_inputs_leave_few_idle_buffers():
    model = Model()
    model.add("Neg", model.input(floats(5), ["n"]))
    session, data = model.session(), floats(4 << 20)
    for part in range(1, 33):
        session.run(None, {"x0": data[: part << 17]})
    assert device_bytes(session) <= MAX_IDLE_BYTES + 4 * data.nbytes


@pytest.mark.long
def test_ten_thousand_runs_over_500_shapes(device):
    model, data = block(), floats(500, 64)
    session, marks = model.session(device=device), []
    for run in range(10_000):
        session.run(None, {"x0": data[: 1 + run * 37 % 500]}, on_device=run % 3 == 0)
        if run in (1999, 9999):
            marks.append((resident_bytes(), device_bytes(session), len(gc.get_objects())))
    print("resident bytes, device bytes, objects:", marks)
    (host, on_device, objects), (host_later, on_device_later, objects_later) = marks
    assert host_later < host + (4 << 20) and on_device_later <= on_device and objects_later < objects + 100
    assert_close(session.run(None, model.feeds), model.expected())


@pytest.mark.long
def test_200_models_opened_and_closed():
    marks = []
    for seed in range(200):
        model = block(seed, 512)
        with model.session() as session:
            session.run(None, model.feeds)
        if seed in (39, 199):
            marks.append((resident_bytes(), len(gc.get_objects())))
    print("resident bytes, objects:", marks)
    (host, objects), (host_later, objects_later) = marks
    # Keeping one copy of each model's weights would add 160 MB. The allocator wanders by about 30.
    assert host_later < host + (48 << 20) and objects_later < objects + 500

"""Repeated runs of a partition skip the matching of shapes, and on a CPU wait once. Answers must not tell."""

import ctypes

import numpy as np
import onnx
import pyopencl as cl
import pytest
from onnxruntime import OrtValue
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from gpufsa.opencl.discovery import open_device
from tests.backend.ort.support import check, open_session, placement
from tests.harness import Model, assert_close, floats


@pytest.fixture
def waits(monkeypatch):
    """For each copy, whether it waited."""
    seen, copy = [], cl.enqueue_copy

    def spy(*arguments, **options):
        seen.append(options.get("is_blocking", True))
        return copy(*arguments, **options)

    monkeypatch.setattr(cl, "enqueue_copy", spy)
    return seen


def test_no_copy_waits_on_a_cpu_as_data_and_sizes_change(waits):
    model = Model()
    x, y = (model.input(floats(3, 5), ["n", 5]) for _ in range(2))
    model.add("ArgMax", model.output(model.add("Sub", x, y)), axis=1)
    session = check(model)
    waits.clear()
    for seed, rows in enumerate([3, 3, 4, 4, 3]):
        feeds = {x: floats(rows, 5, seed=seed), y: floats(rows, 5, seed=seed + 9)}
        assert_close(session.run(None, feeds), model.expected(feeds))
    target = open_device().probed
    copies = 0 if target.coherent else 10 if target.profile.unpooled_bytes else 20
    assert waits == [not target.profile.deferred_copies] * copies


def test_sizes_that_need_plans_of_their_own():
    model = Model()
    x = model.input(floats(3, 5), ["n", 5])
    model.add("Add", x, model.input(floats(), []))
    sizes = [3, 1, 1, 3, 0, 0, 0, 3, 3, 1]
    check(model, *({x: floats(n, 5, seed=i), "x1": floats(seed=i)} for i, n in enumerate(sizes)))


def test_values_that_the_host_needs_are_read_in_every_run():
    model = Model()
    x, shape = model.input(floats(12)), model.input(np.int64([3, 4]))
    model.add("Softmax", model.add("Reshape", x, shape))
    check(model, *({x: floats(12), shape: np.int64(s)} for s in ([3, 4], [3, 4], [6, 2], [2, 6])))

    model = Model()
    model.add("NonZero", model.add("Relu", model.input(floats(9))))
    check(model, *({"x0": floats(9, seed=seed)} for seed in range(4)))


def test_outputs_that_no_kernel_computes():
    model = Model()
    x = model.input(floats(3, 6), ["n", 6])
    model.add("Shape", model.output(model.add("Relu", x)))
    model.add("Identity", x)
    check(model, *({x: floats(n, 6, seed=n)} for n in (3, 3, 4)), optimise=False)


def test_an_output_of_nibbles_is_packed_in_every_run():
    model = Model()
    model.add("Cast", model.input(np.float32([1, 2, 3, 4])), to=onnx.TensorProto.UINT4)
    session = open_session(model)
    for _ in range(3):
        (result,) = session.run_with_ort_values(None, {"x0": OrtValue.ortvalue_from_numpy(model.feeds["x0"])})
        assert ctypes.string_at(result.data_ptr(), 2) == b"\x21\x43"


def test_a_bad_index_fails_that_run_alone():
    model, table = Model(), floats(7, 4)
    model.add("Gather", table, model.input(np.int64([1, 6])))
    session = check(model, model.feeds)
    with pytest.raises(Fail, match="Gather"):
        session.run(None, {"x0": np.int64([1, 7])})
    assert_close(session.run(None, {"x0": np.int64([0, -1])}), [table[[0, -1]]])


def test_random_numbers_differ_from_run_to_run():
    model = Model()
    model.add("Add", x := model.input(floats(64)), model.add("RandomUniformLike", x))
    session = open_session(model)
    assert len({session.run(None, model.feeds)[0].tobytes() for _ in range(4)}) == 4


@pytest.mark.filterwarnings("ignore:.*layers run on onnxruntime")
def test_one_partition_outgrows_the_scratch_memory_that_another_has_bound():
    def two_products(x):
        return model.add("MatMul", model.add("Tanh", model.add("MatMul", x, floats(8, 8))), floats(8, 8))

    model = Model()
    first = model.add("Binarizer", two_products(model.input(floats(2, 8))), domain="ai.onnx.ml")
    two_products(model.add("Add", model.add("ReduceMax", first), model.input(floats(2, 8), ["n", 8])))
    feeds = ({"x0": floats(2, 8, seed=n), "x1": floats(n, 8)} for n in (2, 2, 50, 50, 900, 2))
    assert len(placement(check(model, *feeds, only_ours=False))[0]) == 2

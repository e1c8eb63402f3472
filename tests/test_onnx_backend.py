import numpy as np
import pytest
from onnx import helper

import gpufsa
from gpufsa import onnx_backend
from gpufsa.opencl.discovery import open_device
from tests import conformance
from tests.harness import Model, assert_close, floats


def subtraction(*shape):
    model = Model()
    model.add("Sub", model.input(floats(*shape)), model.input(floats(*shape, seed=1)))
    return model


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    model = subtraction(2, 3)
    a, b = model.feeds.values()
    prepared = onnx_backend.prepare(model.proto(), fallback=False)
    assert_close(prepared.run([a, b])[0], a - b)
    assert_close(prepared.run({"x1": a, "x0": b})["Sub0_0"], b - a)
    assert_close(onnx_backend.run_model(model.proto(), (a, b))[0], a - b)
    with pytest.raises(gpufsa.InputError, match="2 inputs"):
        prepared.run(a)


def test_run_node_skips_inputs_left_out_and_takes_an_opset():
    x = floats(2, 3)
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, np.float32(0.1)])
    assert_close(y, np.minimum(x, np.float32(0.1)))
    (y,) = onnx_backend.run_node(helper.make_node("Clip", ["x"], ["y"], min=0.0), [x], opset_version=9)
    assert_close(y, np.maximum(x, 0))


def test_supports_device():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("no such device")


def test_the_conformance_runner_builds_the_kernels_of_many_tests_at_once():
    device = conformance.BatchingDevice(open_device())
    assert device.probed.name == device.target.name
    before = device.builds

    def case(model, error=0.0):
        def test():
            a, b = model.feeds.values()
            assert_close(
                onnx_backend.run_model(model.proto(), [a, b], device, fallback=False)[0], a - b + error
            )

        return test

    text = Model()
    text.add("StringConcat", text.input(np.array(["a"], object)), text.input(np.array(["b"], object)))
    tests = {"a": case(subtraction(3)), "b": case(subtraction(5), 1.0), "c": case(text)}
    assert [kind for kind, _ in conformance.run(tests, device).values()] == ["passed", "inexact", "refused"]
    assert device.builds == before + 1


@pytest.mark.parametrize(
    ("name", "kind", "version", "fails"),
    [
        ("add", "passed", "1.24.0", False),
        ("add", "refused", "1.24.0", True),
        ("add", "refused", "1.23.1", False),
        ("add", "inexact", "1.23.1", True),
        ("add", "broken", "1.23.1", True),
        ("string_a", "refused", "1.24.0", False),
        ("string_a", "passed", "1.24.0", True),
        ("string_a", "broken", "1.24.0", True),
        ("dft", "inexact", "1.24.0", False),
        ("dft", "passed", "1.24.0", True),
        ("dft", "passed", "1.25.0", False),
    ],
)
def test_the_conformance_list_may_not_be_out_of_date_either_way(name, kind, version, fails):
    listed = {
        "onnx": "1.24",
        "driver": "",
        "refused": [{"tests": ["string_*"]}],
        "inexact": [{"tests": ["dft"]}],
    }
    names, target = ["add", "string_a", "dft"], open_device().target
    assert bool(conformance.disagreements({name: (kind, "")}, listed, names, version, target)) == fails
    assert conformance.disagreements({}, listed, ["dft"], "1.24.0", target) == [
        "string_*: listed, but no such test"
    ]

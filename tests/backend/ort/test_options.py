"""What onnxruntime's session and run options do to a session on the provider."""

import inspect
import threading

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import gpufsa
from gpufsa.backend.ort.abi.defaults import defaults_of
from gpufsa.backend.stages.runner import Runner
from gpufsa.core.graph import Layer
from gpufsa.layer_support.registry import DEFINITIONS
from tests.backend.ort.support import NAME, check, open_session, placement
from tests.harness import Model, assert_close, floats
from tests.text_models import Text

CPU = "CPUExecutionProvider"
Policy = onnxruntime.OrtExecutionProviderDevicePolicy
LOOP = """g (int64 n, float[4] x) => (float[4] y) {
    y = Loop <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] u) {
        d = Identity(c)  s = Sin(v)  u = Add(s, w)
    }> (n, "", x)
}"""


def test_defaults_that_onnxruntime_adds_to_its_own_operators_are_no_obstacle():
    model = Model()
    packed = np.random.default_rng(0).integers(0, 256, (16, 2, 16), np.uint8)
    sizes = {"K": 64, "N": 16, "bits": 4, "block_size": 32}
    model.add("MatMulNBits", model.input(floats(2, 64)), packed, floats(32), domain="com.microsoft", **sizes)
    assert placement(check(model)) == ([["MatMulNBits"]], [])


def test_no_definition_requires_an_attribute_that_is_dropped_as_a_default():
    required = [
        f"{op}.{name}"
        for (domain, op), (newest, *_) in DEFINITIONS.items()
        for name in defaults_of(Layer(op, domain=domain))
        if name in newest.parameters and newest.parameters[name].default is inspect.Parameter.empty
    ]
    assert not required


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("g (int64 n, float[4] x) => (float[4] y) { y = Add(x, w) }", (4,)),
        ("g (int64 n, float[4] x) => (float[2000] y) { y = MatMul(x, w) }", (4, 2000)),
        (LOOP, (4,)),
    ],
    ids=["small", "large", "read in a body"],
)
def test_add_initializer_replaces_a_weight(text, shape):
    gpufsa.register_provider()
    other, feeds = floats(*shape, seed=2), {"n": np.array(3), "x": floats(4)}
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer("w", value)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    source = Text(text, weights={"w": floats(*shape, seed=1)}).proto().SerializeToString()
    session = onnxruntime.InferenceSession(source, options, [NAME])
    for _ in range(2):
        assert_close(session.run(None, feeds), Text(text, weights={"w": other}, **feeds).expected())


@pytest.mark.parametrize(
    ("text", "shape"),
    [("g (int64 n, float[4] x) => (float[2000] y) { y = MatMul(x, w) }", (4, 2000)), (LOOP, (4,))],
    ids=["read by a layer", "read in a body"],
)
def test_weights_are_constants_and_not_fed_in_each_run(text, shape, monkeypatch):
    fed, run = [], Runner.run
    monkeypatch.setattr(
        Runner,
        "run",
        lambda self, feeds, *rest, **named: fed.append(feeds) or run(self, feeds, *rest, **named),
    )
    model = Text(text, weights={"w": floats(*shape, seed=1)}, n=np.array(3), x=floats(4))
    check(model)
    assert sum(array.dtype == np.float32 for array in fed[0].values()) == 1


def test_a_loop_whose_own_weight_is_replaced_is_not_taken_whole():
    gpufsa.register_provider()
    text = LOOP.replace("float[4] u) {", "float[4] u) <float[4] w = {1, 1, 1, 1}> {")
    other, feeds = floats(4, seed=2), {"n": np.array(3), "x": floats(4)}
    assert placement(check(Text(text, **feeds)))[1] == []
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer("w", value)
    with pytest.warns(UserWarning, match="replaces 'w' inside its body"):
        session = onnxruntime.InferenceSession(Text(text).proto().SerializeToString(), options, [NAME, CPU])
    assert_close(session.run(None, feeds), Text(LOOP, weights={"w": other}, **feeds).expected())


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_terminate_stops_an_endless_loop_and_no_other_run(mode):
    gpufsa.register_provider()
    model = Text(LOOP, weights={"w": floats(4)}, n=np.array(3), x=floats(4))
    options, stopping = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.execution_mode, stopping.log_severity_level = getattr(onnxruntime.ExecutionMode, mode), 4
    session = onnxruntime.InferenceSession(model.proto().SerializeToString(), options, [NAME, CPU])
    assert_close(session.run(None, model.feeds, stopping), model.expected())
    threading.Timer(0.3, setattr, (stopping, "terminate", True)).start()
    with pytest.raises(Fail, match="terminate"):
        session.run(None, model.feeds | {"n": np.array(2**62)}, stopping)
    assert_close(session.run(None, model.feeds), model.expected())


@pytest.mark.parametrize("policy", Policy.__members__)
def test_only_the_policies_that_want_a_gpu_choose_the_provider(policy):
    gpufsa.register_provider()
    options = onnxruntime.SessionOptions()
    options.set_provider_selection_policy(Policy.__members__[policy])
    source = Text("g (float[4] x) => (float[4] y) { y = Neg(x) }").proto().SerializeToString()
    expected = [NAME, CPU] if policy in ("PREFER_GPU", "MAX_PERFORMANCE") else [CPU]
    assert onnxruntime.InferenceSession(source, options).get_providers() == expected


def test_a_seed_repeats_the_random_numbers():
    model = Text("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }", x=floats(9))
    first, again, other = (open_session(model, seed=seed).run(None, model.feeds)[0] for seed in (7, 7, 8))
    assert (first == again).all() and (first != other).all()
    with pytest.raises(Fail, match="seed is '-1'"):
        open_session(model, seed=-1)

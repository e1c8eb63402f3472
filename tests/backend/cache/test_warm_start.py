"""What a later session or process takes from the cache."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import gpufsa
from gpufsa.backend.onnx import loader
from gpufsa.workloads import compiler
from tests.backend.ort.conftest import trampoline  # noqa: F401
from tests.backend.ort.support import open_session
from tests.backend.test_loops import RECURRENT, recurrent_feeds
from tests.decoders import SHARED, SIZE, Decoder, Stepper
from tests.harness import Model, assert_close, floats
from tests.text_models import Text

PROGRAM = """
import sys, numpy, gpufsa
session = gpufsa.InferenceSession(sys.argv[1])
feeds = gpufsa.read_inputs(sys.argv[1], shapes={"rows": (5,)})
numpy.savez(sys.argv[2], y=session.run(None, feeds)[0], **feeds)
unwanted = {"onnx", "onnx_ir", "sympy", "jinja2", "gpufsa.workloads.compiler"}
print(session.startup.cache_hit, *unwanted.intersection(sys.modules))
"""


def start(path, result):
    return subprocess.Popen([sys.executable, "-c", PROGRAM, path, result], stdout=subprocess.PIPE, text=True)


def check_saved(model, result):
    saved = np.load(result)
    assert_close([saved["y"]], model.expected({"x0": saved["x0"]}))


def forbid_loading(monkeypatch):
    monkeypatch.setattr(loader, "load", None)
    monkeypatch.setattr(compiler, "make_plan", None)


def test_processes_share_a_cache_and_the_next_imports_no_planner(dense, path, tmp_path):
    results = [tmp_path / f"{number}.npz" for number in range(4)]
    for process in [start(path, result) for result in results[:3]]:
        process.communicate()
    assert start(path, results[3]).communicate()[0] == "True\n"
    for result in results:
        check_saved(dense, result)


def test_a_cold_start_does_not_wait_for_sympy(path, tmp_path):
    imported = start(path, tmp_path / "result.npz").communicate()[0].split()
    assert sorted(imported) == ["False", "gpufsa.workloads.compiler", "jinja2", "onnx"]


def test_a_warm_session_describes_its_model_and_serves_other_sizes(dense, path, device, monkeypatch):
    cold = gpufsa.InferenceSession(path, device)
    cold.run(None, dense.feeds)
    assert (cold.startup.cache_hit, cold.startup.planned) == (False, 1)
    forbid_loading(monkeypatch)
    warm, feeds = gpufsa.InferenceSession(path, device), {"x0": floats(6, 32)}
    assert_close(warm.run(None, feeds), dense.expected(feeds))
    assert warm.startup.cache_hit
    assert warm.startup.phases_ms["plan"] == warm.startup.phases_ms["load"] == 0
    for method in ("get_inputs", "get_outputs", "get_modelmeta"):
        assert getattr(warm, method)() == getattr(cold, method)()
    with pytest.raises(gpufsa.InputError, match="has shape"):
        warm.run(None, {"x0": floats(6, 31)})


def test_a_warm_stream_plans_nothing_and_shares_no_program_with_run(tmp_path, monkeypatch):
    decoder, path = Decoder("GroupQueryAttention", layers=1), tmp_path / "decoder.onnx"
    onnx.save(decoder.proto(), path)
    past = {f"past_key_values.0.{part}": floats(1, SHARED, 4, SIZE) for part in ("key", "value")}
    whole = decoder.step([[1]], 5) | past
    for lengths in ((4, 1), (6, 1, 1, 1)):
        session = gpufsa.InferenceSession(path)
        stream, reference = session.stream(last_position=["logits"]), Stepper(decoder)
        for feeds in decoder.steps(*lengths):
            assert_close(stream.run(["logits"], feeds), [reference.run(feeds)[0][:, -1:]], atol=1e-4)
        assert_close(session.run(None, whole), decoder.expected(whole), atol=1e-4)
        forbid_loading(monkeypatch)
    assert session.startup.cache_hit


def test_a_size_that_no_program_serves_is_added_and_shares_the_weights(dense, path, folder):
    gpufsa.InferenceSession(path).run(None, dense.feeds)
    feeds = {"x0": floats(0, 32)}
    for expected in (False, True):
        session = gpufsa.InferenceSession(path)
        assert_close(session.run(None, feeds), dense.expected(feeds))
        assert session.startup.cache_hit is expected
    assert len(list(folder.glob("models-*/*/*.weights"))) == 1


def test_loops_and_shapes_that_depend_on_data_start_warm(monkeypatch):
    staged = Model()
    x = staged.input(floats(9))
    staged.add("Exp", staged.add("Compress", x, staged.add("Greater", x, np.float32(0))))
    models = [staged, Text(RECURRENT, weights={"w": floats(8, 8)}, **recurrent_feeds(5, 3))]
    for model in models:
        model.session().run(None, model.feeds)
    forbid_loading(monkeypatch)
    for model in models:
        session = model.session()
        assert_close(session.run(None, model.feeds), model.expected())
        assert session.startup.stored >= 2


def test_a_later_stage_is_planned_behind_a_stored_one():
    model = Model()
    x = model.input(floats(9))
    picked = model.add(
        "Compress", model.add("Mul", x, floats(9, seed=1)), model.add("Greater", x, np.float32(0))
    )
    model.add("Exp", picked)
    model.session().run(None, model.feeds)
    session, feeds = model.session(), {"x0": np.array([1, *[-1] * 8], np.float32)}
    assert_close(session.run(None, feeds), model.expected(feeds))
    assert session.startup.stored and session.startup.planned


def test_the_provider_plans_a_partition_once(dense, monkeypatch):
    open_session(dense).run(None, dense.feeds)
    with monkeypatch.context() as patched:
        patched.setattr(compiler, "make_plan", None)
        assert_close(open_session(dense).run(None, dense.feeds), dense.expected())
    dense.initializers[0].CopyFrom(onnx.numpy_helper.from_array(floats(32, 48, seed=1), "c0"))
    assert_close(open_session(dense).run(None, dense.feeds), dense.expected())


def test_weights_that_session_options_replace_are_part_of_the_key(dense, path):
    for seed, hit in ((1, False), (2, False), (1, True)):
        options, bias = (
            onnxruntime.SessionOptions(),
            onnxruntime.OrtValue.ortvalue_from_numpy(floats(48, seed=seed)),
        )
        options.add_initializer("c1", bias)
        session = gpufsa.InferenceSession(path, options)
        expected = np.maximum(floats(5, 32) @ floats(32, 48) + floats(48, seed=seed), 0)
        assert_close(session.run(None, dense.feeds), [expected])
        assert session.startup.cache_hit is hit


def test_a_warm_session_pickles(dense, path):
    gpufsa.InferenceSession(path).run(None, dense.feeds)
    twin = pickle.loads(pickle.dumps(gpufsa.InferenceSession(path)))
    assert_close(twin.run(None, dense.feeds), dense.expected())


def test_large_inputs_and_outputs_in_place_are_the_callers_own():
    model = Model()
    x = model.input(floats(600, 512))
    model.output(model.add("Neg", x))
    session = model.session()
    pinned = session.pinned_array((600, 512), np.float32)
    pinned[:] = floats(600, 512)
    name = session.get_outputs()[0].name
    first, twin = session.run([name, name], {"x0": pinned})
    pinned[:] = 0
    (second,) = session.run(None, {"x0": first})
    first[0] = 7
    assert_close([first[1:], twin, second], [-floats(600, 512)[1:], -floats(600, 512), floats(600, 512)])

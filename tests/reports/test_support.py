import dataclasses
import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import gpufsa
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from gpufsa.opencl.queue import Queue
from gpufsa.reports.summaries import support_facts, support_verdict
from gpufsa.reports.support import MESA_BYTES, PROCESS_BYTES
from tests.harness import Model, as_gpu, floats, launches
from tests.reports.models import DIGITS, ODD_NAME, chain, digits, mixed, oddly_named, refused


def saved_device(folder, **limits):
    other = {"default": False, "limits": {"name": "other"}}
    listing = {
        "format": "gpufsa.devices",
        "version": 1,
        "devices": [other, {"default": True, "limits": limits}],
    }
    (folder / "board.json").write_text(json.dumps(listing))
    return folder / "board.json"


def test_groups_are_what_a_run_launches():
    report = gpufsa.support_report(DIGITS, shapes={"batch": 4})
    kernels = launches(gpufsa.InferenceSession(DIGITS, fallback=False), digits(4))
    assert [g.layers for g in report.groups] == [[layer.name for layer in k.layers] for k in kernels]
    assert report.ok and (report.device_partitions, report.fallback_partitions) == (1, 0)
    residual = next(group for group in report.groups if "Add" in group.ops)
    assert residual.ops == ["Conv", "Add", "Relu"] and residual.reads == [residual.index - 1]


def test_compiles_nothing():
    device = Device(open_device().cl)
    assert gpufsa.support_report(DIGITS, device).groups
    assert device.builds == 0


@pytest.mark.parametrize("vendor", ["Mesa/X.org", "The pocl project"])
def test_the_peak_counts_mesa_where_it_is_installed(monkeypatch, tmp_path, vendor):
    model, device = Model(), as_gpu(shared_memory=True)
    model.add("Relu", model.input(floats(8)))
    board = saved_device(tmp_path, shared_memory=True)
    platform = SimpleNamespace(vendor=vendor, get_devices=lambda: [device.cl])
    monkeypatch.setattr("pyopencl.get_platforms", lambda: [platform])
    here, there = (gpufsa.support_report(model.proto(), where).memory for where in (device, board))
    assert there.peak - there.total == PROCESS_BYTES
    assert here.peak - here.total == PROCESS_BYTES + MESA_BYTES * ("Mesa" in vendor)


def test_flops_and_memory_follow_the_shape():
    model = Model()
    model.add("MatMul", model.input(floats(2, 32), ["batch", 32]), floats(32, 64))
    for shapes, batch in [(None, 1), ({"batch": 10}, 10), ({"x0": (7, 32)}, 7)]:
        report = gpufsa.support_report(model.proto(), shapes=shapes)
        assert report.shapes == {"x0": (batch, 32)}
        assert report.device_flops == 2 * batch * 32 * 64
        assert report.memory.inputs_and_outputs == 4 * batch * (32 + 64)
        assert report.memory.constants == 4 * 32 * 64


def test_a_refused_layer_splits_the_model():
    report = gpufsa.support_report(mixed().proto())
    assert not report.ok and report.supported_layers == 3
    assert [layer.placement for layer in report.layers] == ["device", "device", "fallback", "device"]
    assert (report.device_partitions, report.fallback_partitions) == (2, 1)
    assert report.fallback_flops == 16
    assert "onnxruntime reads it" in report.layers[1].fusion_stop


def test_refusals_are_grouped_by_cause(tmp_path):
    model = Model()
    refused(model, refused(model, model.input(floats(2, 3))))
    model.add("Exp", model.input(floats(3, dtype=np.float64)))
    unknown, wide = gpufsa.support_report(model.proto(), saved_device(tmp_path, fp64=False)).refusals
    assert unknown.layers == ["Binarizer0", "Binarizer1"] and "standard operators" in unknown.way_out
    assert wide.ops == ["Exp"] and "float64" in wide.reason and "float32" in wide.way_out


def test_layers_that_get_strings_from_onnxruntime_are_refused_too():
    model = Model()
    x = model.input(np.array(["a b"], object))
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    model.add("Transpose", model.add("Tokenizer", x, domain="com.microsoft", **settings))
    assert [layer.supported for layer in gpufsa.support_report(model.proto()).layers] == [False, False]


def test_a_malformed_layer_is_told_apart():
    model = Model()
    model.add("Add", model.input(floats(2, 3)), floats(2, 4))
    (refusal,) = gpufsa.support_report(model.proto()).refusals
    assert refusal.malformed and "broadcast" in refusal.reason


def test_without_fusion_each_layer_says_so():
    report = gpufsa.support_report(chain(["Relu", "Neg"]).proto(), fusion=False)
    assert [layer.groups for layer in report.layers] == [[0], [1]]
    assert [layer.fusion_stop for layer in report.layers] == ["fusion is turned off", "it is an output"]


def test_saved_devices_stand_in(tmp_path):
    listing = gpufsa.list_devices()
    (tmp_path / "here.json").write_text(listing.to_json())
    there, here = gpufsa.support_report(DIGITS, str(tmp_path / "here.json")), gpufsa.support_report(DIGITS)
    assert (there.device, there.layers) == (here.device, here.layers)


def test_a_stand_in_may_know_other_fields_and_be_too_small(tmp_path):
    board = saved_device(tmp_path, name="Mali", memory=1 << 16, max_allocation=1 << 12, added_later=1)
    report = gpufsa.support_report(DIGITS, board, shapes={"batch": 8})
    assert report.device == "Mali"
    assert ["65,536" in report.warnings[0], "4,096" in report.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not what"),
        ("[]", "not what"),
        ('{"format": "gpufsa.run", "version": 1}', "gpufsa.run"),
        ('{"format": "gpufsa.devices", "version": 99}', "upgrade"),
        ('{"format": "gpufsa.devices", "version": 1, "devices": []}', "no device"),
        ('{"format": "gpufsa.devices", "version": 1, "devices": [{"limits": {"memory": "1"}}]}', "memory"),
        ('{"format": "gpufsa.devices", "version": 1, "devices": [{"limits": {"vector_width": 0}}]}', "width"),
    ],
)
def test_a_bad_stand_in_is_named(tmp_path, text, cause):
    (tmp_path / "board.json").write_text(text)
    with pytest.raises(gpufsa.InputError, match=cause):
        gpufsa.support_report(DIGITS, tmp_path / "board.json")


def test_json_is_versioned_and_whole():
    report = gpufsa.support_report(mixed().proto())
    saved = json.loads(report.to_json())
    assert (saved["format"], saved["version"]) == ("gpufsa.support", 1)
    assert saved["layers"] == [dataclasses.asdict(layer) for layer in report.layers]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_reads_the_graph_and_names_stay_text():
    def drawn(model):
        source = gpufsa.to_dot(gpufsa.support_report(model.proto()))
        return json.loads(subprocess.check_output(["dot", "-Tjson"], input=source, text=True, timeout=60))

    graph = drawn(mixed())
    assert [len(o["nodes"]) for o in graph["objects"] if "nodes" in o] == [2, 1] and len(graph["edges"]) == 3
    texts = [step.get("text") for o in drawn(oddly_named())["objects"] for step in o["_ldraw_"]]
    assert ODD_NAME.replace("\x1b", "\\x1b").replace("\n", "\\n") + "Relu" in texts


def test_crossings_count_what_a_run_copies(monkeypatch):
    """The first partition reads the model's input. The last two read one tensor, and one gives an output."""
    model = Model()
    first = model.add("MatMul", refused(model, model.input(floats(2, 8), ["batch", 8])), floats(8, 16))
    second = model.add("MatMul", refused(model, first), floats(16, 16))
    model.add("FeatureVectorizer", first, second, domain="ai.onnx.ml", inputdimensions=[16, 16])
    report = gpufsa.support_report(model.proto(), shapes={"batch": 2})
    listed = [(crossing.to, crossing.bytes) for crossing in report.crossings]
    assert listed == [("device", 64), ("onnxruntime", 128), ("device", 128), ("onnxruntime", 256)]
    assert support_verdict(report).endswith("each run has 4 crossings and copies 576 B.")
    assert support_facts(report)[0][0] == "crossings" and "largest crossings" in gpufsa.to_html(report)

    with pytest.warns(match="onnxruntime"):
        session = model.session(fallback=True)
    copied, borrow, download = [], Queue.borrow, Queue.download
    monkeypatch.setattr(Queue, "borrow", lambda q, x: copied.append(("device", x.nbytes)) or borrow(q, x))
    monkeypatch.setattr(
        Queue, "download", lambda q, x: copied.append(("onnxruntime", x.nbytes)) or download(q, x)
    )
    session.run(None, model.feeds)
    assert copied == [*listed[:3], ("onnxruntime", 128), ("onnxruntime", 128)]


def test_a_model_that_runs_wholly_on_one_side_has_no_crossings():
    alone = Model()
    refused(alone, alone.input(floats(2, 3)))
    for model in (alone.proto(), DIGITS):
        report = gpufsa.support_report(model)
        assert (report.crossings, report.crossing_bytes) == ([], 0) and "cross" not in support_verdict(report)

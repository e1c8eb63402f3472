import itertools
import json

import numpy as np
import pytest

import gpufsa
from gpufsa.opencl.discovery import open_device
from tests.harness import Model, floats
from tests.reports.models import DIGITS, digits, mixed


@pytest.fixture(scope="module")
def report():
    return gpufsa.profile(DIGITS, digits(4), runs=3)


def test_kernels_have_their_layers_and_counts(report):
    block = next(kernel for kernel in report.kernels if "/Add" in kernel.layers)
    assert block.flops == 2 * (4 * 16 * 8 * 8) * (16 * 3 * 3)
    assert block.bytes >= 4 * (2 * 4 * 16 * 8 * 8 + 16 * 16 * 3 * 3)
    assert block.gflops_per_s == pytest.approx(block.flops / block.ms / 1e6)
    assert (report.upload_bytes, report.download_bytes) == (4 * 64 * 4, 4 * 10 * 4)
    assert report.kernel_ms == pytest.approx(sum(kernel.ms for kernel in report.kernels))


def test_the_trace_has_one_span_a_kernel_in_order(report):
    spans = [e for e in json.loads(report.to_trace())["traceEvents"] if e["ph"] == "X" and e["tid"] == 2]
    assert [span["args"]["layers"] for span in spans] == [kernel.layers for kernel in report.kernels]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(spans))


def test_a_dumped_kernel_builds_alone(report):
    name = next(kernel.kernel for kernel in report.kernels if "Sigmoid" in kernel.ops)
    assert "// Sigmoid '/Sigmoid'" in report.sources[name]
    assert open_device().build(report.sources[name]).kernel_names == name
    assert "sources" not in json.loads(report.to_json())


def test_a_gather_is_not_charged_for_its_whole_table():
    model = Model()
    model.add("Gather", floats(5000, 8), model.input(np.array([3, 4])))
    (kernel,) = gpufsa.profile(model.proto(), model.feeds, runs=1).kernels
    assert kernel.bytes < 1000


def test_kernels_on_both_sides_of_a_fallback_are_timed():
    with pytest.warns(match="onnxruntime"):
        report = gpufsa.profile(mixed().proto(), runs=1)
    assert [kernel.ops for kernel in report.kernels] == [["MatMul", "Relu"], ["Neg"]]


def test_bench_times_both_backends():
    report = gpufsa.bench(DIGITS, digits(4), runs=3)
    for timing in (report.gpufsa, report.onnxruntime):
        assert 0 < timing.min_ms <= timing.median_ms <= timing.p90_ms
    assert gpufsa.bench(DIGITS, digits(4), runs=1, reference=False).onnxruntime is None
    with pytest.raises(gpufsa.InputError, match="at least 1"):
        gpufsa.bench(DIGITS, runs=0)

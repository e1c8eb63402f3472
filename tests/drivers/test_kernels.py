"""Every portable template and schedule, within a small GPU's limits.

`make test-drivers` runs this folder on PoCL, under Oclgrind and on Mesa's rusticl.
"""

import itertools
import re
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

import gpufsa
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.kernels.codegen import writer
from gpufsa.workloads.kernels.families import FAMILIES
from tests.decoders import SHARED, SIZE, Decoder
from tests.drivers.cases import BY_PROFILE, CASES
from tests.graphs import RandomGraph
from tests.harness import Model, as_gpu, assert_close, floats, launches
from tests.reports.models import DIGITS, digits

SMALL = {"local_bytes": 16 << 10, "max_parameter_bytes": 1024, "max_allocation": 128 << 20, "fp64": False}
TARGETS = {
    "64 work-items": SMALL | {"max_work_group": 64, "compute_units": 2},
    "256 work-items": SMALL | {"compute_units": 8},
    "64 KB local": {"compute_units": 8, "local_bytes": 64 << 10},
    "CPU": {"kind": "cpu", "vector_width": 8, "compute_units": 2},
}


# Cases that are too slow to simulate with every schedule of a GPU.
FOR_CPUS = {"winograd", "thin_convolution", "narrow_groups"}


def run_checked(model, target, position=0, tolerance=1e-4, **options):
    """Run with the schedule at a position of each list. Returns the longest list's length."""
    room = min(TARGETS[target].get("local_bytes", 32 << 10), open_device().target.local_bytes)
    device, lengths = as_gpu(**TARGETS[target] | {"local_bytes": room}), [1]
    session = model.session(device=device, **options)

    def choose(work, schedules):
        lengths.append(len(schedules))
        return min(position, len(schedules) - 1)

    session._factory.options = replace(session._factory.options, chooser=choose)
    assert_close(session.run(None, model.feeds), model.expected(), tolerance, tolerance)
    for executable in session._factory.workspace.executables:
        for kernel, launch in zip(executable.program.launches, executable.kernels, strict=True):
            local = launch.kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device.cl)
            # NVIDIA's driver adds a few bytes of its own, and Mesa 22 counts every array twice.
            slack = device.target.local_bytes if "rusticl" in open_device().target.driver else 64
            assert local <= device.target.local_bytes + slack, kernel.name
            assert kernel.threads <= min(device.target.max_work_group, 256), kernel.name
            assert launch.kernel.num_args <= 128, kernel.name
            assert device.target.fp64 or "double" not in executable.program.sources[kernel.name], kernel.name
    return max(lengths)


@pytest.mark.parametrize("case", ["convolution", "attention", "integer_products", "reductions"])
def test_the_first_schedule_on_the_smallest_gpu(case):
    run_checked(CASES[case](), "64 work-items")


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "target"), [(c, t) for c in CASES for t in TARGETS if c not in FOR_CPUS or t == "CPU"]
)
def test_every_schedule(case, target):
    count = run_checked(CASES[case](), target)
    # The smaller targets have only schedules that the largest has too.
    for position in range(1, count) if target in ("64 KB local", "CPU") else ():
        run_checked(CASES[case](), target, position)


@pytest.mark.long
@pytest.mark.parametrize("kilobytes", [32, 48])
def test_winograd_on_gpus(kilobytes, monkeypatch):
    if open_device().target.local_bytes < kilobytes << 10:
        pytest.skip("needs more local memory")
    monkeypatch.setitem(TARGETS, "GPU", {"compute_units": 1, "local_bytes": kilobytes << 10})
    model = Model()
    x = model.add("Transpose", model.input(floats(1, 9, 12, 38)), perm=[0, 3, 1, 2])
    model.add("Relu", model.add("Conv", x, floats(63, 38, 3, 3) / 18, pads=[1] * 4))
    run_checked(model, "GPU")
    (kernel,) = launches(model.session(device=as_gpu(**TARGETS["GPU"])), model.feeds)
    assert kernel.schedule == f"winograd_gpu(rows=16, columns={ {32: 32, 48: 64}[kilobytes] }, depth=8)"


@pytest.mark.long
@pytest.mark.parametrize("target", ["256 work-items", "CPU"])
@pytest.mark.parametrize("case", ["convolution", "attention"])
def test_half_storage(case, target):
    run_checked(CASES[case](), target, tolerance=2e-2, precision="fp16")


@pytest.mark.long
def test_bytes_in_vectors_of_sixteen(watch, monkeypatch):
    if not watch.simulated and open_device().probed.vector_width < 16:
        pytest.skip("needs AVX-512 or Oclgrind")
    monkeypatch.setitem(TARGETS, "CPU", TARGETS["CPU"] | {"vector_width": 16})
    run_checked(CASES["integer_products"](), "CPU")


def test_widened_integers_compare_rightly_with_constants():
    """Mesa 22 miscompiles the plain conversion."""
    model = Model()
    x = model.input(np.int32([0, -1, 2, -5, 4]))
    model.add("Gather", model.input(floats(5, 3)), x)
    model.add("Less", model.add("Cast", x, to=7), np.int64(3))
    count = model.add("Size", model.input(floats(9), ["n"]))
    model.add("Less", model.add("Range", np.int64(0), count, np.int64(1)), np.int64(3))
    run_checked(model, "256 work-items")


def test_a_patch_pasted_at_a_dynamic_place():
    """As Mask R-CNN pastes its masks. PoCL 3.0 miscompiles a division in the ragged first vector."""
    model = Model()
    patch, above = model.input(floats(1, 6, 13), [1, "h", "w"]), model.input(floats(1, 3, 13), [1, "y", "w"])
    left, earlier = model.input(floats(1, 9, 10), [1, "H", "x"]), model.input(floats(1, 9, 23), [1, "H", "W"])
    left, above = (model.add("ConstantOfShape", model.add("Shape", x)) for x in (left, above))
    pasted = model.add("Concat", left, model.add("Concat", above, patch, axis=1), axis=2)
    model.add("Concat", earlier, pasted, axis=0)
    run_checked(model, "CPU")


@pytest.mark.filterwarnings("ignore:.*ends loops")
def test_a_large_batch_within_the_devices_own_limits(watch):
    """A CPU schedule gives one work-item more steps here than llvmpipe will take."""
    if watch.simulated:
        pytest.skip("too large to simulate")
    assert gpufsa.compare(DIGITS, digits(360), fallback=False).ok


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 108))
def test_random_graphs(seed):
    run_checked(RandomGraph(seed, dynamic=seed % 8 < 4), list(TARGETS)[seed % 4], tolerance=1e-3)


def padded_token():
    """A decoder, and the feeds of a token whose rows go to different places in their caches."""
    decoder = Decoder("GroupQueryAttention", layers=1)
    past = {f"past_key_values.0.{part}": floats(2, SHARED, 5, SIZE) for part in ("key", "value")}
    return decoder, decoder.step([[3], [4]], [[1] * 6, [1, 1, 0, 0, 0, 1]]) | past


@pytest.mark.parametrize("target", ["64 work-items", "CPU"])
def test_appending_in_place(target):
    decoder, feeds = padded_token()
    stream = decoder.session(device=as_gpu(**TARGETS[target])).stream()
    assert_close(stream.run(["logits"], feeds), decoder.expected(feeds)[:1], 1e-4, 1e-4)


def test_the_cases_use_every_portable_family(monkeypatch):
    """A new family needs a case. Nothing is built here."""
    used = set()

    class Planned(Exception):
        pass

    def stop(program, *_):
        used.update(kernel.schedule.split("(")[0] for launch in program.launches for kernel in launch.kernels)
        raise Planned

    monkeypatch.setattr("gpufsa.backend.stages.runner.build_ahead", stop)
    for build, target, end in itertools.product(CASES.values(), ("64 KB local", "CPU"), (0, -1)):
        model = build()
        session = model.session(device=as_gpu(**TARGETS[target], can_wait=True))
        session._factory.options = replace(
            session._factory.options, chooser=lambda _, s, end=end: end % len(s)
        )
        with pytest.raises(Planned):
            session.run(None, model.feeds)
    decoder, feeds = padded_token()
    with pytest.raises(Planned):
        decoder.session().stream().run(None, feeds)
    portable = {family.name for family in FAMILIES if not re.search("mma|_warps|_vnni", family.name)}
    assert portable <= {*used, *BY_PROFILE}


def planted(monkeypatch, statement):
    """Run a Neg whose kernel starts with a faulty statement, where `y` is the output."""
    model, render = Model(), writer.KernelWriter.render

    def faulty(self):
        source = render(self)
        return replace(source, body=f"{{ global float *y = output0; {statement} }}\n{source.body}")

    monkeypatch.setattr(writer.KernelWriter, "render", faulty)
    model.add("Neg", model.input(floats(16)))
    device = as_gpu()
    launches(gpufsa.InferenceSession(model.proto(), type(device)(device.cl, device.target)), model.feeds)


def test_a_planted_overrun_is_caught(monkeypatch, watch):
    planted(monkeypatch, "if (get_global_id(0) == 0) y[16] = 1;")
    assert "Invalid write" in "".join(watch.faults())


def test_a_planted_race_is_caught(monkeypatch, watch):
    if not watch.simulated:
        pytest.skip("only Oclgrind sees races")
    planted(monkeypatch, "y[0] = get_global_id(0);")
    assert "data race" in "".join(watch.faults())

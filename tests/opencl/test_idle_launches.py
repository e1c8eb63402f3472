"""Other processes that compile for this one, through PoCL's cache."""

import contextlib
import os
import secrets
import subprocess
import sys
import time

import onnx
import pyopencl as cl
import pytest

import gpufsa
from gpufsa.opencl import pocl_cache
from gpufsa.opencl.discovery import working_device
from gpufsa.opencl.idle_launches import Assistants, IdleLaunch
from tests.graphs import encoder


@pytest.fixture
def pocl():
    device = working_device()
    if not pocl_cache.is_shared(device.cl) or device.target.compute_units < 2:
        pytest.skip("needs PoCL with several cores")
    return device


def new_jobs(device, count):
    names = [f"idle_{secrets.token_hex(8)}" for _ in range(count)]
    text = "kernel void {}(global int *x, int a, long b) {{ if (x) *x = a + b; }}"
    program = device.build("\n".join(map(text.format, names)))
    return [(IdleLaunch(name, ["", "int32", "int64"], 1), program) for name in names]


def is_compiled(launch):
    return any(pocl_cache.folder().glob(f"*/*/{launch.name}/*/*.so"))


def test_what_another_process_takes_is_in_the_cache_afterwards(pocl):
    jobs, here = new_jobs(pocl, 3), []

    def dawdle(launch):
        here.append(launch)
        for _ in range(600):
            if all(is_compiled(other) for other, _ in jobs if other is not launch):
                return
            time.sleep(0.1)

    with contextlib.closing(Assistants(pocl, 1)) as assistants:
        assistants.share(jobs, dawdle)
    assert len(here) == 1
    assert [is_compiled(launch) for launch, _ in jobs] == [launch not in here for launch, _ in jobs]


@pytest.mark.parametrize("script", [None, "echo; read job; exit 3"], ids=["missing", "failing"])
def test_a_process_that_fails_is_reported(pocl, tmp_path, monkeypatch, script):
    python, ended = tmp_path / "python", tmp_path / "ended"
    if script:
        python.write_text(f"#!/bin/sh\ntrap ': > {ended}' EXIT\n{script}\n")
        python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    jobs, queue = new_jobs(pocl, 3), cl.CommandQueue(pocl.context)

    def run(launch):
        for _ in range(600 if script else 0):
            time.sleep(0 if ended.exists() else 0.1)
        launch.run(jobs[0][1], queue)

    words = "ended with status 3" if script else "could not be started"
    with pytest.warns(UserWarning, match=words), contextlib.closing(Assistants(pocl, 1)) as assistants:
        assistants.share(jobs, run)
    assert sum(is_compiled(launch) for launch, _ in jobs) == (2 if script else 3)


@pytest.mark.filterwarnings("error")
def test_a_frozen_application_does_all_jobs_itself(pocl, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/app/missing")
    jobs, here = new_jobs(pocl, 2), []
    with contextlib.closing(Assistants(pocl, 1)) as assistants:
        assistants.share(jobs, here.append)
    assert here == [launch for launch, _ in jobs]


START = """
import sys, numpy, gpufsa
from gpufsa.opencl.idle_launches import Assistants
shared, share = [], Assistants.share
Assistants.share = lambda self, jobs, here: (shared.extend(jobs), share(self, jobs, here))
for _ in range(2):
    session = gpufsa.InferenceSession(sys.argv[1])
    session.run(None, {"x0": numpy.arange(40)})
    assert session.startup.cache_hit
print(len(shared))
"""


@pytest.mark.parametrize("with_binaries", [False, True])
def test_a_stored_plan_is_shared_out_only_while_it_needs_compiling(pocl, tmp_path, with_binaries):
    if not pocl.target.can_wait:
        pytest.skip("needs chains of threads")
    model, path = encoder(3), tmp_path / "model.onnx"
    onnx.save(model.proto(), path)
    if with_binaries:
        gpufsa.compile_model(path, model.feeds)
    else:
        gpufsa.InferenceSession(path).run(None, model.feeds)
    settings = os.environ | {"POCL_CACHE_DIR": str(tmp_path / "empty")}
    jobs = [int(subprocess.check_output([sys.executable, "-c", START, path], env=settings)) for _ in range(2)]
    assert jobs == [0 if with_binaries else 1, 0]

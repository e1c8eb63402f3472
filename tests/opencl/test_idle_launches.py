"""Other processes that compile for this one, through PoCL's cache."""

import contextlib
import secrets
import sys
import time

import pyopencl as cl
import pytest

from gpufsa.opencl import pocl_cache
from gpufsa.opencl.discovery import working_device
from gpufsa.opencl.idle_launches import Assistants, IdleLaunch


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

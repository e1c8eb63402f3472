import json
import os
import subprocess
import sys

import pytest

from gpufsa.opencl.discovery import all_devices, open_device

REPORT = """
import json, os, sys
os.sched_setaffinity(0, json.loads(sys.argv[1]))
from gpufsa.opencl.discovery import all_devices, open_device
waits = any(open_device(device).target.can_wait for device in all_devices())
cpus = [sorted(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")]
print(json.dumps({"waits": waits, "cpus": cpus, "setting": os.environ.get("POCL_AFFINITY")}))
"""
EVERY = list(range(os.cpu_count()))


def started(cpus, **settings):
    if len(EVERY) < 2 or not any(open_device(device).target.can_wait for device in all_devices()):
        pytest.skip("needs PoCL on x86-64 Linux with several CPUs")
    if os.sched_getaffinity(0) != set(EVERY):
        pytest.skip("needs all of the machine's CPUs")
    command = [sys.executable, "-c", REPORT, json.dumps(cpus)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def test_each_thread_gets_a_cpu_and_children_inherit_nothing():
    report = started(EVERY)
    assert all([cpu] in report["cpus"] for cpu in EVERY) and report["cpus"][0] == EVERY
    assert report["waits"] and report["setting"] is None


@pytest.mark.parametrize("settings", [{"POCL_AFFINITY": "0"}, {"POCL_MAX_PTHREAD_COUNT": "1"}])
def test_a_user_who_sets_pocl_up_is_left_alone(settings):
    report = started(EVERY, **settings)
    assert all(cpus == EVERY for cpus in report["cpus"])
    assert report["setting"] == settings.get("POCL_AFFINITY")


def test_a_process_with_fewer_cpus_keeps_to_them_and_does_not_spin():
    report = started([1])
    assert all(cpus == [1] for cpus in report["cpus"]) and not report["waits"]

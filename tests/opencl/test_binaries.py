"""The program cache, turned on whether or not the test device's driver has its own."""

import hashlib

import pytest

from gpufsa.opencl import binaries
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Probes the device as a new process would, and says whether that compiled from source."""
    monkeypatch.setenv("GPUFSA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(binaries, "is_needed", lambda device: True)

    def probe():
        device, sources = Device(open_device().cl), []
        device._compile = lambda *arguments: sources.append(0) or Device._compile(device, *arguments)
        device._probe()
        return bool(sources)

    return probe


def entries(tmp_path):
    return list((tmp_path / "cache").glob("*/*"))


def test_a_second_process_loads_what_the_first_built(compiles):
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?!" + b[101:]])
def test_a_damaged_entry_costs_one_rebuild(compiles, tmp_path, damage):
    compiles()
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_binary_that_the_driver_refuses_costs_one_rebuild(compiles, tmp_path):
    compiles()
    entries(tmp_path)[0].write_bytes(hashlib.sha256(b"foreign " * 20).digest() + b"foreign " * 20)
    assert [compiles(), compiles()] == [True, False]


def test_a_new_driver_builds_anew_and_old_entries_give_way(compiles, tmp_path, monkeypatch):
    compiles()
    (old,) = entries(tmp_path)
    monkeypatch.setattr(binaries, "identity", lambda device: ["upgraded"])
    monkeypatch.setattr(binaries, "MAX_BYTES", old.stat().st_size * 3 // 2)
    assert [compiles(), compiles()] == [True, False]
    assert not old.exists()


def test_a_cache_that_cannot_be_written_is_done_without(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder belongs")
    assert [compiles(), compiles()] == [True, True]

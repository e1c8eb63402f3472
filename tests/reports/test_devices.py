import pytest

import gpufsa
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import working_device
from gpufsa.reports import devices


def causes(report):
    return "\n".join(f"{problem.cause} {problem.way_out}" for problem in report.problems)


@pytest.fixture(autouse=True)
def loaded_drivers():
    """The ICD loader reads its settings once, which must be before a test changes them."""
    working_device()


def test_the_default_is_the_device_that_sessions_use():
    report = gpufsa.list_devices()
    (default,) = (device for device in report.devices if device.default)
    assert report.ok and default.usable and default.limits == working_device().probed


def test_a_driver_that_does_not_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "gone.icd").write_text(f"{tmp_path}/libgone.so\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    assert "gone.icd names does not load" in causes(gpufsa.list_devices())


def test_with_no_device_it_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "card0/device").mkdir(parents=True)
    (tmp_path / "card0/device/vendor").write_text("0x8086\n")
    monkeypatch.setattr(devices, "_DRM", tmp_path)
    monkeypatch.setattr(devices, "all_devices", list)
    report = gpufsa.list_devices()
    assert not report.ok and "intel-opencl-icd" in causes(report) and "pocl" in causes(report)


def test_a_device_that_fails_its_test_kernel_is_not_the_default(monkeypatch):
    class Broken(Device):
        @property
        def probed(self):
            raise gpufsa.DeviceError("no compiler")

    monkeypatch.setattr(devices, "open_device", Broken)
    report = gpufsa.list_devices()
    assert not report.ok and "no compiler" in causes(report)
    assert report.devices and not any(device.usable or device.default for device in report.devices)


def test_a_setting_that_matches_nothing_is_named(monkeypatch):
    monkeypatch.setenv("GPUFSA_DEVICE", "abacus")
    report = gpufsa.list_devices()
    assert not report.ok and "unset GPUFSA_DEVICE" in causes(report)

"""Finding OpenCL devices and choosing one."""

from __future__ import annotations

import functools
import os
from typing import Any

import pyopencl as cl

from gpufsa.core.errors import DeviceError
from gpufsa.opencl.device import Device, kind_of

INSTALL_ADVICE = (
    "Install your GPU vendor's OpenCL driver, or PoCL to run on the CPU:"
    " 'pip install pocl-binary-distribution' (Linux x86-64), Debian's pocl-opencl-icd,"
    " or conda-forge's pocl."
)


def all_devices() -> list[Any]:
    """Every pyopencl device, in the order that device indices refer to."""
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:
            continue  # Mesa installs platforms that have no device.
    return found


def _merit(device: Any) -> tuple[bool, bool, int]:
    on_gpu = kind_of(device) == "gpu"
    return on_gpu, on_gpu and not device.host_unified_memory, device.max_compute_units


@functools.cache
def _opened(device: Any) -> Device:
    return Device(device)


def candidates(choice: Any = None) -> list[Any]:
    """The devices that fit a choice, best first."""
    if isinstance(choice, cl.Device):
        return [choice]
    devices = all_devices()
    if not devices:
        raise DeviceError(f"No OpenCL device was found. {INSTALL_ADVICE}")
    text = str(os.environ.get("GPUFSA_DEVICE", "") if choice is None else choice).strip().lower()
    if text.isdecimal():
        fitting = devices[int(text) : int(text) + 1]
    elif text in ("gpu", "cpu"):
        fitting = [d for d in devices if kind_of(d) == text]
    else:
        fitting = [d for d in devices if text in f"{d.name} {d.platform.name}".lower()]
    if not fitting:
        listed = "; ".join(f"{i}: {d.name.strip()} ({kind_of(d)})" for i, d in enumerate(devices))
        raise DeviceError(f"No OpenCL device matches {text!r}. There are: {listed}.")
    return sorted(fitting, key=_merit, reverse=True)


def open_device(choice: Any = None) -> Device:
    """The device for "gpu", "cpu", an index, part of a name or a pyopencl device.

    With no choice it is GPUFSA_DEVICE, or else the best. Each device is opened once.
    """
    return choice if isinstance(choice, Device) else _opened(candidates(choice)[0])

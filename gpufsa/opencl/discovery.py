"""Finding OpenCL devices and choosing one."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from typing import Any

import pyopencl as cl

from gpufsa.core.errors import DeviceError
from gpufsa.opencl import pocl_cache, pocl_compiler, pocl_threads
from gpufsa.opencl.access import claim_driver
from gpufsa.opencl.device import Device, caveat, kind_of
from gpufsa.opencl.host_state import environment, signal_handlers_kept

INSTALL_ADVICE = (
    "Install your GPU vendor's OpenCL driver, or PoCL to run on the CPU:"
    " 'pip install pocl-binary-distribution' (Linux x86-64), Debian's pocl-opencl-icd,"
    " or conda-forge's pocl."
)
_devices: dict[Any, Device] = {}
_starting = threading.Lock()


def all_devices() -> list[Any]:
    """Every pyopencl device, in the order that device indices refer to."""
    claim_driver()
    with _starting:
        _start_drivers()
    return _listed()


@functools.cache
def _start_drivers() -> None:
    """Drivers start when their devices are first listed."""
    with environment(**pocl_threads.settings(), **pocl_cache.settings()), signal_handlers_kept():
        _listed()


def _listed() -> list[Any]:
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


def has_mesa() -> bool:
    """Whether Mesa's drivers are installed, even if they offer no device."""
    return bool(all_devices()) and any("Mesa" in platform.vendor for platform in cl.get_platforms())


def _merit(device: Any, rivals: list[Any]) -> tuple[int, ...]:
    on_gpu = kind_of(device) == "gpu"
    discrete = on_gpu and not device.host_unified_memory
    rasteriser = "llvmpipe" in device.name
    outdated = any(pocl_compiler.supersedes(rival, device) for rival in rivals)
    return on_gpu, discrete, not rasteriser, not outdated, device.max_compute_units


def _opened(device: Any) -> Device:
    return _devices.get(device) or _devices.setdefault(device, Device(device))


def candidates(choice: Any = None) -> list[Any]:
    """The devices that fit a choice, best first."""
    if isinstance(choice, cl.Device):
        return [choice]
    devices = all_devices()
    if not devices:
        pocl_cache.check_folder()  # Without one, PoCL lists no device.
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
    return sorted(fitting, key=lambda device: _merit(device, fitting), reverse=True)


def open_device(choice: Any = None) -> Device:
    """The device for "gpu", "cpu", an index, part of a name or a pyopencl device.

    With no choice it is GPUFSA_DEVICE, or else the best. Each device is opened once.
    Nothing is built, so the device may yet turn out not to work.
    """
    return choice if isinstance(choice, Device) else _opened(candidates(choice)[0])


def working_device(choice: Any = None) -> Device:
    """Like `open_device`, but passes over devices that cannot run a test kernel, with a warning."""
    claim_driver()
    problems: list[str] = []
    for device in [choice] if isinstance(choice, Device) else map(_opened, candidates(choice)):
        try:
            name = device.probed.name
        except DeviceError as error:
            problems.append(str(error).strip())
            continue
        if problems:
            warnings.warn("\n  ".join([f"Using {name}, because:", *problems]), stacklevel=2)
        if doubt := caveat(device.probed):
            warnings.warn(f"{doubt} Check the model with 'gpufsa compare'.", stacklevel=2)
        return device
    raise DeviceError("\n  ".join(["No usable OpenCL device was found:", *problems]) + f"\n{INSTALL_ADVICE}")

"""An opened device: its context, its limits and the programs built for it."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyopencl as cl

from gpufsa.core.errors import BuildError
from gpufsa.core.target import Target

MAX_CACHED_KERNELS = 4096
_WIDE_VECTOR_PROBE = """
#if defined(__AVX2__) && !defined(__AVX512F__)
kernel void no(void) {}
#else
kernel void yes(void) {}
#endif
"""
_PTX_PROBE = """
kernel void yes(global uint *x) { uint i; asm volatile("mov.u32 %0, %%laneid;" : "=r"(i)); *x = i; }
"""


def kind_of(device: Any) -> str:
    return (
        "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"
    )


def target_of(device: Any) -> Target:
    """A device's limits. Asking builds nothing."""
    nvidia = "cl_nv_device_attribute_query" in device.extensions
    return Target(
        name=device.name.strip(),
        driver=f"{device.platform.name} {device.driver_version}",
        kind=kind_of(device),
        compute_units=device.max_compute_units,
        vector_width=max(device.native_vector_width_float, 4),
        max_work_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        dedicated_local=device.local_mem_type == cl.device_local_mem_type.LOCAL,
        max_parameter_bytes=device.max_parameter_size,
        max_allocation=device.max_mem_alloc_size,
        memory=device.global_mem_size,
        fp64="cl_khr_fp64" in device.extensions,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        ptx=device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv if nvidia else 0,
    )


class Device:
    """A pyopencl device with a context. Give a `target` to budget from other limits than its own."""

    def __init__(self, device: Any, target: Target | None = None) -> None:
        self.cl = device
        self.target = target or target_of(device)
        self.builds = 0
        self._programs: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def context(self) -> Any:
        return cl.Context([self.cl])

    @cached_property
    def probed(self) -> Target:
        """The target, less what the compiler turns out not to offer. This may build a program."""
        target = self.target
        # An LLVM older than the CPU compiles for AVX2 while the device reports 16 lanes, and
        # its built-in functions then crash on vectors of that width.
        if target.is_cpu and target.vector_width > 8 and not self._compiles(_WIDE_VECTOR_PROBE):
            target = replace(target, vector_width=8)
        if target.ptx and not self._compiles(_PTX_PROBE):
            target = replace(target, ptx=0)
        return target

    def _compiles(self, source: str) -> bool:
        try:
            return "yes" in self.build(source).kernel_names
        except BuildError:
            return False

    def programs(self, sources: Mapping[str, str], helpers: Mapping[str, str]) -> dict[str, Any]:
        """The program that holds each kernel. Those not built before are built together.

        A kernel's name must stand for its source. `helpers` go in front, in their order.
        """
        with self._lock:
            found = {name: self._programs[name] for name in sources if name in self._programs}
            if missing := [name for name in sources if name not in found]:
                text = "\n".join([*helpers.values(), *(sources[name] for name in missing)])
                found.update(dict.fromkeys(missing, self.build(text)))
            for name, program in found.items():
                self._programs[name] = program
                self._programs.move_to_end(name)
            while len(self._programs) > MAX_CACHED_KERNELS:
                self._programs.popitem(last=False)
            return found

    def build(self, source: str) -> Any:
        options = ["-cl-std=CL1.2", "-w"]
        if self.target.exact_division:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self.builds += 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                # cache_dir=False: pyopencl's own cache is not safe against killed writers.
                return cl.Program(self.context, source).build(options, cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            raise BuildError(f"{self.target.name} could not build a kernel: {error}") from error

"""An opened device: its context, its limits and the programs built for it."""

from __future__ import annotations

import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from gpufsa.core.errors import BuildError, DeviceError
from gpufsa.core.target import Target
from gpufsa.opencl import (
    binaries,
    cache_folders,
    driver_notes,
    entry_points,
    features,
    hopper,
    pocl_cache,
    pocl_compiler,
    pocl_threads,
    pocl_wheel,
)
from gpufsa.opencl.access import claim_driver, failure
from gpufsa.opencl.building import built
from gpufsa.opencl.host_memory import BUFFER_ALIGNMENT, aligned
from gpufsa.opencl.host_state import signal_handlers_kept

MAX_CACHED_KERNELS = 4096
_SPILL_MEM_SIZE_INTEL = 0x4109
_PROBE_STEPS = 70_000
# The words become: 1; whether the compiler stops at AVX2; the steps that a long loop really
# takes; 1 again, except with Mesa 22; and the lanes that it has VNNI for.
_PROBE = """
kernel void probe(global int *x) {
  x[0] = ((long)x[0] << 32) >> 34;
#if defined(__AVX2__) && !defined(__AVX512F__)
  x[1] = 1;
#endif
  int step = 0;
  for (uint odd = 1; step < x[2] && odd; ++step) odd = odd * 1664525u + 2;
  x[2] = step;
  x[3] = (long)x[3] < 5L;
#if defined(__AVX512VNNI__)
  x[4] = 16;
#elif defined(__AVXVNNI__)
  x[4] = 8;
#endif
}
"""
_PTX_PROBE = """
kernel void yes(global uint *x) { uint i; asm volatile("mov.u32 %0, %%laneid;" : "=r"(i)); *x = i; }
"""


def _writes_in_place(queue: Any, probe: Any) -> bool:
    """Whether the probe's result shows in the memory under its buffer, as little aligned as outputs are."""
    words = aligned(2 * BUFFER_ALIGNMENT, 2 * BUFFER_ALIGNMENT)[BUFFER_ALIGNMENT:].view(np.int32)[:5]
    words[:] = 4
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=words)
    probe.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, probe, (1,), (1,)).wait()
    return bool(words[0] == 1)


def kind_of(device: Any) -> str:
    return (
        "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"
    )


def target_of(device: Any) -> Target:
    """A device's limits. Asking builds nothing."""
    nvidia = "cl_nv_device_attribute_query" in device.extensions
    apple_silicon = device.platform.name == "Apple" and device.name.startswith("Apple")
    ptx = device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv if nvidia else 0
    target = Target(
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
        ptx=ptx,
        warp_groups=ptx == 90,
        can_wait=pocl_threads.can_wait(device),
        shared_memory=bool(device.host_unified_memory),
        # A CPU's private memory is its stack.
        reports_spills=kind_of(device) == "gpu",
        tick_nanoseconds=125 / 3 if apple_silicon else 1.0,
    )
    return features.claimed(device, target)


def caveat(target: Target) -> str:
    """Why a device that works cannot be trusted with every model, or nothing."""
    if not target.loop_limit:
        return ""
    return f"{target.name} ends loops after {target.loop_limit:,} steps, so very long sums can be wrong."


class Device:
    """A pyopencl device with a context. Give a `target` to budget from other limits than its own."""

    def __init__(self, device: Any, target: Target | None = None) -> None:
        self.cl = device
        self.target = target or target_of(device)
        self._own_limits = target is None
        self.builds = 0
        # Set this to a dictionary to collect the programs that only the driver's own cache holds.
        self.unsaved: dict[Path, Any] | None = None
        self._language = "1.2"
        self._programs: OrderedDict[str, Any] = OrderedDict()
        self._context: Any = None
        self._lock = threading.RLock()
        # OpenCL allows builds from several threads at once, but Oclgrind then crashes.
        serial = device.platform.name == "Oclgrind"
        self._building = threading.Semaphore(1 if serial else self.target.profile.parallel_builds)

    @property
    def context(self) -> Any:
        if self._context is None:
            claim_driver()
            with self._lock:
                pocl_wheel.prepare(self.cl)
                cache_folders.open_pyopencl_cache()
                with signal_handlers_kept():
                    self._context = self._context or cl.Context([self.cl])
        return self._context

    @cached_property
    def probed(self) -> Target:
        """The target, less what the compiler turns out not to offer.

        This runs a small kernel, and raises DeviceError if the device cannot.
        """
        stops_at_avx2, steps, sound_widening, vnni_lanes, scratch, coherent = self._probe()
        target = replace(
            self.target,
            sound_widening=bool(sound_widening),
            coherent=bool(coherent),
            # The probe needs few registers, so a driver that charges it anything counts more than spills.
            reports_spills=self.target.reports_spills and not scratch,
            avoided=(*self.target.avoided, *driver_notes.read(self.cl)["avoided"]),
        )
        # Mesa's llvmpipe does this, to survive shaders that never end.
        if steps < _PROBE_STEPS and self._own_limits:
            target = replace(target, loop_limit=steps)
        # An LLVM older than the CPU compiles for AVX2 while the device reports 16 lanes, and
        # its built-in functions then go wrong on vectors of 512 bits.
        if target.vector_width > 8 and stops_at_avx2:
            target = replace(target, vector_width=8, wide_built_ins=False)
        target = replace(target, vnni=vnni_lanes == target.vector_width)
        if target.warp_groups and not (target.ptx and self._compiles(hopper.PROBE)):
            target = replace(target, warp_groups=False)
        if target.ptx and not target.warp_groups and not self._compiles(_PTX_PROBE):
            target = replace(target, ptx=0)
        target = features.verified(self, target)
        self._language = target.language
        return target

    def avoid(self, families: Sequence[str]) -> None:
        """Have plans do without these kernel families and no others, in later processes too."""
        self.probed = replace(self.probed, avoided=tuple(families))
        driver_notes.write(self.cl, avoided=list(families))

    def scratch_bytes(self, kernel: Any) -> int:
        """The memory that the driver gives a built kernel for what does not fit in registers."""
        private = kernel.get_work_group_info(cl.kernel_work_group_info.PRIVATE_MEM_SIZE, self.cl)
        spilled = c_uint64()
        if "cl_intel_required_subgroup_size" in self.cl.extensions:
            # Intel's driver counts spills apart, under a question that pyopencl does not know.
            types = c_int32, c_void_p, c_void_p, c_uint32, c_size_t, c_void_p, c_void_p
            ask = entry_points.function("clGetKernelWorkGroupInfo", *types)
            ask(kernel.int_ptr, self.cl.int_ptr, _SPILL_MEM_SIZE_INTEL, 8, byref(spilled), None)
        return private + spilled.value

    def _probe(self) -> list[int]:
        name, words = self.target.name, np.array([4, 0, _PROBE_STEPS, 2, 0], np.int32)
        try:
            queue, kernel = cl.CommandQueue(self.context), cl.Kernel(self.build(_PROBE), "probe")
            buffer = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
            kernel.set_arg(0, buffer)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            cl.enqueue_copy(queue, words, buffer)
            coherent = self.target.kind == kind_of(self.cl) == "cpu" and _writes_in_place(queue, kernel)
        except cl.Error as error:
            raise failure(name, error) from error
        if words[0] != 1:
            raise DeviceError(f"{name} gives a wrong answer for a test kernel.")
        return [*map(int, words[1:]), self.scratch_bytes(kernel), coherent]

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
            with self._building:
                found.update(dict.fromkeys(missing, self.build(text)))
        with self._lock:
            for name, program in found.items():
                self._programs[name] = program
                self._programs.move_to_end(name)
            while len(self._programs) > MAX_CACHED_KERNELS:
                self._programs.popitem(last=False)
            return found

    def build(self, source: str) -> Any:
        return self.build_as(self._language, source)

    def build_as(self, language: str, source: str) -> Any:
        """Build a program as some version of OpenCL C."""
        options = [f"-cl-std=CL{language}", "-w", *pocl_compiler.options(self.cl)]
        # This only makes kernels faster, and NVIDIA's compiler does not know it.
        if language != "1.2" and "cl_nv_compiler_options" not in self.cl.extensions:
            options.append("-cl-uniform-work-group-size")
        if self.target.exact_division:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        # Clang defines a macro for every extension that it knows, whether or not the device has it.
        lacking = set(re.findall(r"\bcl_[a-z]+_\w+", source)) - set(self.cl.extensions.split())
        source = "".join(f"#undef {name}\n" for name in sorted(lacking)) + source
        source = pocl_compiler.preamble(self.cl, source) + source
        self.builds += 1
        entry = binaries.entry(self.cl, source, options)
        program = binaries.load(entry, self.context, options)
        if program is None:
            program = self._compile(source, options)
            if hopper.is_needed(source) or binaries.is_needed(self.cl):
                binaries.store(entry, program)
            elif self.unsaved is not None:
                self.unsaved[entry] = program
        return program

    def _compile(self, source: str, options: list[str]) -> Any:
        pocl_cache.prepare(self.cl, source)
        code = hopper.ptx(source, options) if hopper.is_needed(source) else source
        return built(self.context, code, options)

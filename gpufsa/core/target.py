"""What a device can do, as plain data, so that planning needs no OpenCL."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from gpufsa.core.profiles import DeviceProfile, profile_for

Precision = Literal["fp32", "tf32", "fp16"]
PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16")
# Among the kernel families that a device avoids, this name stands for chains of kernels.
CHAINS = "chains"
# The work-items that run in step on NVIDIA's GPUs.
WARP = 32


@dataclass(frozen=True)
class Target:
    """A device's capabilities and limits. The defaults describe a small GPU."""

    name: str = "generic GPU"
    driver: str = ""
    kind: str = "gpu"
    compute_units: int = 8
    vector_width: int = 4
    max_work_group: int = 256
    local_bytes: int = 32 << 10
    dedicated_local: bool = True
    max_parameter_bytes: int = 1024
    max_allocation: int = 1 << 30
    memory: int = 4 << 30
    fp64: bool = False
    exact_division: bool = False
    # NVIDIA's compute capability times ten where inline PTX compiles, else zero.
    ptx: int = 0
    # Whether PTX's products by groups of four warps compile. Only Hopper has them.
    warp_groups: bool = False
    # The steps after which the driver ends a work-item's loops without a word, if it does.
    loop_limit: int = 0
    # Whether the compiler is right when it compares an int, widened to a long, with a constant.
    sound_widening: bool = True
    # Whether all built-in functions work on vectors of 512 bits. Loads and conversions always do.
    wide_built_ins: bool = True
    # Whether work-groups are threads of x86-64 Linux with a CPU each, so that one can wait for another.
    can_wait: bool = False
    # Whether the device works in the host's memory, so that it needs no copy of what lies there.
    shared_memory: bool = False
    # Whether it is a CPU that uses the very memory under a buffer, so that no command need copy that.
    coherent: bool = False
    # Whether it multiplies and adds vectors of halves, rounding to nearest and keeping subnormals.
    half_arithmetic: bool = False
    # Whether sub-groups can reduce, and the size that a kernel can require of them, if any.
    sub_groups: bool = False
    sub_group_size: int = 0
    # The most texels of an image that is a view of a buffer. Zero without images.
    image_texels: int = 0
    # Whether it has cl_khr_integer_dot_product's product of four bytes.
    packed_dot: bool = False
    # Whether x86's VNNI, which multiplies unsigned with signed bytes, is there for vectors of `vector_width`.
    vnni: bool = False
    command_buffers: bool = False
    # The version of OpenCL C that kernels are built as: 1.2, unless a feature above needs a later one.
    language: str = "1.2"
    # Whether the driver's figure for a kernel's private memory counts only what spills from registers.
    reports_spills: bool = False
    # The unit of events' times. OpenCL says nanoseconds, but Apple's driver counts ticks.
    tick_nanoseconds: float = 1.0
    # The kernel families that `gpufsa check` found to give wrong values on this driver.
    avoided: tuple[str, ...] = ()

    @property
    def cores(self) -> int:
        """The parts that run whole work-groups. Vendors count other things as compute units."""
        return max(round(self.compute_units / self.profile.units_per_core), 1)

    @property
    def max_parameters(self) -> int:
        """None of a kernel's parameters takes more than eight bytes."""
        return self.max_parameter_bytes // 8

    @property
    def has_tensor_cores(self) -> bool:
        return self.ptx >= 80

    @property
    def has_dp4a(self) -> bool:
        """Whether PTX's dot product of four bytes is there."""
        return self.ptx >= 61

    @property
    def static_local_bytes(self) -> int:
        """With tensor cores, a kernel's own local arrays may exceed what the driver reports."""
        if not self.has_tensor_cores:
            return self.local_bytes
        return {80: 160, 90: 224, 100: 160}.get(self.ptx, 96) << 10

    @cached_property
    def profile(self) -> DeviceProfile:
        """What pays on this kind of hardware."""
        return profile_for(self)

    def with_profile(self, profile: DeviceProfile) -> "Target":
        """The same device, planned for as if it were of another family."""
        target = replace(self)
        vars(target)["profile"] = profile
        return target

import json

import pytest

from gpufsa.core.target import Target
from gpufsa.reports.devices import target_for

# A name, a driver and the compute units that it reports; then the profile and the cores.
DEVICES = [
    ("Mali-G610 r0p0", "ARM Platform 3.0", 4, "mali", 4),
    ("Mali-G610 MC4 (Panfrost)", "rusticl 26.2", 4, "mali", 4),
    ("Immortalis-G720 r0p0", "ARM Platform 3.0", 12, "mali", 12),
    ("QUALCOMM Adreno(TM) 750", "QUALCOMM Snapdragon(TM)", 6, "adreno", 6),
    ("FD750", "", 6, "adreno", 6),
    ("gfx1103", "", 6, "amd", 12),
    ("gfx90a:sramecc+:xnack-", "AMD Accelerated Parallel Processing", 104, "amd", 104),
    ("Ellesmere", "AMD Accelerated Parallel Processing", 36, "amd", 36),
    ("AMD Radeon Graphics (radeonsi, phoenix)", "rusticl 26.2", 12, "amd", 12),
    ("Intel(R) Iris(R) Xe Graphics", "", 96, "intel", 6),
    ("Intel(R) Arc(TM) A770 Graphics", "Intel(R) OpenCL Graphics", 512, "intel", 32),
    ("Intel(R) UHD Graphics 600", "Intel(R) OpenCL HD Graphics", 12, "intel", 1),
    ("Mesa Intel(R) Iris(R) Xe Graphics (TGL GT2)", "rusticl 26.2", 6, "intel", 6),
    ("Apple M1 Max", "Apple 1.2 1.0", 32, "apple", 32),
    ("Apple M1 (G13G B1)", "rusticl 26.2", 8, "apple", 8),
    ("NVIDIA GeForce GT 710", "NVIDIA CUDA 470", 1, "nvidia", 1),
]


@pytest.mark.parametrize("dedicated_local", [True, False])
@pytest.mark.parametrize(("name", "driver", "units", "profile", "cores"), DEVICES)
def test_hardware_is_recognised_whatever_is_said_of_its_local_memory(
    name, driver, units, profile, cores, dedicated_local
):
    target = Target(name, driver, compute_units=units, dedicated_local=dedicated_local)
    assert (target.profile.name, target.cores) == (profile, cores)


def test_an_unknown_gpu_is_taken_at_its_word():
    assert Target("PowerVR B-Series").profile.tiling.fast_local
    assert not Target("PowerVR B-Series", dedicated_local=False).profile.tiling.fast_local
    assert Target("AMD Ryzen 7 7840U w/ Radeon 780M Graphics", kind="cpu").profile.name == "cpu"


def test_an_older_device_file_has_the_features_that_its_extensions_promise(tmp_path):
    def read(limits, *extensions):
        device = {"limits": {"name": "Mali-G610 r0p0"} | limits, "extensions": extensions}
        (tmp_path / "a.json").write_text(
            json.dumps({"format": "gpufsa.devices", "version": 1, "devices": [device]})
        )
        return target_for(tmp_path / "a.json")

    assert read({}, "cl_khr_fp16").half_arithmetic and not read({}).half_arithmetic
    assert not read({"half_arithmetic": False}, "cl_khr_fp16").half_arithmetic
    # These need a later OpenCL C, which such a file does not name.
    assert not read({}, "cl_khr_subgroups").sub_groups
    assert read({"avoided": ["matmul_half"]}).avoided == ("matmul_half",)


@pytest.mark.parametrize(
    "name", ["Mali-G610", "Adreno 750", "gfx1103", "Mesa Intel(R) Graphics", "Apple M1", "a GPU"]
)
def test_what_fills_nvidias_registers_is_no_default_elsewhere(name):
    maps = Target(name).profile.maps
    assert not maps.tiled_windows and not maps.unrolled_steps

"""The careful profile of a GPU that is not recognised. The other untimed profiles start from it."""

from dataclasses import replace

from gpufsa.core.profiles.costs import RegisterTiles
from gpufsa.core.profiles.nvidia import NVIDIA, TILING

CAREFUL_TILING = replace(
    TILING,
    registers=32768,
    local_bytes=32 << 10,
    spare_registers=48,
    most_sums=16,
    unroll=2,
    direct=RegisterTiles(threads=64, load=2, floats=((4, 4), (2, 4), (1, 4)), bytes=((4, 4), (2, 4), (1, 4))),
    attention_direct=True,
)

# Whatever takes many registers is left to tuning.
CAREFUL_MAPS = replace(NVIDIA.maps, tiled_windows=None, unrolled_taps=9, unrolled_steps=0, narrow_lanes=4)

UNKNOWN = replace(
    NVIDIA,
    name="unknown GPU",
    source="not timed: NVIDIA's costs, within the registers of the smallest GPU that has a profile",
    # Mesa's has four branches, and takes scratch memory on an Adreno.
    slow_functions=("erf",),
    maps=replace(CAREFUL_MAPS, threads=64, windows=1),
    # At a multiply-add a nanosecond, the launches between two flushes then take an eighth of a second.
    routines=replace(NVIDIA.routines, longest_launch=1 << 22),
    decoding=replace(
        NVIDIA.decoding,
        threads=(128, 64),
        groups_per_unit=8,
        attention_threads=(128, 64),
        attention_keys=128,
        attention_groups_per_unit=4,
        loads_in_flight=2,
    ),
    tiling=CAREFUL_TILING,
    tensor_cores=None,
    flush_every=32,
    spill_retries=2,
)

UNKNOWN_WITHOUT_LOCAL = replace(
    UNKNOWN, name="unknown GPU without local memory", tiling=replace(CAREFUL_TILING, fast_local=False)
)

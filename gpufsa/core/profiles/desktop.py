"""The profiles of AMD's, Intel's and Apple's GPUs. They have local memory, and keep NVIDIA's costs for it."""

from dataclasses import replace

from gpufsa.core.profiles.costs import RegisterTiles
from gpufsa.core.profiles.nvidia import NVIDIA, TILING
from gpufsa.core.profiles.unknown import CAREFUL_MAPS, CAREFUL_TILING, UNKNOWN

_DIRECT = RegisterTiles(threads=64, load=2, floats=((8, 4), (4, 4), (2, 4), (1, 4)))
_DECODING = replace(NVIDIA.decoding, groups_per_unit=4, loads_in_flight=4)

AMD = replace(
    UNKNOWN,
    name="amd",
    source="not timed: an RDNA 3 compute unit's registers and local memory, CLBlast's tile sizes, and the"
    " unrolling at which LLVM spills nothing for a Radeon 780M",
    slow_functions=(),
    maps=CAREFUL_MAPS,
    routines=replace(UNKNOWN.routines, longest_launch=1 << 24),
    decoding=_DECODING,
    tiling=replace(TILING, local_bytes=64 << 10, unroll=2, attention_unroll=8, direct=_DIRECT),
    sub_group=32,
    command_buffers=True,
)

INTEL = replace(
    UNKNOWN,
    name="intel",
    source="not timed: an Xe-LP sub-slice's 16 execution units of 7 threads, OpenVINO's and LiteRT's"
    " sub-groups of 16, and tiles at which Intel's compiler seldom spills for an Iris Xe",
    items_per_unit=16 * 7 * 8,
    slow_functions=(),
    maps=replace(CAREFUL_MAPS, windows=2),
    decoding=_DECODING,
    tiling=replace(
        TILING,
        registers=16 * 7 * 128 * 8,
        local_bytes=64 << 10,
        most_sums=32,
        unroll=4,
        attention_vectors=2,
        direct=replace(_DIRECT, sub_groups=((8, 2), (4, 4), (4, 2), (8, 1), (2, 2))),
    ),
    sub_group=16,
    command_buffers=True,
)

APPLE = replace(
    UNKNOWN,
    name="apple",
    source="not timed: NVIDIA's costs, with tiles at which Mesa's compiler seldom spills for an M1",
    maps=replace(CAREFUL_MAPS, windows=2),
    decoding=_DECODING,
    tiling=replace(CAREFUL_TILING, registers=53248, local_bytes=64 << 10, int8_tiles=()),
    sub_group=32,
)

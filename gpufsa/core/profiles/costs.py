"""What a profile holds: the numbers that say what pays on a family of hardware.

A `Target` says what a device can do, and the driver reports that. These numbers were measured or
estimated instead. A section that is None means that its kernel families are not offered.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Tiles = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Maps:
    """Elementwise kernels and reductions."""

    # The vectors of a row that one work-item takes.
    run: int
    # Whether a work-item takes neighbouring rows of a scan as a vector, and any row of a reduction alone.
    vectors_across_rows: bool
    threads: int = 128
    # The most neighbouring windows that one work-item takes.
    windows: int = 4
    # The most windows of a register tile, which goes through their rows in turn. None: it is left to tuning.
    tiled_windows: int | None = None
    # The elements from which a transpose goes through registers in squares. None: it never does.
    large_transpose: int | None = None
    # The most taps of a window that is written out. Its loads then all come first, and take registers.
    unrolled_taps: int = 25
    # The lanes of a vector whose inputs all have two bytes or fewer.
    narrow_lanes: int = 8
    # The shortest rows that a reduction kernel takes, if they are contiguous and if they are not.
    contiguous_row: int = 32
    strided_row: int = 128
    # With this many rows for each compute unit, a work-item takes `steps_per_item` vectors of its row.
    rows_per_unit: int = 16
    steps_per_item: int = 4
    # The most of those vectors that are written out, so that their loads are in flight together.
    unrolled_steps: int = 0
    # The vectors from which a row is long: a core's own look-ahead no longer hides its passes' waits.
    long_row: int | None = None
    # The most elements of a long row that is fetched ahead. Three such rows share a core's cache.
    fetched_row: int = 1 << 16


@dataclass(frozen=True)
class Routines:
    """Scans, sorts, scatters and recurrences."""

    # The updates whose slots one work-item claims, and the lists of updates that it accumulates.
    claims_per_item: int
    lists_per_item: int
    # A longer list of updates is sorted by slot and shared out. None means that none is.
    longest_serial_list: int | None
    # A tile is sorted by one work-item, by insertion, or else by one for each item, which counts its rank.
    sort_by_insertion: bool
    sort_tile: int
    # The merged items that a work-item writes after one binary search.
    merge_span: int
    # The most recurrent weights that one compute unit reads in about the time that a launch takes.
    resident_weights: int
    # Insertion is linear while it keeps few items, so a top-k of up to so many takes larger tiles.
    few_kept: int = 128
    sort_tile_for_few: int = 1 << 17
    # Below this length, a scan's second launch costs more than the walk that it shortens.
    short_scan: int = 128
    # A recurrence's units for each work-group, and the sequences that share each load of its weights.
    recurrent_units: int = 16
    recurrent_rows: int = 4
    # The most multiply-adds of one work-group in one launch. Longer work is split, so that a GPU can
    # draw its display in between. None means that it never is.
    longest_launch: int | None = None


@dataclass(frozen=True)
class Decoding:
    """Matrix-vector products and attention for few queries, whose time is that of reading memory."""

    # The most rows for which quantised weights are read by a matrix-vector kernel, not decoded into tiles.
    rows: int
    # The work-group sizes on offer, best first, and the work-groups to aim at for each compute unit.
    threads: tuple[int, ...]
    groups_per_unit: float
    # Attention's work-group sizes, the fewest keys worth a work-group, and the work-groups to aim at.
    attention_threads: tuple[int, ...]
    attention_keys: int
    attention_groups_per_unit: float
    # On GPUs, the most queries of a work-item. It has four sums for each.
    attention_queries: int = 4
    # On GPUs, the loads that a work-item has under way at once. Each takes up to four registers.
    loads_in_flight: int = 1


@dataclass(frozen=True)
class CacheBlocking:
    """Kernels in which a work-item loops over register tiles, in blocks that fit the caches."""

    # The independent sums that hide the latency of a multiply-add.
    sums_in_flight: int
    # The share of a multiply-add's slot that a load of a, and of b, takes.
    load_a: float
    load_b: float
    # The depths of a block on offer, and its most rows and columns.
    depths: tuple[int, ...]
    block_rows: int
    block_columns: int
    # The weights that a core's second-level cache holds beside the rest, and the fewest rows that reuse them.
    cached_weights: int
    reusing_rows: int
    pieces_per_unit: int
    # For bytes: a block's width, which bounds its rows too, and its depth if known and if dynamic.
    int8_block: int
    int8_depth: int
    int8_dynamic_depth: int
    # Winograd's weights grow fourfold, which pays only for so many tiles, and so many channels.
    winograd_tiles: int
    winograd_channels: tuple[int, int]
    # The tiles times channels whose transformed inputs stay in cache.
    winograd_block: int
    # A register tile's fixed cost, in rows.
    winograd_overhead: float
    attention_keys: int


@dataclass(frozen=True)
class TileCosts:
    """The tiles on offer for a matmul, and their time in microseconds. benchmarks/fit_profile.py fits them.

    Traffic is paid by each work-group of a compute unit, and latency once by those that run together.
    """

    tiles: Tiles
    # Traffic: for each operand that is moved, and for each result.
    load: float
    store: float
    # Latency: for each step along the depth, each multiply-add of a work-item, each of its sums, and once.
    step: float
    multiply: float
    epilogue: float
    start: float = 0.0


@dataclass(frozen=True)
class RegisterTiles:
    """Matmuls without local memory. Each tile is a work-item's rows and columns, and fits its registers.

    A family is not offered where it has no tiles.
    """

    threads: int
    # The time to load one element of an operand, in multiply-adds.
    load: float
    floats: Tiles
    halves: Tiles = ()
    bytes: Tiles = ()
    # The rows are those of a whole sub-group, whose work-items share what they load of them.
    sub_groups: Tiles = ()
    # The most of those rows where a filter has several taps. Each row's place in the image takes registers.
    rows_with_taps: int = 4
    # Whether operands come faster through the texture cache.
    images: bool = False


@dataclass(frozen=True)
class WorkGroupTiling:
    """Kernels in which a work-group computes a tile, and each of its work-items a part."""

    # Whether copying operands into local memory gains anything. On Mali it is ordinary cached memory.
    fast_local: bool
    # A core's 32-bit registers and local memory, which OpenCL does not report.
    registers: int
    local_bytes: int
    # The registers that a work-item needs beside its sums.
    spare_registers: int
    # The most sums that a work-item holds without spilling. Schedules with more come last.
    most_sums: int
    # The steps of an inner loop that are unrolled together, as their loads then take registers. Zero: all.
    unroll: int
    matmul: TileCosts
    direct: RegisterTiles
    # For bytes: rows, columns, and a work-item's rows and columns; then a step's fixed cost in chunks,
    # the work-items that hide a compute unit's latencies, and the power by which fewer slow it.
    int8_tiles: Tiles
    int8_step: float
    int8_items: int
    int8_idle: float
    # Winograd: a tile's columns, each with the work-groups for each compute unit from which it pays;
    # then the fewest channels, and the largest share of the direct convolution's FLOPs.
    winograd_tiles: tuple[tuple[int, float], ...]
    winograd_channels: int
    winograd_share: float
    # Queries and keys, best first: with work-groups enough for the device, and with too few.
    attention_tiles: Tiles
    attention_tiles_for_few: Tiles
    attention_groups_per_unit: int
    # The most vectors of four that a work-item sums for each of its four queries.
    attention_vectors: int = 4
    # As `unroll`, for attention's loops over a head and over a tile's keys.
    attention_unroll: int = 0
    # Whether attention should read its operands where they lie, which takes the fewest registers.
    attention_direct: bool = False

    def spills(self, schedule: Any) -> bool:
        """Whether a work-item's part of a tile is more than its registers hold."""
        return schedule.item_rows * schedule.item_columns > self.most_sums


@dataclass(frozen=True)
class TensorCores:
    """Kernels of NVIDIA's matrix instructions, and chains of them."""

    matmul: TileCosts
    # The same for Hopper's teams of four warps, and the least work for which they pay.
    team_matmul: TileCosts
    least_team_flops: int
    # The queries of a work-group, best first: with work-groups enough for the device, and with too few.
    attention_queries: tuple[int, ...]
    attention_queries_for_few: tuple[int, ...]
    # In a chain, either of these takes a compute unit as long as a launch takes a slow host.
    flops_per_launch: int
    groups_per_launch: int
    # For each compute unit, the most bytes of weights that a kernel may stream and still join a chain.
    chained_bytes: int


@dataclass(frozen=True)
class DeviceProfile:
    """What pays on one family of hardware. `source` says where the numbers come from."""

    name: str
    source: str
    # The largest work-group that pays.
    max_threads: int
    # The work-items that keep a compute unit busy; zero if there is nothing to gain from many.
    items_per_unit: int
    # Work-groups to launch for each that does long work. The others return at once.
    group_spacing: int
    # A plan serves sizes between two powers of this, as its tiles suit those alone. Zero: it serves all.
    size_class: int
    # Whether vectors pay where a row's last one is partial, and so needs scalar code too.
    partial_vectors: bool
    # Whether loops over the lanes of a vector should be unrolled.
    unroll_lanes: bool
    # Which of the built-in exp, erf and tanh give way to polynomials of our own.
    slow_functions: tuple[str, ...]
    # Whether a run should wait once, at its end, and not for each copy to or from the host.
    deferred_copies: bool
    maps: Maps
    routines: Routines
    decoding: Decoding
    blocking: CacheBlocking | None = None
    tiling: WorkGroupTiling | None = None
    tensor_cores: TensorCores | None = None
    # In a chain of threads, a kernel is cut into this many parts for each thread.
    parts_per_thread: int = 8
    # Whether a buffer on the host's memory is used in place. Some drivers copy it, though memory is shared.
    in_place_tensors: bool = True
    # What the address of an input has to be a multiple of for that. Kernels assume no more of any input.
    input_alignment: int = 4096
    # Up to this size, an input gets a new buffer that starts with its data. That spares a command.
    unpooled_bytes: int = 0
    # The compute units that the driver reports for each core. All numbers "per unit" here are for a core:
    # the part of a GPU that runs whole work-groups and has one local memory.
    units_per_core: float = 1
    # The work-items of a sub-group, as far as one can tell beforehand. Zero: sub-groups are not used.
    sub_group: int = 0
    # The launches after which the queue is flushed, so that the device starts and others get their turn.
    flush_every: int | None = None
    # Whether launches cost the host so much that replaying a command buffer is worth a probe.
    command_buffers: bool = False
    # The further schedules to try for a kernel that spills registers, by the driver's own report.
    spill_retries: int = 0
    # The programs that the driver should build at once. Each takes a core, and a compiler's memory.
    parallel_builds: int = 4
    # Whether the driver does most of its compiling only when a kernel is first launched.
    compiles_at_launch: bool = False

"""The profile of CPU devices."""

from gpufsa.core.profiles.costs import CacheBlocking, Decoding, DeviceProfile, Maps, Routines

CPU = DeviceProfile(
    name="cpu",
    source="measured with PoCL 3.0 on x86-64 cores with AVX2 and AVX-512",
    max_threads=1,
    items_per_unit=0,
    # PoCL hands a thread work-groups in runs, of half of them and one more: unspaced, two groups
    # would go to the same core.
    group_spacing=64,
    size_class=0,
    partial_vectors=True,
    unroll_lanes=False,
    # The built-in functions are library calls, lane by lane.
    slow_functions=("exp", "erf", "tanh"),
    # Each wait is a change of thread.
    deferred_copies=True,
    # NumPy gives no more.
    input_alignment=16,
    unpooled_bytes=32 << 10,
    # PoCL builds under one lock, and each program has a fixed cost.
    parallel_builds=1,
    compiles_at_launch=True,
    maps=Maps(run=256, vectors_across_rows=True, tiled_windows=8, large_transpose=1 << 15, long_row=128),
    routines=Routines(
        claims_per_item=4096,
        # Two cores then seldom write to one cache line.
        lists_per_item=64,
        longest_serial_list=None,
        sort_by_insertion=True,
        sort_tile=16,
        merge_span=4096,
        resident_weights=1 << 18,
    ),
    decoding=Decoding(
        rows=4,
        threads=(1,),
        groups_per_unit=4,
        attention_threads=(1,),
        attention_keys=64,
        attention_groups_per_unit=3,
    ),
    blocking=CacheBlocking(
        sums_in_flight=8,
        load_a=0.15,
        load_b=0.6,
        depths=(256, 128),
        block_rows=200,
        block_columns=384,
        cached_weights=48 << 10,
        reusing_rows=96,
        pieces_per_unit=4,
        int8_block=256,
        int8_depth=768,
        int8_dynamic_depth=512,
        winograd_tiles=12,
        winograd_channels=(32, 512),
        winograd_block=4096,
        winograd_overhead=0.7,
        attention_keys=64,
    ),
)

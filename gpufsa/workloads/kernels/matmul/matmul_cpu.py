"""Matmuls and convolutions in register tiles of wide vectors, blocked for a CPU's caches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gpufsa.core.expr import Expr
from gpufsa.core.profiles.costs import CacheBlocking
from gpufsa.core.sizes import Size, ceil_div, hint, round_up
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import Family, Store, single, var
from gpufsa.workloads.kernels.matmul.work import MatmulKernel, MatmulWork
from gpufsa.workloads.kernels.space import Space, doublings, tile_counts

# The rows that a schedule is chosen for when any number may come: most tiles divide it, so it favours none.
ANY_ROWS = 120
# A block's sums and packed operands lie on a thread's stack.
MAX_ROWS, MAX_COLUMNS, MAX_DEPTH = 256, 512, 2048
# Packed rows of a are padded to a multiple of this many elements.
PITCH_STEP = 256


@dataclass(frozen=True)
class Schedule:
    """A register tile of `rows` by `vectors`; a work-item does `row_tiles` by `column_tiles` of them."""

    rows: int
    vectors: int
    row_tiles: int
    column_tiles: int
    depth: int
    # Weights that stay in cache are swept for each tile of rows, so the output is written in order.
    rows_outermost: bool = False


def packed_taps(work: MatmulWork) -> int:
    """A short innermost run of the depth, such as a row of a first layer's filter, is packed in one go."""
    k = work.matmul.k
    short = len(k) > 1 and isinstance(k[-1].extent, int) and k[-1].extent <= 12
    return hint(k[-1].extent) if short and work.run_length("a", "k", 16) == 1 else 1


def pitch(depth: int, width: int) -> int:
    """The vectors from one packed row of a to the next.

    An odd pitch keeps the rows in different cache sets. With few pitches, many kernels share a tile's code.
    """
    return round_up(depth, PITCH_STEP) // width + 1


def planned_sizes(work: MatmulWork) -> tuple[int, int, int, int]:
    """The batches, rows, columns and depth to choose a schedule for."""
    batches, m, n, k = work.hints
    return batches, m if isinstance(work.rows, int) else ANY_ROWS, n, k


def registers(width: int) -> int:
    """The vector registers of a CPU with so many lanes."""
    return 32 if width == 16 else 16


def register_tiles(width: int) -> list[tuple[int, int]]:
    """The rows and vectors whose sums fit in the registers, beside a row of b and an element of a."""
    return [(r, v) for v in (1, 2, 3, 4) for r in range(1, 13) if (r + 1) * v + 1 <= registers(width)]


def _cycles(blocking: CacheBlocking, rows: int, vectors: int) -> float:
    return max(rows * vectors, blocking.sums_in_flight) + blocking.load_a * rows + blocking.load_b * vectors


def tiles_of_a_core(work: MatmulWork, down: int, across: int, row_tiles: int, column_tiles: int) -> int:
    """The register tiles that the busiest core computes, of `down` by `across` in each batch."""
    pieces = work.hints[0] * ceil_div(down, row_tiles) * ceil_div(across, column_tiles)
    return ceil_div(pieces, work.target.compute_units) * min(row_tiles, down) * min(column_tiles, across)


def depths(work: MatmulWork, step: int) -> list[int]:
    """Depths of a block for tuning to try: multiples of `step` that split a known depth evenly."""
    k, limits = work.depth, doublings(128, MAX_DEPTH // 2)
    even = (ceil_div(k, ceil_div(k, limit)) if isinstance(k, int) else limit for limit in limits)
    return sorted({round_up(depth, step) for depth in even})


def _ranked_tiles(work: MatmulWork, m: int) -> list[tuple[int, int]]:
    """The register tiles for so many rows, best first."""
    blocking, width, n = work.profile.blocking, work.target.vector_width, work.hints[2]
    assert blocking is not None

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        return ceil_div(m, rows) * ceil_div(n, vectors * width) * _cycles(blocking, rows, vectors)

    return sorted(register_tiles(width), key=cost)


def panel_for_any_rows(work: MatmulWork) -> int:
    """The width of the default's panels if the number of rows is dynamic."""
    return _ranked_tiles(work, ANY_ROWS)[0][1] * work.target.vector_width


def packed(work: MatmulWork, panel: int) -> Constant:
    """Constant weights as (batches, panels, depth, panel)."""

    def panels(b: Any) -> Any:
        return b.reshape(*b.shape[:2], -1, panel).swapaxes(1, 2)

    return work.packed(panel, 1, panels, f"panels of {panel}")


def schedules(work: MatmulWork) -> list[Schedule]:
    blocking, width = work.profile.blocking, work.target.vector_width
    if blocking is None:
        return []
    _, m, _, k = planned_sizes(work)
    found, taps = [], packed_taps(work)
    step = taps if taps > 1 else width
    for rows, vectors in _ranked_tiles(work, m)[:3]:
        shares = _shares(work, blocking, rows, vectors * width)
        cached = work.constant_b and k * shares[1] * vectors * width <= blocking.cached_weights
        for limit in blocking.depths:
            if cached and m >= blocking.reusing_rows and k <= 2 * limit:
                found.append(Schedule(rows, vectors, *shares, round_up(k, step), rows_outermost=True))
            depth = ceil_div(k, ceil_div(k, limit)) if isinstance(work.depth, int) else limit
            found.append(Schedule(rows, vectors, *shares, round_up(depth, step)))
    return list(dict.fromkeys(found))


def space(work: MatmulWork) -> Space | None:
    blocking, width, taps = work.profile.blocking, work.target.vector_width, packed_taps(work)
    if blocking is None:
        return None
    (_, m, n, k), tiles, step = work.hints, register_tiles(width), taps if taps > 1 else width

    def legal(s: Schedule) -> bool:
        fits = s.rows * s.row_tiles <= MAX_ROWS and s.vectors * width * s.column_tiles <= MAX_COLUMNS
        if s.rows_outermost and not (work.constant_b and k <= s.depth):
            return False
        return fits and s.depth <= MAX_DEPTH and s.depth % step == 0 and (s.rows, s.vectors) in tiles

    def cost(s: Schedule) -> float:
        down, across = ceil_div(m, s.rows), ceil_div(n, s.vectors * width)
        busiest = tiles_of_a_core(work, down, across, s.row_tiles, s.column_tiles)
        return busiest * _cycles(blocking, s.rows, s.vectors)

    blocks = tile_counts(ceil_div(m, 4)), doublings(1, 2 * ceil_div(n, 2 * width))
    values = [range(1, 13), (1, 2, 3, 4), *blocks, depths(work, step), (False, True)]
    return Space(Schedule, values, legal, cost, any_count=("row_tiles", "column_tiles", "depth"))


def _shares(work: MatmulWork, blocking: CacheBlocking, rows: int, columns: int) -> tuple[int, int]:
    """The register tiles of a work-item, down and across, so that each core gets several equal pieces.

    Splitting columns repeats the packing of a, and splitting rows the reading of b.
    """
    (batches, m, n, _), units = planned_sizes(work), work.target.compute_units
    down, across = ceil_div(m, rows), ceil_div(n, columns)
    row_blocks = ceil_div(down, blocking.block_rows // rows)
    column_blocks = ceil_div(across, blocking.block_columns // columns)
    while (
        pieces := batches * row_blocks * column_blocks
    ) < blocking.pieces_per_unit * units and pieces % units:
        if m / row_blocks > n / column_blocks / 2 and row_blocks < down and isinstance(work.rows, int):
            row_blocks += 1
        elif column_blocks < across:
            column_blocks += 1
        else:
            break
    return ceil_div(down, row_blocks), ceil_div(across, column_blocks)


class MatmulCpu(MatmulKernel):
    template = "matmul_cpu"
    long_groups = calls_its_hot_loop = True

    def __init__(self, work: MatmulWork, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        self.width = work.target.vector_width
        # The columns of a register tile. Constant weights are packed in panels of this width.
        self.panel = schedule.vectors * self.width
        self.panels = ceil_div(work.columns, self.panel)
        self.one_pass = isinstance(work.depth, int) and work.depth <= schedule.depth
        self.pitch = pitch(schedule.depth, self.width)
        # The tile was not chosen for the rows if they are dynamic, and they may be very few.
        self.short_rows = 0 if isinstance(work.rows, int) else schedule.rows // 3

    @property
    def block(self) -> tuple[int, int]:
        return self.schedule.rows * self.schedule.row_tiles, self.panel * self.schedule.column_tiles

    def pack(self) -> Constant:
        return packed(self.work, self.panel)

    @property
    def sizes(self) -> dict[str, Size]:
        s = self.schedule
        tile = {"MR": s.rows, "NV": s.vectors, "NR": self.panel, "KC": s.depth, "PITCH": self.pitch}
        shares = {"ROW_TILES": s.row_tiles, "COLUMN_TILES": s.column_tiles, "MC": self.block[0]}
        return (
            super().sizes | tile | shares | {"PANELS": self.panels, "RUN": self.run, "SHORT": self.short_rows}
        )

    @cached_property
    def a_width(self) -> int:
        """The width of the vectors that a is read in."""
        return self.work.run_length("a", "k", self.width)

    @cached_property
    def run(self) -> int:
        """The elements of a row of a that one step of packing copies."""
        return self.a_width if self.a_width > 1 else packed_taps(self.work)

    def a_run(self, interior: bool) -> list[Expr]:
        """The vectors of run `kv` of row `m`. In the `interior` of an image no padding is tested for."""
        k = var("kv", ceil_div(self.work.depth, self.run)) * self.run + lane(self.a_width)
        return [self.work.a(self.batch, self.m, k + u, interior) for u in range(self.run // self.a_width)]

    @cached_property
    def interior(self) -> Expr | None:
        return self.work.interior(self.batch, self.m)

    @cached_property
    def row_in_place(self) -> tuple[Tensor, Size] | None:
        """Where row `m` of a lies, if it can be read from there with no packing."""
        return self.work.row_of_a(self.batch, self.m) if self.schedule.rows_outermost else None

    @property
    def _n(self) -> Size:
        return var("nv", self.panels * self.schedule.vectors) * self.width + lane(self.width)

    @cached_property
    def b_run(self) -> list[Expr]:
        """The vectors of run `kv` of the depth, in the columns of vector `nv`."""
        taps = packed_taps(self.work)
        k = var("kv", self.work.depth // taps) * taps
        return [self.work.b(self.batch, self._n, k + u) for u in range(taps)]

    @property
    def result(self) -> Store:
        return self.work.store(self.batch, self.m, self._n)


FAMILY = Family("matmul_cpu", "matmul", schedules, single(MatmulCpu), chains=("threads",), space=space)

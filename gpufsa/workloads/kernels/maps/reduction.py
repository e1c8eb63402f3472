"""Reduction kernels: a few work-items reduce a row together, and then write what depends on it.

Softmax and the norms are a few such passes over one row, in one kernel. Vectors lie along the
row. Where it is the rows that are neighbours in memory, they may lie across several instead.
"""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import Rewriter, loads, operands_first, substitute
from gpufsa.core.sizes import Index, Size, Var, ceil_div, hint, product, same
from gpufsa.core.target import WARP
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.fusion.folding import tabulate_constants
from gpufsa.workloads.fusion.groups import Group, extents, points, spread, variables
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.codegen.early_loads import EarlyLoad, with_early_loads
from gpufsa.workloads.kernels.codegen.lanes import lane, lane_of, run_start, width_of
from gpufsa.workloads.kernels.family import Context, Family, Kernel, LocalArray, Store, single, var
from gpufsa.workloads.kernels.maps.work import MapWork, sliding_taps, storage_axes
from gpufsa.workloads.kernels.space import Space, doublings

# Overlapping windows with up to so many taps are left to elementwise kernels.
MAX_WINDOW = 127


@dataclass(frozen=True)
class Schedule:
    """A work-group has `threads` work-items, or up to `row_threads` if one row can use them."""

    threads: int
    row_threads: int


@dataclass(frozen=True)
class Pass:
    """One reduction of the row. `term` is a vector of `width` terms at the variable `step`.

    With `across_rows`, each lane belongs to a row of its own, and the result stays a vector.
    """

    name: str
    kind: str
    term: Expr
    steps: Size
    width: int
    lane: Size
    across_rows: bool = False
    is_long: bool = False

    @property
    def result_width(self) -> int:
        return self.width if self.across_rows else 1

    def combined(self, a: Expr, b: Expr) -> Expr:
        return expr.apply(expr.COMBINE[self.kind], a, b)

    def with_result(self, other: str) -> Expr:
        """The result so far, combined with another work-item's in a C variable."""
        lanes = [self.lane] * self.across_rows
        return self.combined(*(expr.named(name, self.term.dtype, *lanes) for name in (self.name, other)))

    @property
    def accumulated(self) -> Expr:
        """The vector `partial`, combined with the term."""
        term, partial = self.term, expr.named("partial", self.term.dtype, self.lane)
        if not (self.is_long and self.kind in ("max", "min") and term.dtype.is_float):
            return self.combined(term, partial)
        # With the test for NaN apart, each step waits for a single instruction of the step before.
        beats = term > partial if self.kind == "max" else term < partial
        return expr.where(expr.apply("isnan", term), math.nan, expr.where(beats, term, partial))

    @property
    def result(self) -> Expr:
        """A work-item's share of the result, from the vector `partial`."""
        if self.across_rows:
            return expr.named("partial", self.term.dtype, self.lane)
        names = [f"partial.s{i:x}" for i in range(self.width)] if self.width > 1 else ["partial"]
        parts = [expr.named(name, self.term.dtype) for name in names]
        while len(parts) > 1:
            parts = list(map(self.combined, parts[: len(parts) // 2], parts[len(parts) // 2 :]))
        return parts[0]

    @property
    def start(self) -> Expr:
        return expr.identity(self.kind, self.term.dtype)


def row_reductions(group: Group) -> list[Expr]:
    """The reductions that depend on the row alone and always run, each after those it uses."""

    def always_run(e: Expr) -> list[Expr]:
        return [a for a in (e.args[:1] if e.op == "select" else e.args) if isinstance(a, Expr)]

    found = (e for e in operands_first(group.body, always_run) if e.op == "reduce")
    fixed = (e for e in found if not any(isinstance(n, Index) and n.varying for n in e.args[1:]))
    return [e for e in fixed if e.free <= (group.rows or frozenset())]


def suits(group: Group, context: Context) -> bool:
    """Whether rows are better shared among work-items than reduced by each element for itself."""
    reductions, maps = row_reductions(group), context.target.profile.maps
    if not reductions:
        return False
    axes = storage_axes(group, context)
    if group.rows != frozenset(axes):
        return True
    longest = max(reductions, key=lambda e: points(e.attr[1]))
    length = points(longest.attr[1])
    if any(context.storage.is_contiguous(longest.args[0], v) for v in longest.attr[1]):
        return length >= maps.contiguous_row
    slides = length <= MAX_WINDOW and any(sliding_taps(longest, axis) for axis in axes)
    return length >= maps.strided_row and points(axes) < context.items_to_fill and not slides


def schedules(work: MapWork) -> list[Schedule]:
    return [Schedule(work.context.threads(work.profile.maps.threads), work.context.threads())]


def space(work: MapWork) -> Space:
    sizes = work.context.group_sizes
    return Space(
        Schedule, [sizes, (1,) if work.profile.maps.vectors_across_rows else doublings(1, sizes[-1])]
    )


def _is_known_at_a_step(offset: Index) -> bool:
    """Whether an offset needs no load, and no variable of a loop within the term."""
    return not offset.from_data and all(v.name for v in offset.free if isinstance(v, Var))


class Loops(NamedTuple):
    """The passes over each of the `rows`, and then the store of each of its `vectors`."""

    rows: Size
    passes: list[Pass]
    vectors: Size
    result: Store


class Reduction(Kernel):
    template = "reduction"
    work: MapWork

    def __init__(self, work: MapWork, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        self._outer = [v for v in work.axes if v in (work.group.rows or ())]

    @property
    def flops(self) -> Size:
        return self.work.flops(self.work.group.body, product(extents(self._outer)))

    @cached_property
    def loops(self) -> Loops:
        work, group, outer = self.work, self.work.group, self._outer
        inner, together = [v for v in work.axes if v not in outer], self._rows_in_a_vector()
        rows, columns, row_lane = product(extents(outer)) // together, product(extents(inner)), lane(together)
        at_row = spread(outer, var("row", rows) * together + row_lane)
        passes: list[Pass] = []
        results: dict[Expr, Expr] = {}
        for e in row_reductions(group):
            name = f"reduced{len(passes)}"
            passes.append(self._pass(name, e, substitute(substitute(e.args[0], results), at_row), row_lane))
            results[e] = expr.named(name, e.dtype, row_lane)
        along = outer[-1] if together > 1 else inner[-1] if inner else None
        body = tabulate_constants(substitute(group.body, results), along)
        width = work.vector_width(body, columns) if inner and inner[-1] is work.axes[-1] else 1
        vectors = ceil_div(columns, width)
        column = var("step", vectors) * width + lane(width)
        rewrite = Rewriter(at_row | spread(inner, column))
        result = Store(group.root, tuple(map(rewrite, group.index)), rewrite(body), column < columns)
        return Loops(rows, passes, vectors, result)

    def _rows_in_a_vector(self) -> int:
        """More than one for an instance norm of channels-last data, say."""
        work, group, outer = self.work, self.work.group, self._outer
        if not (outer and outer[-1] is work.axes[-1]):
            return 1
        last, largest = outer[-1], max(loads(group.body), key=lambda load: hint(load.attr.size), default=None)
        if largest is None or not isinstance(last.extent, int) or work.storage.stride(largest, last) != 1:
            return 1
        if any(work.storage.stride(largest, v) == 1 for e in row_reductions(group) for v in e.attr[1]):
            return 1
        width = min(work.vector_width(e, last.extent) for e in (group.body, *row_reductions(group)))
        # Each pass has a vector of local memory for each work-item.
        room = work.target.local_bytes // (4 * len(row_reductions(group)) * max(astuple(self.schedule)))
        return math.gcd(width, last.extent, 1 << max(room, 1).bit_length() - 1)

    def _pass(self, name: str, e: Expr, term: Expr, row_lane: Size) -> Pass:
        summed = variables(map(Index.of, e.attr[1]))
        length = product(extents(summed))
        if lane_of(row_lane):
            term = substitute(term, spread(summed, var("step", length)))
            return Pass(name, e.attr[0], term, length, width_of(row_lane), row_lane, across_rows=True)
        along = [v for v in summed if self.work.storage.is_contiguous(term, v)][-1:]
        summed = [v for v in summed if v not in along] + along
        width = self.work.vector_width(term, length) if along else 1
        steps, within = ceil_div(length, width), lane(width)
        position = var("step", steps) * width + within
        term = substitute(term, spread(summed, position))
        term = expr.select(position < length, term, expr.identity(e.attr[0], e.dtype))
        long_row = self.work.profile.maps.long_row
        is_long = long_row is not None and hint(steps) >= long_row
        return Pass(name, e.attr[0], term, steps, width, within, is_long=is_long)

    @cached_property
    def row_threads(self) -> int:
        """The work-items that share a row: few while there are rows enough to fill the device."""
        loops, maps = self.loops, self.work.profile.maps
        steps = max(hint(loops.vectors), *(hint(p.steps) for p in loops.passes))
        most = self.schedule.row_threads
        if self._is_across_rows:
            steps = min(steps // 2, self.work.context.items_to_fill // max(hint(loops.rows), 1))
            most //= 2  # At least two neighbours read side by side.
        elif hint(loops.rows) >= maps.rows_per_unit * self.work.target.cores:
            steps //= maps.steps_per_item
        elif self.work.target.ptx and steps <= WARP * maps.steps_per_item:
            most = min(most, WARP)  # It needs no barrier.
        return max(min(1 << (max(steps, 1) - 1).bit_length(), most), 1)

    @property
    def _is_across_rows(self) -> bool:
        return self.loops.passes[0].across_rows

    @property
    def threads(self) -> int:
        return max(
            self.row_threads * (1 + (self._is_across_rows and self.row_threads > 1)), self.schedule.threads
        )

    @property
    def _apart(self) -> int:
        """Where it is the rows that are neighbours in memory, neighbouring work-items take those."""
        return self.threads // self.row_threads if self._is_across_rows else 1

    @property
    def members_in_a_warp(self) -> int:
        """The work-items of a row that can exchange their results without local memory."""
        if (
            not self.work.target.ptx
            or self.threads % WARP
            or any(p.term.dtype.bits > 32 for p in self.loops.passes)
        ):
            return 1
        return min(max(WARP // self._apart, 1), self.row_threads)

    @cached_property
    def epilogue(self) -> tuple[list[EarlyLoad], Store]:
        """The store of each `turn`. If too few rows hide one another's waiting, weights are loaded first."""
        loops, maps = self.loops, self.work.profile.maps
        is_short = (
            self.is_written_out(loops.vectors) and loops.vectors <= maps.steps_per_item * self.row_threads
        )
        if is_short and hint(loops.rows) < maps.rows_per_unit * self.work.target.cores:
            return with_early_loads(loops.result, "[turn]")
        return [], loops.result

    def fetched_ahead(self, number: int) -> list[tuple[Tensor, Size]]:
        """The tensors and offsets that a step of the pass with this number asks the caches for.

        A second pass over a long row finds it in the cache, which leaves memory idle. So it fetches the
        row's output and the next row's input.
        """
        loops, current = self.loops, self.loops.passes[number]
        length = current.steps * current.width
        if not (number == 1 and current.is_long and hint(length) <= self.work.profile.maps.fetched_row):
            return []
        offset, result = self.work.storage.offset, loops.result
        read = (load for load in loads(current.term) if not load.attr.constant)
        ahead = [(load.attr, offset(load.attr, load.args) + length) for load in read]
        ahead += [(result.tensor, offset(result.tensor, result.at))] * same(loops.vectors, current.steps)
        starts = ((tensor, run_start(at)) for tensor, at in ahead if lane_of(at))
        return [(tensor, at) for tensor, at in starts if isinstance(at, Index) and _is_known_at_a_step(at)]

    def is_written_out(self, steps: Size) -> bool:
        """Whether a loop over so many steps of a row is unrolled, so that passes can share their loads."""
        return isinstance(steps, int) and steps <= self.work.profile.maps.unrolled_steps * self.row_threads

    @property
    def grid(self) -> tuple[Size, ...]:
        return (ceil_div(self.loops.rows, self.threads // self.row_threads),)

    @property
    def sizes(self) -> dict[str, Size]:
        fan = self.row_threads if self.members_in_a_warp > 1 else min(self.row_threads, 16)
        items = {"THREADS": self.threads, "ROW_THREADS": self.row_threads, "APART": self._apart, "FAN": fan}
        steps = {f"STEPS{i}": p.steps for i, p in enumerate(self.loops.passes)}
        return {"ROWS": self.loops.rows, "VECTORS": self.loops.vectors} | items | steps

    @property
    def local_arrays(self) -> list[LocalArray]:
        passes = self.loops.passes if self.row_threads > self.members_in_a_warp else []
        return [
            LocalArray(c_types.register(p.term.dtype, p.result_width), f"shares{i}", (self.threads,))
            for i, p in enumerate(passes)
        ]


FAMILY = Family(
    "reduction", "reduction", schedules, single(Reduction), chains=("threads", "groups"), space=space
)

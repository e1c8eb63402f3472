"""Depthwise convolutions and pooling, for images whose channels lie last.

A work-item takes a register tile of windows that lie side by side. It goes through them one row of taps
at a time, so that they share their loads, and the code does not grow with the windows' height.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import Rewriter, loads, substitute, walk
from gpufsa.core.sizes import Index, Size, Var, ceil_div, hint, product, same
from gpufsa.workloads.fusion.code_size import MAX_TAP_NODES
from gpufsa.workloads.fusion.folding import tabulate_constants
from gpufsa.workloads.fusion.groups import extents, points, spread
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.codegen.block import Block
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import Family, Kernel, Store, single, var
from gpufsa.workloads.kernels.maps.work import MapWork, sliding_taps
from gpufsa.workloads.kernels.space import Space

MIN_CHANNELS = 4
# A row of taps is written out for each window of a tile.
MAX_ROW_TAPS, MAX_WINDOWS = 16, 12


@dataclass(frozen=True)
class Schedule:
    threads: int
    windows: int


class Sliding(NamedTuple):
    """A `body` with one reduction, the `window`. That loops over its `rows`, and the `taps` of each."""

    body: Expr
    window: Expr
    rows: tuple[Var, ...]
    taps: tuple[Var, ...]


def sliding(work: MapWork) -> Sliding | None:
    """The work's window, if it has one that slides along the axis before the channels."""
    if len(work.axes) < 2:
        return None
    x, channel = work.axes[-2:]
    reductions = [e for e in walk(work.group.body) if e.op == "reduce"]
    if len(reductions) != 1 or not isinstance(channel.extent, int) or channel.extent < MIN_CHANNELS:
        return None
    body = tabulate_constants(work.group.body, channel)
    window = next((e for e in walk(body) if e.op == "reduce"), None)
    if window is None or not _is_plain(window, body) or not work.storage.is_contiguous(window, channel):
        return None
    loops, along = tuple(window.attr[1]), sliding_taps(window, x)
    if not along or points(loops[(first := loops.index(along[0])) :]) > MAX_ROW_TAPS:
        return None
    return Sliding(body, window, loops[:first], loops[first:])


def _is_plain(window: Expr, body: Expr) -> bool:
    """Whether it has a fixed size and short terms, and is computed for every element."""
    if not all(isinstance(count, int) and same(count, v.extent) for v, count in expr.loops_of(window)):
        return False
    if not all(c_types.has_vectors(e.dtype) for e in (window, body)):
        return False
    conditional = walk(*(e for e in walk(body) if e.op == "select"))
    return sum(1 for _ in walk(window)) <= MAX_TAP_NODES and not any(e is window for e in conditional)


def _conjuncts(test: Expr) -> list[Expr]:
    return [part for side in test.args for part in _conjuncts(side)] if test.op == "and" else [test]


def _stride(work: MapWork, found: Sliding) -> int:
    """How many taps lie between the starts of two neighbouring windows."""
    x, stride = work.axes[-2], work.storage.stride
    steps = ((stride(load, x), stride(load, found.taps[0])) for load in loads(found.window))
    return max((along // tap for along, tap in steps if along and tap and along > tap), default=1)


def schedules(work: MapWork) -> list[Schedule]:
    if (found := sliding(work)) is None:
        return []
    maps, across = work.profile.maps, work.axes[-2].extent
    windows = maps.tiled_windows or max(maps.windows, 2)
    if work.profile.blocking:
        # A CPU's registers also hold a row's weights and as many inputs.
        windows = min(windows, max(2 * work.target.vector_width - 2 * points(found.taps), maps.windows))
    elif maps.tiled_windows:
        # Windows that are far apart share few loads, and their tile's would all be in flight at once.
        windows = max(windows // _stride(work, found), 2)
    if isinstance(across, int):
        windows = ceil_div(across, ceil_div(across, windows))
    return [Schedule(work.context.threads(maps.threads), windows)]


def _pays(work: MapWork) -> bool:
    """A window's rows wait for memory in turn, so there must be work-items enough to hide that."""
    items = points(work.axes) // work.target.vector_width
    return bool(work.profile.maps.tiled_windows) and items >= 2 * work.context.items_to_fill


def space(work: MapWork) -> Space | None:
    return Space(Schedule, [work.context.group_sizes, range(1, MAX_WINDOWS + 1)]) if sliding(work) else None


class Windows(Kernel):
    template = "windows"
    work: MapWork

    def __init__(self, work: MapWork, schedule: Schedule) -> None:
        super().__init__(work, schedule)
        found = sliding(work)
        assert found is not None
        self._body, self._window, self._rows, self._taps = found
        *self._lines, self._x, self._channel = work.axes
        channels = hint(self._channel.extent)
        self.width = min(work.target.vector_width, 1 << int(math.log2(channels)))
        self.vector = c_types.register(self._window.dtype, self.width)
        self.identity = expr.identity(self._window.attr[0], self._window.dtype)
        # The last vector overlaps the one before if the channels do not fill it.
        whole = var("v", channels // self.width) * self.width
        start = var("channel", channels - self.width + 1) if channels % self.width else whole
        self._lanes = start + lane(self.width)
        self._place = spread(self._lines, var("line", product(extents(self._lines))))
        self._place[self._channel] = self._lanes
        self._combine = expr.COMBINE[self._window.attr[0]]
        self._sums = [expr.named(f"sum{i}", self._window.dtype, self._lanes) for i in range(schedule.windows)]

    @property
    def may_fill_a_tile(self) -> bool:
        return not isinstance(self._x.extent, int) or self._x.extent >= self.schedule.windows

    @property
    def may_be_narrow(self) -> bool:
        """Whether a line may have fewer windows than a tile."""
        return not isinstance(self._x.extent, int) or self._x.extent < self.schedule.windows

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @cached_property
    def sizes(self) -> dict[str, Size]:
        across, channels, run = self._x.extent, self._channel.extent, self.work.profile.maps.run
        tiles, vectors = ceil_div(across, self.schedule.windows), ceil_div(channels, self.width)
        runs = ceil_div(vectors, run)
        items = {"THREADS": self.threads, "ITEMS": product(extents(self._lines)) * tiles * runs}
        line = {"WIDTH": across, "TILES": tiles, "WINDOWS": self.schedule.windows, "ROWS": points(self._rows)}
        return (
            items | line | {"C": channels, "LANES": self.width, "VECTORS": vectors, "RUN": run, "RUNS": runs}
        )

    @property
    def grid(self) -> tuple[Size, ...]:
        return (ceil_div(self.sizes["ITEMS"], self.threads),)

    @property
    def flops(self) -> Size:
        return self.work.flops(self._body, self.work.group.root.size)

    @cached_property
    def _at_row(self) -> dict[Any, Size]:
        return self._place | spread(self._rows, var("row", points(self._rows)))

    @cached_property
    def _padding(self) -> tuple[list[Expr], Expr]:
        """The tests that all taps in a row of a tile pass or fail together, and the term if one fails."""
        term, within_row = self._window.args[0], {self._x, self._channel, *self._taps}
        padded = next((e for e in walk(term) if e.op == "select"), None)
        if padded is None or self._x in (outside := substitute(term, {padded: padded.args[2]})).free:
            return [], term
        return [t for t in _conjuncts(padded.args[0]) if within_row.isdisjoint(t.free)], outside

    @property
    def row_is_inside(self) -> Expr | None:
        """A test for the `row` not lying in the padding, if it can."""
        tests, _ = self._padding
        return substitute(expr.all_of(*tests), self._at_row) if tests else None

    def add_row(self, block: Block) -> str:
        """Combine `sum0`, `sum1` and so on with a `row` of their windows that is inside."""
        term = substitute(self._window.args[0], dict.fromkeys(self._padding[0], expr.all_of()))
        first = var("first", self._x.extent - self.schedule.windows + 1)
        rows = (self._row(term, {self._x: first + i}, total) for i, total in enumerate(self._sums))
        return "; ".join([f"sum{i} = {block.value(row, self.width)}" for i, row in enumerate(rows)])

    def add_padding(self, block: Block) -> str:
        """The same for a row in the padding. It cannot be skipped: zero times an infinite weight is NaN."""
        row = self._row(self._padding[1], {}, self.identity)
        sums = (expr.apply(self._combine, row, total) for total in self._sums)
        return "; ".join([f"sum{i} = {block.value(total, self.width)}" for i, total in enumerate(sums)])

    def _row(self, term: Expr, place: dict[Any, Size], total: Expr) -> Expr:
        for taps in itertools.product(*(range(hint(tap.extent)) for tap in self._taps)):
            at = self._at_row | place | dict(zip(self._taps, taps, strict=True))
            total = expr.apply(self._combine, substitute(term, at), total)
        return total

    def _store(self, body: Expr) -> Store:
        at_x = Rewriter(self._place | {self._x: var("x", self._x.extent)})
        return Store(self.work.group.root, tuple(map(at_x, self.work.group.index)), at_x(body))

    @property
    def one_output(self) -> Store:
        """The store of the output at `x`, with loops over its own window."""
        return self._store(self._body)

    @property
    def result(self) -> Store:
        """The same for a window whose reduction is in the C variable `total`."""
        total = expr.named("total", self._window.dtype, Index.of(self._channel))
        return self._store(substitute(self._body, {self._window: total}))


FAMILY = Family(
    "windows",
    "elementwise",
    schedules,
    single(Windows),
    pays=_pays,
    chains=("threads", "groups"),
    space=space,
)

"""What elementwise kernels and reductions share: the order of their axes, and the width of their vectors."""

from __future__ import annotations

import math
from functools import cached_property

from gpufsa.core import scalars
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import loads, walk
from gpufsa.core.sizes import Index, Size, Var, hint, product
from gpufsa.workloads.fusion.groups import Group, variables
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.family import Context, Work


def storage_axes(group: Group, context: Context) -> list[Var]:
    """The group's variables, slowest in its root's memory first."""
    return variables(group.index[axis] for axis in context.storage[group.root].order)


def sliding_taps(e: Expr, axis: Var) -> list[Var]:
    """The variables of reductions that move a load the same way as an axis, so that its windows overlap."""
    places = [i.free for load in loads(e) for i in load.args if isinstance(i, Index) and axis in i.free]
    taps = (tap for window in walk(e) if window.op == "reduce" for tap in window.attr[1])
    return [tap for tap in taps if any(tap in place for place in places)]


class MapWork(Work):
    """A group without a matmul."""

    group: Group

    def __init__(self, group: Group, context: Context, kind: str = "elementwise") -> None:
        super().__init__(group, context)
        self.kind, self.axes = kind, storage_axes(group, context)

    @property
    def name(self) -> str:
        return f"{self.kind} {'x'.join(str(hint(size)) for size in self.group.root.shape) or 1}"

    @cached_property
    def has_windows(self) -> bool:
        """Whether neighbouring results reduce overlapping windows, as in a depthwise convolution."""
        return any(sliding_taps(self.group.body, axis) for axis in self.axes[-2:-1])

    def vector_width(self, e: Expr, extent: Size) -> int:
        """How many neighbouring elements of an expression to compute at once."""
        narrow_loads = all(c_types.has_vectors(load.dtype) for load in loads(e))
        if not (c_types.has_vectors(e.dtype) and (narrow_loads or e.dtype.is_float)):
            return 1
        width = self.target.vector_width
        read = [self.storage[load.attr].dtype for load in loads(e) if not load.attr.constant]
        # A window's weights would take too many registers.
        if read and all(dtype.itemsize <= 2 for dtype in read) and not self.has_windows:
            width = max(width, self.profile.maps.narrow_lanes)
        if isinstance(extent, int):
            # Whole vectors need no second, scalar version of the code.
            whole = math.gcd(extent, width)
            if whole >= 4 or extent < 4 * width:
                return whole
        return width if self.profile.partial_vectors or isinstance(extent % width, int) else 1

    def flops(self, body: Expr, rows: Size) -> Size:
        """The body's arithmetic runs for each element, and its reductions once for each of the `rows`."""
        arithmetic = sum(e.dtype.is_float and e.op in scalars.OPERATIONS for e in walk(body))
        summed = (product(e.args[1:]) for e in walk(body) if e.op == "reduce")
        terms = sum(n for n in summed if not (isinstance(n, Index) and n.varying))
        return self.group.root.size * max(arithmetic, 1) + 2 * rows * terms

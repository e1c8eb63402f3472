"""Loading a store's weights long before the store, so that a short kernel waits for memory only once."""

from __future__ import annotations

from typing import NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import operands_first, substitute
from gpufsa.core.sizes import Index
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.codegen.lanes import lane_of, same_in_all_lanes, width_of
from gpufsa.workloads.kernels.family import Store

# Each takes up to eight registers for each store of a work-item.
MAX_LOADS = 3


class EarlyLoad(NamedTuple):
    """The template keeps each `value`, of `width` lanes, in an array with this `name`."""

    name: str
    ctype: str
    value: Expr
    width: int


def with_early_loads(store: Store, subscript: str) -> tuple[list[EarlyLoad], Store]:
    """Some weights that a store always loads, and the store that finds them at a `subscript` of arrays."""

    def always_run(e: Expr) -> list[Expr]:
        return [] if e.op in ("select", "reduce") else [a for a in e.args if isinstance(a, Expr)]

    guard = same_in_all_lanes(expr.as_expr(store.guard))
    loads = (e for e in operands_first(store.value, always_run) if e.op == "load" and e.attr.constant)
    plain = [e for e in loads if not any(isinstance(i, Index) and i.from_data for i in e.args)]
    early: list[EarlyLoad] = []
    kept = {}
    for load in [] if lane_of(guard) else plain[:MAX_LOADS]:
        name, width = f"early{len(early)}", width_of(load)
        early.append(EarlyLoad(name, c_types.register(load.dtype, width), expr.select(guard, load, 0), width))
        kept[load] = expr.named(name + subscript, load.dtype, *[Index.of(lane_of(load))] if width > 1 else [])
    return early, store._replace(value=substitute(store.value, kept))

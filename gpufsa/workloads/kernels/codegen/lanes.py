"""The lanes of a vector, and what indices and tests do across them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpufsa.core import expr
from gpufsa.core.division import Call
from gpufsa.core.expr import Expr, Lifted
from gpufsa.core.rewrite import substitute
from gpufsa.core.sizes import Index, Size, Var, by_varying, non_negative, polynomial, terms_of


class Lane(Var):
    """The position within a vector."""


def lane(width: int) -> Size:
    return Index.of(Lane(width)) if width > 1 else 0


def lane_of(*items: Any) -> Any:
    free = (v for item in items if not isinstance(item, int) for v in item.free)
    return next((v for v in free if isinstance(v, Lane)), None)


def width_of(*items: Any) -> int:
    found = lane_of(*items)
    return found.extent if found else 1


def run_start(offset: Size) -> Size | None:
    """Where the lanes start, if they are neighbours in memory."""
    start = offset - Index.of(lane_of(offset))
    return None if lane_of(start) else start


def row_of_gather(offset: Size) -> Size:
    """What the lanes' offsets have in common, if they differ by looked-up indices. Otherwise zero."""
    own = polynomial(term for term in terms_of(offset) if lane_of(*term[0]))
    is_looked_up = any(isinstance(atom, Lifted) for monomial, _ in terms_of(own) for atom in monomial)
    return offset - own if is_looked_up else 0


def is_multiple(offset: Size, width: int) -> bool:
    return all(coefficient % width == 0 for _, coefficient in terms_of(offset))


def same_in_all_lanes(test: Expr) -> Expr:
    """A test, freed of the lane where whole vectors pass or fail together."""
    if test.op == "and" and lane_of(test):
        return same_in_all_lanes(test.args[0]) & same_in_all_lanes(test.args[1])
    if test.op == "test" and test.attr == ">=" and lane_of(test):
        vectors = test.args[0] // width_of(test)
        return test if lane_of(vectors) else expr.as_expr(vectors >= 0)
    return test


def holds_throughout(test: Expr, axes: Sequence[Var]) -> Expr | None:
    """A test for another's passing at all values of some variables. A linear bound has one worst case."""
    moving = [axis for axis in axes if axis in test.free]
    if not moving:
        return test
    if test.op == "and":
        left, right = (holds_throughout(part, axes) for part in test.args)
        return None if left is None or right is None else left & right
    if test.op != "test" or test.attr != ">=":
        return None
    terms = by_varying(test.args[0])
    for monomial, coefficient in terms.items():
        plain = len(monomial) == 1 and monomial[0] in moving and isinstance(coefficient, int)
        if not plain and any(axis in atom.free for atom in monomial for axis in moving):
            return None
    return substitute(test, {axis: 0 if terms[axis,] > 0 else axis.extent - 1 for axis in moving})


def holds_in_all_lanes(test: Expr) -> Expr | None:
    return holds_throughout(test, [lane_of(test)])


def is_vector_index(size: Size) -> bool:
    """Whether an index can be computed for all lanes at once. Dividing a negative number takes a helper."""
    if any(abs(coefficient) >= 2**31 for _, coefficient in terms_of(size)):
        return False
    calls = [a for monomial, _ in terms_of(size) for a in monomial if isinstance(a, Call) and lane_of(a)]
    return all(
        (call.op in ("min", "max") or non_negative(call.args[0])) and all(map(is_vector_index, call.args))
        for call in calls
    )

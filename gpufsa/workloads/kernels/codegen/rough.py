"""Which divisions and functions may be a little off, because fp16 rounds their results far more coarsely."""

from __future__ import annotations

from collections.abc import Sequence

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import walk
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.steps import steps_after, users_in
from gpufsa.workloads.kernels.family import Context, Store

_OPERATIONS = frozenset(["div", "exp", "erf", "tanh"])
# Near zero these keep only their absolute accuracy. That is all that a GELU needs.
_CANCELLING = ("erf", "tanh")


def operations(stores: Sequence[Store], context: Context) -> set[Expr]:
    """Those that lead to stored halves alone, and through no step function, which would show an error."""
    if context.precision != "fp16" or any(
        context.storage[s.tensor].dtype is not DataType.F16 for s in stores
    ):
        return set()
    wanted = _OPERATIONS.difference(context.target.profile.slow_functions)
    rough, exact = set[Expr](), set[Expr]()
    for store in stores:
        users = users_in(store.value)
        for e in walk(store.value):
            if e.op in wanted and e.dtype is DataType.F32:
                shows = steps_after(e, users) or (e.op in _CANCELLING and not _is_added_to_one(e, users[e]))
                (exact if shows else rough).add(e)
    return rough - exact


def _is_added_to_one(e: Expr, users: Sequence[Expr]) -> bool:
    return bool(users) and all(user.op == "add" and expr.const(1, e.dtype) in user.args for user in users)


def reciprocal(divisor: Expr) -> Expr | None:
    """What to multiply by instead, if a divisor is a number of ordinary size."""
    is_ordinary = divisor.op == "const" and 1e-9 < abs(divisor.value) < 1e9
    return expr.const(1 / divisor.value, divisor.dtype) if is_ordinary else None

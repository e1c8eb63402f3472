"""Scans, sorts and scatters: the routines that several families of operators are built from.

Each function here is the front of a workload in `workloads/kinds/`, and fixes what its
parameters mean.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpufsa.core import expr
from gpufsa.core.errors import InputError, ModelError
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import loads
from gpufsa.core.sizes import Shape, Size, variable
from gpufsa.core.tensor import Map, Tensor, constant, routine
from gpufsa.core.types import DataType
from gpufsa.layer_support.tools import equal

S32, U32, U64 = DataType.S32, DataType.U32, DataType.U64
# Given a row and two positions in it, whether the first goes before the second.
Precedes = Callable[[Size, Size, Size], Expr]


def working_type(dtype: DataType) -> DataType:
    """The type that running totals are kept in."""
    return DataType.F32 if dtype.is_float and dtype.bits < 32 else dtype


def scanned(
    x: Tensor,
    axis: int,
    combine: Callable[[Expr, Expr], Expr],
    start: float,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """Running totals along an axis. `combine` is associative, and `start` is its identity."""

    def stores(index: Shape, before: Expr, after: Expr) -> list[Any]:
        return [(index, expr.cast(before if exclusive else after, x.dtype), True)]

    first = expr.const(start, working_type(x.dtype))
    options = {"axis": axis, "combine": combine, "start": first, "reverse": reverse, "stores": stores}
    return routine("scan", [x], [(x.shape, x.dtype)], **options)[0]


def compacted(flags: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of a vector's true elements, padded to its length, and how many there are."""
    (length,) = flags.shape
    if flags.constant or flags.empty:
        found = np.flatnonzero([] if flags.empty else evaluate(flags))
        return constant(found, S32), constant(len(found), S32)

    def stores(index: Shape, before: Expr, after: Expr) -> list[Any]:
        place = expr.as_index(before, length)
        return [((place,), expr.as_expr(index[0], S32), flags[index]), ((), after, index[0] == length - 1)]

    options = {"axis": 0, "combine": Expr.__add__, "start": expr.const(0, S32), "reverse": False}
    positions, count = routine("scan", [flags], [([length], S32), ((), S32)], stores=stores, **options)
    return positions, count


def last_writers(targets: Tensor, slots: Size) -> Tensor:
    """For each of some slots, the last position in a vector of int32 that names it, or -1."""
    if not (targets.constant and isinstance(slots, int)):
        return routine("claim", [targets], [([slots], S32)])[0]
    # With a constant table, a scatter is a plain map, which folds and does shape arithmetic.
    try:
        named = evaluate(targets)
    except InputError as error:
        raise ModelError("an index is out of range") from error
    table = np.full(slots, -1, np.int32)
    np.maximum.at(table, named, np.arange(len(named), dtype=np.int32))
    return constant(table)


def sort_key(value: Expr) -> Expr:
    """A uint32 that never falls as the value rises. It is exact for types of up to 32 bits."""
    if value.dtype.is_float:
        bits = expr.bitcast(expr.cast(value, DataType.F32), U32)
        size, middle = bits & 0x7FFFFFFF, 1 << 31
        # Both zeros meet in the middle, and every NaN comes after infinity.
        return expr.where(
            size > 0x7F800000, 2**32 - 1, expr.where(bits < middle, middle + size, middle - size)
        )
    low = -(1 << 31) if value.dtype.kind == "i" else 0
    if value.dtype.bits == 64:
        value = expr.apply("minimum", expr.apply("maximum", value, low), low + 2**32 - 1)
    key: Expr = expr.cast(value, U32) ^ -low
    return key


def lower(a: Expr, b: Expr) -> Expr:
    """a < b, where NaN is the highest value."""
    return (a < b) | (equal(a, a) & ~equal(b, b))


def sorted_order(keys: Tensor, keep: Size | Tensor, precedes: Precedes | None = None) -> Tensor:
    """For each row of a uint32 matrix, the positions of its `keep` lowest keys, lowest first.

    Equal keys are ordered by `precedes`, then by position. Where `keep` is a vector with a
    count for each row, the result is as wide as the keys, and undefined past those counts.
    """
    rows, length = keys.shape
    counts = [keep] if isinstance(keep, Tensor) else []
    probe = precedes(*(variable(n) for n in (rows, length, length))) if precedes else 0
    inputs = [keys, *counts, *_loaded(probe)]
    (items,) = routine("sort", inputs, [((2, rows, length), U64)], keep=keep, precedes=precedes)
    width = length if isinstance(keep, Tensor) else keep
    # An item has its key above its position. The second half of the buffer is working space.
    return Map((rows, width), lambda i: expr.cast(items[(0, *i)], S32))


def sorted_values(
    value: Callable[[Size, Size], Expr], shape: Sequence[Size], keep: Size | Tensor, descending: bool = False
) -> Tensor:
    """`sorted_order` for a matrix of any numbers, given by row and position."""
    keys = Map(shape, lambda i: ~sort_key(value(*i)) if descending else sort_key(value(*i)))

    def precedes(row: Size, a: Size, b: Size) -> Expr:
        return lower(value(row, b), value(row, a)) if descending else lower(value(row, a), value(row, b))

    return sorted_order(keys, keep, precedes if value(*keys.index).dtype.bits > 32 else None)


def _loaded(e: Any) -> list[Tensor]:
    return list(dict.fromkeys(load.attr for load in loads(e)))

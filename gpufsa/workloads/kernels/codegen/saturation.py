"""Recognising how quantisation ends: round, add a zero point, clamp, and cast to a narrow integer.

Written out, that takes two conversions, which are slow on GPUs. After clamping, an addition can round.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpufsa.core.expr import Expr
from gpufsa.core.target import Target
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.codegen.c_types import Helper


class Saturation(NamedTuple):
    """`zero` plus the integer from `low` to `high` that is nearest to `value` / `divisor`."""

    value: Expr
    low: int
    high: int
    zero: int
    divisor: float = 1

    def in_c(self, value: str, width: int, helper: Helper) -> str:
        def number(x: float) -> str:
            return c_types.literal(np.float32(x), DataType.F32)

        ends = ", ".join(number(end * self.divisor) for end in (self.low, self.high))
        text = f"{helper('clamped', width)}({value}, {ends})"
        if self.divisor != 1:
            text = f"{helper('quotient', width)}({text}, {number(self.divisor)}, {number(1 / self.divisor)})"
        return f"{helper('nearest', width)}({text}) + ({self.zero})"


def _with_integer(e: Expr, op: str) -> tuple[Expr, int] | None:
    """The operands of an operation on float32 whose second is a small whole number."""
    if e.op != op or e.dtype is not DataType.F32 or e.args[1].op != "const":
        return None
    number = float(e.args[1].value)
    return (e.args[0], int(number)) if number.is_integer() and abs(number) <= 1 << 16 else None


def saturation(e: Expr, target: Target) -> Saturation | None:
    if e.op != "cast" or not e.dtype.is_integer or e.dtype.bits > 16:
        return None
    if not ((upper := _with_integer(e.args[0], "minimum")) and (lower := _with_integer(upper[0], "maximum"))):
        return None
    (shifted, low), high = lower, upper[1]
    rounded, zero = _with_integer(shifted, "add") or (shifted, 0)
    if rounded.op != "round" or not e.dtype.lowest <= low <= high <= e.dtype.highest:
        return None
    value = rounded.args[0]
    # Within the clamp, NVIDIA's division needs none of its checks. Other GPUs may lack a fast fma.
    if (
        target.ptx
        and value.op == "div"
        and value.args[1].op == "const"
        and 1e-20 < value.args[1].value < 1e20
    ):
        return Saturation(value.args[0], low - zero, high - zero, zero, float(value.args[1].value))
    return Saturation(value, low - zero, high - zero, zero)

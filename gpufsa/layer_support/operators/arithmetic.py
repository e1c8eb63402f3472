"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import functools
from collections.abc import Collection

from gpufsa.core import expr
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import same
from gpufsa.core.tensor import Tensor, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import ANY, BOOLS, FLOATS, INTEGERS, NUMBERS, operator
from gpufsa.layer_support.tools import maximum, minimum, one_of


def _unary(name: str, op: str, types: Collection[DataType]) -> None:
    @operator(name, types=types)
    def unary(x: Tensor) -> Tensor:
        return Tensor.apply(op, x)


def _binary(name: str, op: str, types: Collection[DataType], swap: bool = False) -> None:
    @operator(name, since=7, types=types)
    def binary(a: Tensor, b: Tensor) -> Tensor:
        return Tensor.apply(op, b, a) if swap else Tensor.apply(op, a, b)


for _name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh"):
    _unary(_name, _name.lower(), FLOATS)
for _name in ("Acosh", "Atanh", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Floor", "Ceil"):
    _unary(_name, _name.lower(), FLOATS)
_unary("Round", "round", FLOATS)
_unary("IsNaN", "isnan", FLOATS)
_unary("Abs", "abs", NUMBERS)
_unary("Neg", "neg", NUMBERS)
_unary("Not", "not", BOOLS)
_unary("BitwiseNot", "not", INTEGERS)
_binary("Div", "div", NUMBERS)
for _name in ("And", "Or", "Xor"):
    _binary(_name, _name.lower(), BOOLS)
    _binary(f"Bitwise{_name}", _name.lower(), INTEGERS)
_binary("Equal", "eq", ANY)
_binary("Less", "lt", NUMBERS)
_binary("LessOrEqual", "le", NUMBERS)
_binary("Greater", "lt", NUMBERS, swap=True)
_binary("GreaterOrEqual", "le", NUMBERS, swap=True)


@operator("Reciprocal", types=FLOATS)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Sign", types=NUMBERS)
def sign(x: Tensor) -> Tensor:
    return pointwise(lambda v: expr.where(v > 0, expr.const(1, x.dtype), expr.where(v < 0, -1, v)), x)


@operator("IsInf", types=FLOATS)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    wanted = ((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive))
    return Tensor.apply("isinf", x) & wanted


@operator("BitShift", types=INTEGERS)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return x << y if one_of("direction", direction, ("LEFT", "RIGHT")) == "LEFT" else x >> y


@operator("Mod", types=NUMBERS)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    def floored(x: Expr, y: Expr) -> Expr:
        r = expr.apply("rem", x, y)
        r = expr.where(((r < 0) & (y > 0)) | ((r > 0) & (y < 0)), r + y, r)
        if r.dtype.is_float:
            # A zero takes the divisor's sign too.
            r = expr.where(expr.apply("eq", r, 0), expr.where(y < 0, -abs(r), abs(r)), r)
        return r

    return Tensor.apply("rem", a, b) if fmod else pointwise(floored, a, b)


@operator("Pow", since=7, types=NUMBERS)
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = evaluate(y).item() if y.constant and same(y.size, 1) else None

    def element(base: Expr, e: Expr) -> Expr:
        if exponent in (1, 2, 3, 4):
            return functools.reduce(Expr.__mul__, [base] * int(exponent))
        if base.dtype.is_float or e.dtype.is_integer:
            return expr.apply("pow", base, expr.cast(e, base.dtype))
        return expr.cast(expr.apply("pow", expr.cast(base, e.dtype), e), base.dtype)

    return pointwise(element, x, y)


@operator("Sum", types=NUMBERS)
def total(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, others, first)


@operator("Mean", types=FLOATS)
def average(first: Tensor, *others: Tensor) -> Tensor:
    return total(first, *others) / (len(others) + 1)


@operator("Max", types=NUMBERS)
def greatest(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(maximum, others, first)


@operator("Min", types=NUMBERS)
def smallest(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(minimum, others, first)


@operator("Clip", types=NUMBERS)
def clip_by_attributes(x: Tensor, *, min: float = -3.4028234e38, max: float = 3.4028234e38) -> Tensor:
    return minimum(maximum(x, min), max)


@operator("Clip", since=11, types=NUMBERS)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@operator("Where", types=BOOLS)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pointwise(expr.where, condition, x, y)

"""Conversions between element types."""

from __future__ import annotations

import ml_dtypes

from gpufsa.core import expr
from gpufsa.core.errors import UnsupportedError
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import require
from gpufsa.core.tensor import Tensor, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import operator
from gpufsa.layer_support.tools import maximum, minimum, one_of


def _numeric(code: int) -> DataType:
    dtype = DataType.from_onnx(code)
    if dtype.kind == "o":
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return dtype


def _power_of_two(v: Expr, saturate: bool, round_mode: str) -> Expr:
    """A value as float8e8m0. It works on the bits, since the least value is a denormal float32."""
    wide = v.dtype is DataType.F64
    fraction, bias = (52, 1023) if wide else (23, 127)
    bits = expr.bitcast(abs(v), DataType.U64 if wide else DataType.U32)
    carry = {"up": (1 << fraction) - 1, "down": 0, "nearest": 1 << fraction - 1}[round_mode]
    code = expr.cast((bits + carry) >> fraction, DataType.S32) + (127 - bias)
    least = (bias - 127) << fraction if wide else 1 << 22
    if not wide:
        first_of_next = {"up": least + 1, "down": 2 * least, "nearest": least * 3 // 2}[round_mode]
        code = expr.where(bits < 2 * least, expr.cast(bits >= first_of_next, DataType.S32), code)
    if saturate:
        code = expr.where(expr.apply("isnan", v), 255, minimum(maximum(code, 0), 254))
    else:
        code = expr.where((bits < least) | (code > 254) | expr.apply("isnan", v), 255, code)
    return expr.bitcast(expr.cast(code, DataType.U8), DataType.F8E8M0)


def converted(v: Expr, dtype: DataType, saturate: bool = True, round_mode: str = "up") -> Expr:
    """One value, as Cast converts it. The options concern only the 8-bit floats."""
    if v.dtype is dtype or not (dtype.is_float and dtype.bits == 8):
        return expr.cast(v, dtype)
    v = v if v.dtype is DataType.F64 else expr.cast(v, DataType.F32)
    if dtype is DataType.F8E8M0:
        return _power_of_two(v, saturate, round_mode)
    limit = float(ml_dtypes.finfo(dtype.numpy).max)
    return expr.cast(minimum(maximum(v, -limit), limit) if saturate else v, dtype)


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = _numeric(to)
    one_of("round_mode", round_mode, ("up", "down", "nearest"))
    if x.dtype is dtype:
        return x
    return pointwise(lambda v: converted(v, dtype, bool(saturate), round_mode), x)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=like.dtype.code, saturate=saturate, round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = _numeric(to)
    require(dtype.bits == x.dtype.bits, f"{x.dtype} and {dtype} differ in width")
    return pointwise(lambda v: expr.bitcast(v, dtype), x)

"""Random operators. A number is a hash of a key and its position, so these are plain maps.

The hash is SplitMix64 (Steele, Lea and Flood, 2014). Each run gives each layer a new key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import ml_dtypes

from gpufsa.core import expr
from gpufsa.core.division import flatten
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require
from gpufsa.core.tensor import Map, RandomKey, Tensor, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.operators.scans import cumulative
from gpufsa.layer_support.registry import FLOATS, Context, operator
from gpufsa.layer_support.routines import working_type
from gpufsa.layer_support.tools import astype, equal, exp, log, minimum, reduced, scalar, sqrt, widened

F32, U64 = DataType.F32, DataType.U64


def _random(
    shape: Sequence[Size], seed: float | None, context: Context, element: Callable[[Expr], Expr]
) -> Tensor:
    """A tensor whose every element is made from 64 random bits of its own."""
    key = RandomKey(context.layer.origin, seed)

    def hashed(i: Shape) -> Expr:
        bits = key[()] + expr.as_expr(flatten(i, shape), U64) * 0x9E3779B97F4A7C15
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> shift)) * factor
        return element(bits ^ (bits >> 31))

    return Map(shape, hashed)


def _fraction(bits: Expr, digits: int, dtype: DataType) -> Expr:
    """The top `digits` bits, as a number from 0 up to but not including 1."""
    return expr.cast(bits >> 64 - digits, dtype) * 2.0**-digits


def _unit(bits: Expr, dtype: DataType) -> Expr:
    """A uniform number in [0, 1) that stays below 1 when it is rounded to `dtype`."""
    return _fraction(bits, ml_dtypes.finfo(dtype.numpy).nmant + 1, working_type(dtype))


def _float_type(code: int) -> DataType:
    dtype = DataType.from_onnx(code)
    require(dtype.is_float, f"its output would be {dtype}, but must be a float type")
    return dtype


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    kind = _float_type(dtype)
    return _random(shape, seed, context, lambda bits: expr.cast(_unit(bits, kind) * (high - low) + low, kind))


@operator("RandomNormal")
def random_normal(
    *,
    shape: Sequence[Size],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    kind = _float_type(dtype)

    def box_muller(bits: Expr) -> Expr:
        # The radius gets 32 bits and is never zero, so the tails reach 6.7 deviations.
        near = minimum(_fraction(bits, 32, working_type(kind)) + 2.0**-33, 1)
        angle = _fraction(bits << 32, 32, working_type(kind)) * (2 * math.pi)
        return expr.cast(sqrt(-2 * log(near)) * expr.apply("cos", angle) * scale + mean, kind)

    return _random(shape, seed, context, box_muller)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    return random_uniform(
        shape=x.shape, dtype=dtype or x.dtype.code, low=low, high=high, seed=seed, context=context
    )


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Tensor:
    return random_normal(
        shape=x.shape, dtype=dtype or x.dtype.code, mean=mean, scale=scale, seed=seed, context=context
    )


@operator("Bernoulli", types=FLOATS)
def bernoulli(p: Tensor, *, dtype: int | None = None, seed: float | None = None, context: Context) -> Tensor:
    draws = _random(p.shape, seed, context, lambda bits: _unit(bits, working_type(p.dtype)))
    return astype(draws < widened(p), DataType.from_onnx(dtype) if dtype else p.dtype)


@operator("Multinomial", types=FLOATS)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, context: Context
) -> Tensor:
    kind = DataType.from_onnx(dtype)
    require(kind in (DataType.S32, DataType.S64), f"its output would be {kind}, but must be int32 or int64")
    require(logits.rank == 2, f"it needs a matrix of batch by classes, not {logits.info}")
    batch, classes = logits.shape
    require(classes != 0, "there are no classes to draw from")

    def weight(logit: Expr, top: Expr) -> Expr:
        share = expr.where(equal(logit, top), 1, exp(logit - top))
        return expr.cast(expr.where(share > 0, share * 2.0**32, 0), U64)

    # Integer totals are exact in any order, so a class of weight zero is never drawn.
    totals = cumulative("sum", pointwise(weight, widened(logits), reduced("max", widened(logits), [1])), 1)
    bits = _random((batch, sample_size), seed, context, lambda bits: bits)
    draws = Map(bits.shape, lambda i: expr.apply("rem", bits[i], totals[i[0], classes - 1]))

    def drawn(i: Shape) -> Expr:
        return expr.reduce("sum", [classes - 1], lambda k: expr.cast(totals[i[0], k[0]] <= draws[i], kind))

    return Map(draws.shape, drawn)


@operator("Dropout", since=7, types=FLOATS)
def dropout_for_inference(x: Tensor, *, ratio: float = 0.5, context: Context) -> tuple[Tensor, Tensor]:
    return x, Map(x.shape, lambda _: expr.const(1, DataType.BOOL if context.since(10) else x.dtype))


@operator("Dropout", since=12, types=FLOATS)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    context: Context,
) -> tuple[Tensor, Tensor]:
    if training_mode is None or (training_mode.constant and not evaluate(training_mode).item()):
        return dropout_for_inference(x, context=context)

    def dropped_share(_: Shape) -> Expr:
        share = expr.const(0.5, F32) if ratio is None else expr.cast(scalar("ratio", ratio), F32)
        share = expr.where(scalar("training_mode", training_mode), share, 0)
        return expr.check((share >= 0) & (share < 1), share, "ratio must be at least 0 and below 1")

    share = Map((), dropped_share)
    mask = _random(x.shape, seed, context, lambda bits: _unit(bits, F32)) >= share
    wide = widened(x)
    return astype(wide * astype(mask, wide.dtype) / (1 - astype(share, wide.dtype)), x.dtype), mask

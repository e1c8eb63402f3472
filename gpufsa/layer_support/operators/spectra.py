"""Fourier transforms, as matrix products, and mel filters. A last axis holds real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.host import size_from
from gpufsa.core.sizes import Shape, Size, hint, require
from gpufsa.core.tensor import Contraction, Map, Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import FLOATS, INTEGERS, Context, Sizes, operator
from gpufsa.layer_support.tools import (
    along,
    astype,
    axis_of,
    equal,
    floor,
    permuted,
    replaced,
    reshaped,
    scalar,
    single,
    widened,
)

# A longer transform is split into shorter ones, since its matrix grows with the square.
DIRECT_LENGTH = 1024
# A factor that most lengths in use have, dynamic ones too, and the length from which splitting it off pays.
RADIX, RADIX_LENGTH = 16, 512
# From signals, the length, the number of bins, the exponent's sign and the parts of a result.
Transform = Callable[[Tensor, Size, Size, int, int], Tensor]


def _root(power: Expr, length: Size, sign: int, part: Size, dtype: DataType) -> Expr:
    """A part of exp(sign * 2 pi i * power / length), exact at quarter turns."""
    quarters = power * 4
    quadrant = (quarters + length // 2) / length
    angle = expr.cast(quarters - quadrant * length, dtype) / length * (math.pi / 2)
    # The sine is the cosine of a quarter turn less.
    turns = quadrant + expr.as_expr(part) * (4 - sign)
    size = expr.where(equal(turns & 1, 0), expr.apply("cos", angle), expr.apply("sin", angle))
    return expr.where(equal((turns + 1) & 2, 0), size, -size)


def _roots(length: Size, sign: int, dtype: DataType) -> Tensor:
    return Map([length, 2], lambda i: _root(expr.as_expr(i[0]), length, sign, i[1], dtype))


def _share(factors: Tensor, at: Shape, source: Size, result: Size) -> Expr:
    """What one part of a number adds to one part of its product with a complex factor."""
    value = factors[(*at, (source + result) % 2)]
    return expr.where(source > result, -value, value)


def _times(x: Tensor, factors: Tensor, parts: int = 2) -> Tensor:
    """Complex products. `factors` covers the last axes of x, which is cut to its size."""
    axes = factors.rank - 1

    def element(i: Shape) -> Expr:
        *at, result = i
        sources = range(hint(x.shape[-1]))
        terms = [x[(*at, source)] * _share(factors, tuple(at[-axes:]), source, result) for source in sources]
        return sum(terms[1:], terms[0])

    return Map((*x.shape[: -axes - 1], *factors.shape[:-1], parts), element)


def _direct(x: Tensor, length: Size, bins: Size, sign: int, parts: int) -> Tensor:
    """A transform as one matrix product."""
    roots, summed = _roots(length, sign, x.dtype), (min(x.shape[-2], length), x.shape[-1])
    matrix = Map((*summed, bins, parts), lambda i: _share(roots, (i[0] * i[2] % length,), i[1], i[3]))
    shape = (*x.shape[:-2], bins, parts)
    return Contraction(shape, summed, lambda i, k: (x[(*i[:-2], *k)], matrix[(*k, *i[-2:])]))


def _factored(x: Tensor, short: Size, long: Size, sign: int, parts: int, transform: Transform) -> Tensor:
    """Cooley and Tukey: `transform` every long-th sample, rotate, and `transform` across those results."""
    batch, length = x.shape[:-2], short * long

    def sample(i: Shape) -> Expr:
        t = i[-2] * long + i[-3]
        return expr.select(t < x.shape[-2], x[(*i[:-3], t, i[-1])], 0)

    first = transform(Map((*batch, long, short, x.shape[-1]), sample), short, short, sign, 2)
    twiddles = Map((long, short, 2), lambda i: _root(expr.as_expr(i[0] * i[1]), length, sign, i[2], x.dtype))
    rotated = permuted(_times(first, twiddles), [*range(len(batch)), *(len(batch) + i for i in (1, 0, 2))])
    second = transform(rotated, long, long, sign, parts)
    return Map((*batch, length, parts), lambda i: second[(*i[:-2], i[-2] % short, i[-2] // short, i[-1])])


def _chirped(x: Tensor, length: Size, bins: Size, sign: int, parts: int) -> Tensor:
    """Bluestein: any transform is a convolution with a chirp, and that may be padded to a square length."""
    side = size_from(expr.apply("sqrt", expr.as_expr(2 * length, DataType.F64)) + 1, at_least=2)
    padded = side * side

    def chirp_at(t: Expr, sign: int, part: Size) -> Expr:
        return _root(expr.apply("rem", t * t, 2 * length), 2 * length, sign, part, x.dtype)

    def chirp(count: Size) -> Tensor:
        return Map([count, 2], lambda i: chirp_at(expr.as_expr(i[0]), sign, i[1]))

    def conjugate_both_ways(i: Shape) -> Expr:
        t = expr.as_expr(i[0])
        return chirp_at(expr.where(t < length, t, padded - t), -sign, i[1]) / padded

    def transformed(signals: Tensor, sign: int) -> Tensor:
        return _factored(signals, side, side, sign, 2, _direct)

    spectra = transformed(_times(x, chirp(min(x.shape[-2], length))), -1)
    response = transformed(Map([padded, 2], conjugate_both_ways), -1)
    return _times(transformed(_times(spectra, response), 1), chirp(bins), parts)


def _first_factor(length: Size) -> int:
    """The length of the shorter transforms that one is split into, or 1."""
    if isinstance(length, int) and length > DIRECT_LENGTH:
        return max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    return RADIX if length >= RADIX_LENGTH and length % RADIX == 0 and length <= RADIX * DIRECT_LENGTH else 1


def _transform(x: Tensor, length: Size, bins: Size, sign: int, parts: int = 2) -> Tensor:
    """The first `bins` outputs for signals along the last axis but one, cut or padded to `length`."""
    if (short := _first_factor(length)) > 1:
        whole = _factored(x, short, length // short, sign, parts, _transform)
        return Map((*x.shape[:-2], bins, parts), whole.__getitem__)
    return (_direct if length <= DIRECT_LENGTH else _chirped)(x, length, bins, sign, parts)


def _mirrored(x: Tensor, length: Size) -> Tensor:
    """The whole spectrum of a real signal, from its first half."""

    def element(i: Shape) -> Expr:
        upper = i[-2] > length // 2
        k = expr.as_index(expr.where(upper, expr.as_expr(length - i[-2]), i[-2]))
        value = expr.select(k < x.shape[-2], x[(*i[:-2], k, i[-1])], 0)
        return expr.where(expr.all_of(upper, i[-1] == 1), -value, value)

    return Map((*x.shape[:-2], length, x.shape[-1]), element)


def _check_signal(x: Tensor) -> None:
    require(x.rank >= 2, f"the input {x.info} has no signal axis")
    require(x.shape[-1] <= 2 and x.shape[-1] >= 1, f"the last axis of {x.info} is not real or complex parts")


@operator("DFT", types=FLOATS)
def dft(
    x: Tensor,
    dft_length: Sizes | None = None,
    axis: Sizes | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Tensor:
    _check_signal(x)
    chosen = axis_of(single("axis", axis) if axis else -2 if context.since(20) else 1, x.rank)
    require(chosen != x.rank - 1, "the last axis holds real and imaginary parts, not a signal")
    order = [*replaced(range(x.rank - 1), chosen), chosen, x.rank - 1]
    signal, size, to_real = permuted(widened(x), order), x.shape[chosen], bool(inverse and onesided)
    length = single("dft_length", dft_length) if dft_length else 2 * (size - 1) if to_real else size
    require(length >= 1, f"the transform's length is {length}")
    if inverse:
        y = (
            _transform(_mirrored(signal, length) if to_real else signal, length, length, 1, 2 - to_real)
            / length
        )
    else:
        y = _transform(signal, length, length // 2 + 1 if onesided else length, -1)
    return astype(permuted(y, sorted(range(x.rank), key=order.__getitem__)), x.dtype)


@operator("STFT", types=FLOATS)
def stft(
    signal: Tensor,
    frame_step: Sizes,
    window: Tensor | None = None,
    frame_length: Sizes | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    # PyTorch's exporter leaves out the axis of parts.
    x = widened(reshaped(signal, (*signal.shape, 1)) if signal.rank == 2 else signal)
    _check_signal(x)
    require(x.rank == 3, f"the signal {signal.info} is not a batch of signals")
    step, samples = single("frame_step", frame_step), x.shape[1]
    length = (
        single("frame_length", frame_length) if frame_length else samples if window is None else window.size
    )
    require(step >= 1, f"frame_step is {step}, but must be positive")
    require(length >= 1 and length <= samples, f"frames of {length} do not fit a signal of {samples}")
    shape = (x.shape[0], (samples - length) // step + 1, length, x.shape[2])
    frames: Tensor = Map(shape, lambda i: x[i[0], i[1] * step + i[2], i[3]])
    if window is not None:
        require(window.size == length, f"the window is {window.info}, but frames have {length} samples")
        frames = frames * along(widened(window), 2, 4)
    return astype(_transform(frames, length, length // 2 + 1 if onesided else length, -1), signal.dtype)


@operator("MelWeightMatrix", types=INTEGERS)
def mel_weights(
    num_mel_bins: Sizes,
    dft_length: Sizes,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length = single("num_mel_bins", num_mel_bins), single("dft_length", dft_length)
    given = {
        "sample_rate": sample_rate,
        "lower_edge_hertz": lower_edge_hertz,
        "upper_edge_hertz": upper_edge_hertz,
    }
    rate, lower, upper = (expr.cast(scalar(*item), DataType.F32) for item in given.items())
    # The mel scale, without the constant factor that cancels.
    low, high = (expr.apply("log1p", hertz / 700) for hertz in (lower, upper))

    def edge(i: Shape) -> Expr:
        return floor(700 * expr.apply("expm1", (high - low) / (bands + 2) * i[0] + low) * (length + 1) / rate)

    edges = Map([bands + 2], edge)

    def element(i: Shape) -> Expr:
        left, peak, right = (edges[i[1] + k] for k in range(3))
        at = expr.as_expr(i[0], DataType.F32)
        slope = expr.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return expr.where(equal(at, peak), 1, expr.where((at > left) & (at < right), slope, 0))

    return astype(Map([length // 2 + 1, bands], element), DataType.from_onnx(output_datatype))

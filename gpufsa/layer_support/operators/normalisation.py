"""Softmax and the normalisations. Statistics are taken in float32 at least."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpufsa.core.sizes import require
from gpufsa.core.tensor import Softmax, Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.operators.views import flatten
from gpufsa.layer_support.registry import FLOATS, operator
from gpufsa.layer_support.tools import (
    along,
    astype,
    axis_of,
    exp,
    log,
    mean,
    reduced,
    reshaped,
    sqrt,
    widened,
)


def softmax(x: Tensor, axis: int) -> Tensor:
    weights = exp(widened(x) - reduced("max", widened(x), [axis]))
    y = astype(weights * (1 / reduced("sum", weights, [axis])), x.dtype)
    return Softmax(x, axis, y.__getitem__)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = widened(x) - reduced("max", widened(x), [axis])
    return astype(shifted - log(reduced("sum", exp(shifted), [axis])), x.dtype)


def define_along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    """Before opset 13 these operators treat all axes from `axis` on as one."""

    @operator(name, since=13, types=FLOATS)
    def one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis_of(axis, x.rank))

    @operator(name, types=FLOATS)
    def trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        if axis_of(axis, x.rank) == x.rank - 1:
            return function(x, x.rank - 1)
        return reshaped(function(flatten(x, axis=axis), 1), x.shape)


define_along_axis("Softmax", softmax)
define_along_axis("LogSoftmax", log_softmax)


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    centre = mean(widened(x), axes)
    centred = widened(x) - centre
    inverse = 1 / sqrt(mean(centred * centred, axes) + epsilon)
    return centred * inverse, centre, inverse


@operator("LayerNormalization", types=FLOATS)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, centre, inverse = standardised(x, range(axis_of(axis, x.rank), x.rank), epsilon)
    y = y * astype(scale, y.dtype)
    y = y if bias is None else y + astype(bias, y.dtype)
    stash = DataType.from_onnx(stash_type)
    return astype(y, x.dtype), astype(centre, stash), astype(inverse, stash)


@operator("BatchNormalization", since=7, types=FLOATS)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    require(x.rank >= 2, f"the input {x.info} has no channel axis")
    wide = widened(x)
    scale, bias, centre, variance = (astype(t, wide.dtype) for t in (scale, bias, centre, variance))
    gain = scale / sqrt(variance + epsilon)
    return astype(wide * along(gain, 1, x.rank) + along(bias - centre * gain, 1, x.rank), x.dtype)

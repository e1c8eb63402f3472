"""Convolution."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require
from gpufsa.core.tensor import Contraction, Tensor
from gpufsa.core.types import show_shape
from gpufsa.layer_support.operators.convolution_parts import plain_weights
from gpufsa.layer_support.registry import FLOATS, Context, operator
from gpufsa.layer_support.tools import along, reshaped
from gpufsa.layer_support.windows import Window, window


def convolve(x: Tensor, w: Tensor, geometry: Window, group: int) -> Tensor:
    """The convolution itself, without bias, on checked shapes."""
    filters = w.shape[0] // group

    def factors(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        (image, g, f), (*tap, channel) = i[:3], k
        source = geometry.source(i[3:], tap)
        pixel = x[(image, g * w.shape[1] + channel, *source)]
        padded = expr.select(expr.inside(source, x.shape[2:]), pixel, 0)
        return padded, w[(g * filters + f, channel, *tap)]

    shape = (x.shape[0], group, filters, *geometry.output)
    y = Contraction(shape, (*geometry.kernel, w.shape[1]), factors)
    return reshaped(y, (x.shape[0], w.shape[0], *geometry.output))


def check_kernel(x: Tensor, w: Tensor, kernel_shape: list[int] | None) -> None:
    require(x.rank == w.rank >= 3, f"input {x.info} and weights {w.info} need one rank of 3 or more")
    if kernel_shape and w.static:
        require(tuple(kernel_shape) == w.shape[2:], f"kernel_shape {kernel_shape} is not that of {w.info}")


def check_filters(x: Tensor, w: Tensor, group: int, kernel_shape: list[int] | None, name: str) -> None:
    """Check weights against the input, which the model calls `name`."""
    check_kernel(x, w, kernel_shape)
    require(group >= 1 and w.shape[0] % group == 0, f"{w.shape[0]} filters do not form {group} groups")
    require(
        w.shape[1] * group == x.shape[1],
        f"weights have {w.shape[1] * group} input channels, but input {name!r} has {x.shape[1]}"
        f" (shape {show_shape(x.shape)})",
    )


def check_bias(bias: Tensor | None, filters: Size) -> None:
    if bias is not None:
        require(bias.size == filters, f"the bias is {bias.info}, but there are {filters} filters")


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    check_bias(bias, y.shape[1])
    return y if bias is None else y + along(bias, 1, y.rank)


@operator("Conv", types=FLOATS)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    weights_reshaped: bool = False,
    context: Context,
) -> Tensor:
    if weights_reshaped:
        w, bias = plain_weights(w, bias, x.shape[1] // group, kernel_shape)
    source = context.layer.inputs[0]
    check_filters(x, w, group, kernel_shape, source.name if source else "")
    geometry = window(x.shape[2:], w.shape[2:], auto_pad, pads, strides, dilations)
    return with_bias(convolve(x, w, geometry, group), bias)

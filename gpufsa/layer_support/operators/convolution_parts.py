"""Compute Library's parts of a convolution, and the convolution with unshared weights."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.division import flatten, smaller, unflatten
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, ceil_div, product, require
from gpufsa.core.tensor import Contraction, Map, Tensor
from gpufsa.layer_support.registry import FLOATS, operator
from gpufsa.layer_support.windows import window


def _check_shape(name: str, tensor: Tensor, shape: Shape) -> None:
    fits = tensor.rank == len(shape) and all(a == b for a, b in zip(tensor.shape, shape, strict=True))
    require(fits, f"{name} is {tensor.info}, but needs the shape {shape}")


@operator("WeightsReshape", types=FLOATS)
def weights_reshape(w: Tensor, bias: Tensor | None = None) -> Tensor:
    require(w.rank in (4, 5), f"weights are {w.info}, but need 4 axes, or 5 if unshared")
    *banks, filters = w.shape[:-3]
    depth = product(w.shape[-3:])
    if bias is not None:
        require(bias.dtype is w.dtype, f"a {bias.dtype} bias cannot be a row of {w.dtype} weights")
        _check_shape("the bias", bias, w.shape[:-3])

    def element(i: Shape) -> Expr:
        *bank, row, f = i
        weight = w[(*bank, f, *unflatten(smaller(row, depth - 1), w.shape[-3:]))]
        return weight if bias is None else expr.select(row < depth, weight, bias[(*bank, f)])

    return Map((*banks, depth + (bias is not None), filters), element)


def plain_weights(
    matrix: Tensor, bias: Tensor | None, channels: Size, kernel_shape: list[int] | None, rank: int = 2
) -> tuple[Tensor, Tensor | None]:
    """The weights and bias that WeightsReshape made a matrix of."""
    require(kernel_shape, "reshaped weights need kernel_shape")
    require(matrix.rank == rank, f"reshaped weights need {rank} axes, but are {matrix.info}")
    bank = (channels, *(kernel_shape or ()))
    depth, leading = product(bank), (*matrix.shape[:-2], matrix.shape[-1])
    if not bool(matrix.shape[-2] == depth):
        require(matrix.shape[-2] == depth + 1, f"{matrix.info} needs {depth} rows, or one more for a bias")
        require(bias is None, "the reshaped weights hold a bias already")
        bias = Map(leading, lambda i: matrix[(*i[:-1], depth, i[-1])])

    def element(i: Shape) -> Expr:
        return matrix[(*i[: rank - 2], flatten(i[rank - 1 :], bank), i[rank - 2])]

    return Map((*leading, *bank), element), bias


@operator("Transpose1xW")
def transpose_1xw(x: Tensor) -> Tensor:
    require(x.rank == 2, f"it needs a matrix, not {x.info}")
    (rows, columns), width = x.shape, 16 // x.dtype.itemsize

    def element(i: Shape) -> Expr:
        column = i[0] * width + i[1] % width
        return expr.select(column < columns, x[i[1] // width, column], 0)

    return Map((ceil_div(columns, width), rows * width), element)


@operator("LocallyConnected", types=FLOATS)
def locally_connected(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    weights_reshaped: bool = False,
) -> Tensor:
    require(x.rank == 4, f"the input is {x.info}, but needs 4 axes")
    if weights_reshaped:
        w, bias = plain_weights(w, bias, x.shape[1], kernel_shape, rank=3)
    require(w.rank == 5, f"weights are {w.info}, but need 5 axes, the first for the output's positions")
    geometry = window(x.shape[2:], kernel_shape or w.shape[3:], auto_pad, pads, strides, dilations)
    _check_shape("the weight tensor", w, (product(geometry.output), w.shape[1], x.shape[1], *geometry.kernel))

    def factors(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        (image, f, *position), (channel, *tap) = i, k
        source = geometry.source(position, tap)
        pixel = expr.select(expr.inside(source, x.shape[2:]), x[(image, channel, *source)], 0)
        return pixel, w[(flatten(position, geometry.output), f, channel, *tap)]

    y = Contraction((x.shape[0], w.shape[1], *geometry.output), w.shape[2:], factors)
    return y if bias is None else y + _per_position(bias, y)


def _per_position(bias: Tensor, y: Tensor) -> Tensor:
    """A bias of (positions, filters), shaped to be added to the output y."""
    _check_shape("the bias", bias, (product(y.shape[2:]), y.shape[1]))
    return Map(y.shape[1:], lambda i: bias[flatten(i[1:], y.shape[2:]), i[0]])

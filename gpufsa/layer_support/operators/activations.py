"""Activation functions. Each stays finite however large its input."""

from __future__ import annotations

import math

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.tensor import Tensor, pointwise
from gpufsa.layer_support.registry import FLOATS, NUMBERS, operator
from gpufsa.layer_support.tools import astype, erf, exp, maximum, minimum, one_of, real, tanh


@operator("Relu", types=NUMBERS)
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@operator("LeakyRelu", types=FLOATS)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return pointwise(lambda v: expr.where(v < 0, v * alpha, v), x)


@operator("PRelu", since=7, types=NUMBERS)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(lambda v, s: expr.where(v < 0, v * s, v), x, slope)


@operator("ThresholdedRelu", types=FLOATS)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pointwise(lambda v: expr.where(v > alpha, v, 0), x)


@operator("Elu", types=FLOATS)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pointwise(lambda v: expr.where(v < 0, alpha * expr.apply("expm1", v), v), x)


@operator("Selu", types=FLOATS)
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.0507010) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("Celu", types=FLOATS)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return maximum(x, 0) + minimum(alpha * Tensor.apply("expm1", x / alpha), 0)


@operator("Sigmoid", types=FLOATS)
def sigmoid(x: Tensor) -> Tensor:
    return pointwise(lambda v: 1 / (1 + exp(-v)), x)


@operator("HardSigmoid", types=FLOATS)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return pointwise(lambda v: minimum(maximum(v * alpha + beta, 0), 1), x)


@operator("HardSwish", types=FLOATS)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish", types=FLOATS)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x * alpha)


@operator("Softplus", types=FLOATS)
def softplus(x: Tensor) -> Tensor:
    return pointwise(lambda v: maximum(v, 0) + expr.apply("log1p", exp(-abs(v))), x)


@operator("Softsign", types=FLOATS)
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Mish", types=FLOATS)
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@operator("Gelu", types=FLOATS)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if one_of("approximate", approximate, ("none", "tanh")) == "none":
        return pointwise(lambda v: 0.5 * v * (1 + erf(v * math.sqrt(0.5))), x)
    slope = math.sqrt(2 / math.pi)
    return pointwise(lambda v: 0.5 * v * (1 + tanh(slope * (v + 0.044715 * v * v * v))), x)


@operator("Shrink", types=NUMBERS)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    def element(v: Expr, level: Expr) -> Expr:
        return expr.where(level > lambd, v - bias, expr.where(level < -lambd, v + bias, 0))

    # Integers stay exact unless the bias has a fraction.
    return astype(pointwise(element, real(x) if bias % 1 else x, real(x)), x.dtype)

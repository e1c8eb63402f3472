"""The `activation` attribute of the operator API: Compute Library's functions, as ONNX's operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from gpufsa.core.errors import ModelError, UnsupportedError
from gpufsa.core.tensor import Tensor
from gpufsa.layer_support.operators import activations
from gpufsa.layer_support.tools import maximum, minimum, one_of, sqrt, tanh

OPERATORS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "SquaredDiff", "Pow", "PRelu", "ComplexMul"}
    | {"Conv", "Gemm", "MatMul", "LocallyConnected"}
)


def _bounded(x: Tensor, high: float, low: float = 0) -> Tensor:
    if x.dtype.is_integer:
        if high % 1 or low % 1:
            raise UnsupportedError(f"the bounds {low} and {high} are not integers, but the data is {x.dtype}")
        high, low = (min(max(bound, x.dtype.lowest), x.dtype.highest) for bound in (high, low))
    return minimum(maximum(x, low), high)


_ON_NUMBERS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "abs": lambda x: abs(x),
    "square": lambda x: x * x,
    "relu": activations.relu,
    "bounded_relu": lambda x, a: _bounded(x, a),
    "lu_bounded_relu": lambda x, a, b: _bounded(x, a, b),
}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **_ON_NUMBERS,
    "sqrt": lambda x: sqrt(x),
    "linear": lambda x, a, b: x * a + b,
    "leaky_relu": lambda x, a=0.01: activations.leaky_relu(x, alpha=a),
    "soft_relu": activations.softplus,
    "elu": lambda x, a=1.0: activations.elu(x, alpha=a),
    "logistic": activations.sigmoid,
    "tanh": lambda x, a=1.0, b=1.0: tanh(x * b) * a,
    "hard_swish": activations.hard_swish,
    "gelu": lambda x: activations.gelu(x),
}


def activated(x: Tensor, activation: Any) -> Tensor:
    """Apply None, a function's name, or a tuple of its name and its parameters a and b."""
    if activation is None:
        return x
    name, *parameters = [activation] if isinstance(activation, str) else activation
    function = FUNCTIONS[one_of("activation", name, FUNCTIONS)]
    if not (x.dtype.is_float or name in _ON_NUMBERS):
        raise UnsupportedError(f"the activation {name} needs floats or quantised values, not {x.dtype}")
    try:
        inspect.signature(function).bind(x, *parameters)
    except TypeError as error:
        raise ModelError(f"the parameters {parameters} do not fit the activation {name}: {error}") from error
    return function(x, *map(float, parameters))

"""A call of the operator API: ONNX's definitions, on quantised types and with fused activations.

Definitions know plain types only. Here a quantised tensor is its raw tensor and its TensorInfo.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufsa.core import expr
from gpufsa.core.errors import UnsupportedError
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import require
from gpufsa.core.tensor import Tensor, constant
from gpufsa.core.types import DataType, TensorInfo
from gpufsa.layer_support import fused_activations
from gpufsa.layer_support.operators.convolution_parts import plain_weights, weights_reshape
from gpufsa.layer_support.operators.integer_products import centred_factors, real_product, widened_bias
from gpufsa.layer_support.operators.policies import scaled_product
from gpufsa.layer_support.operators.quantised import F32, S32, Quantised, check_fits, quantise, rescaled
from gpufsa.layer_support.registry import Context, Definition
from gpufsa.layer_support.tools import along, astype, axis_of

T = DataType
FIXED_POINT = (T.QS8, T.QS16)
ELEMENTWISE_TYPES = (T.QASYMM8, T.QASYMM8_SIGNED, T.QSYMM16)
BYTE_TYPES = (T.QASYMM8, T.QASYMM8_SIGNED, T.QSYMM8)

ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Min", "Max", "SquaredDiff", "Pow", "PRelu"}
# These take one quantised input; any others, such as Clip's bounds, are plain.
UNARY = {
    "Abs",
    "Neg",
    "Sqrt",
    "Exp",
    "Log",
    "Relu",
    "LeakyRelu",
    "Clip",
    "Softplus",
    "Elu",
    "Sigmoid",
    "Tanh",
}
UNARY |= {"HardSigmoid", "HardSwish", "Gelu", "Softmax", "MaxPool", "AveragePool", "GlobalAveragePool"}
MOVES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Transpose1xW"}


class _Number(Tensor):
    """A scalar that is written into the kernel, and so takes none of its arguments."""

    def __init__(self, value: Any, dtype: DataType) -> None:
        super().__init__((), dtype)
        self._value = expr.const(value, dtype)

    def __getitem__(self, index: Any) -> Expr:
        return self._value


def _parameters(info: TensorInfo, rank: int) -> tuple[Tensor, Tensor | None]:
    if isinstance(info.scale, tuple):
        return along(constant(info.scale, F32), info.axis % rank, rank), None
    return _Number(info.scale, F32), _Number(info.zero_point, info.dtype.storage) if info.zero_point else None


def _quantised(raw: Tensor, info: TensorInfo) -> Quantised:
    return Quantised(raw, *_parameters(info, raw.rank))


def _refuse_unless(holds: Any, reason: str) -> None:
    if not holds:
        raise UnsupportedError(reason)


def _among(role: str, dtype: DataType, allowed: Sequence[DataType]) -> None:
    _refuse_unless(dtype in allowed, f"{role} is {dtype}, not {' or '.join(map(str, allowed))}")


class Call:
    """One use of a definition. After it has run, `like` holds its output's quantisation, if any."""

    def __init__(
        self, base: Definition, infos: Sequence[TensorInfo | None], wanted: TensorInfo | None, activation: Any
    ) -> None:
        self.base, self.wanted, self.activation = base, wanted, activation
        self.infos: list[Any] = [*infos, None, None, None]
        self.name = "" if base.domain else base.name
        self.like: TensorInfo | None = None

    @property
    def definition(self) -> Definition:
        return _Adapted(**{f: getattr(self.base, f) for f in self.base.__dataclass_fields__}, call=self)

    def __call__(self, inputs: list[Any], context: Context) -> Any:
        takes_one = self.activation is None or self.name in fused_activations.OPERATORS
        _refuse_unless(takes_one, "it takes no fused activation")
        scaled = [info for info in self.infos if info and info.scale is not None]
        if self.wanted and self.wanted.dtype.is_quantised and self.name in ("Constant", "QuantizeLinear"):
            return self._entry(inputs, context)
        if not scaled:
            return fused_activations.activated(self.base(inputs, context), self.activation)
        first = self.infos[0]
        _refuse_unless(first and first.dtype.is_quantised, f"{scaled[0].dtype} has a scale, but not input 0")
        if self.name in ELEMENTWISE:
            return self._elementwise(inputs, context)
        if self.name in ("Conv", "LocallyConnected", "Gemm", "MatMul"):
            return self._product(inputs, context)
        if self.name == "WeightsReshape":
            return self._weights_reshape(*inputs)
        _refuse_unless(len(scaled) == 1, "only its first input may be quantised")
        if self.name == "DequantizeLinear":
            require(len(inputs) == 1 and not context.layer.attributes, "its input's info has all it needs")
            return _quantised(inputs[0], first).real()
        _refuse_unless(self.name in UNARY | MOVES, f"inputs of type {first.dtype} are not supported")
        _refuse_unless(first.dtype is not T.QSYMM8_PER_CHANNEL, "it would lose the scales of the channels")
        if self.name in MOVES:
            self.like = first
            return self.base(inputs, context)
        _refuse_unless(context.outputs == 1, "it has one output on quantised values")
        y = self.base([_quantised(inputs[0], first).real(), *inputs[1:]], context)
        return self._rounded(y[0] if isinstance(y, tuple) else y)

    def _entry(self, inputs: list[Any], context: Context) -> Tensor:
        like = self.like = self.wanted
        assert like is not None
        if self.name == "Constant":
            raw = self.base(inputs, context)
            _among("the data", raw.dtype, [like.dtype.storage])
            return raw
        require(len(inputs) == 1 and not context.layer.attributes, "its output's info has all it needs")
        _among("the input", self.infos[0].dtype, (F32, T.F16))
        return quantise(inputs[0], *_parameters(like, inputs[0].rank), like.dtype.storage)

    def _rounded(self, y: Tensor) -> Tensor:
        """Real values, activated, in the output's quantisation: that of the first input, unless given."""
        first = self.infos[0]
        like = self.like = self.wanted or first
        _among("the output", like.dtype, [first.dtype])
        self._check_fixed_point(like)
        y = fused_activations.activated(y, self.activation)
        return quantise(y, *_parameters(like, y.rank), like.dtype.storage)

    def _check_fixed_point(self, info: TensorInfo) -> None:
        if info.dtype in FIXED_POINT:
            _refuse_unless(info.scale == self.infos[0].scale, "its tensors differ in their fractional bits")

    def _elementwise(self, inputs: list[Any], context: Context) -> Tensor:
        dtype = self.infos[0].dtype
        _among("the first input", dtype, ELEMENTWISE_TYPES)
        require(all(inputs), "an input is missing")
        for info in self.infos[1 : len(inputs)]:
            _among("another input", info.dtype, [dtype])
        if self.name == "Mul" and dtype is T.QSYMM16 and self.wanted and self.wanted.dtype is S32:
            a, b = inputs
            y = scaled_product(a, b, S32, **context.layer.attributes)
            return fused_activations.activated(y, self.activation)
        reals = [_quantised(raw, info).real() for raw, info in zip(inputs, self.infos, strict=False)]
        return self._rounded(self.base(reals, context))

    def _weights_reshape(self, w: Tensor, bias: Tensor | None = None) -> Tensor:
        info = self.infos[0]
        if bias is not None:
            _refuse_unless(info.dtype in FIXED_POINT, f"{info.dtype} weights have no room for an int32 bias")
            _among("the bias", self.infos[1].dtype, [info.dtype])
            self._check_fixed_point(self.infos[1])
        matrix = weights_reshape(w, bias)
        self._check_channel_axis(info, w.rank - 4)
        self.like = replace(info, axis=matrix.rank - 1) if isinstance(info.scale, tuple) else info
        return matrix

    def _check_channel_axis(self, info: TensorInfo, axis: int) -> None:
        if isinstance(info.scale, tuple):
            rank = len(info.shape)
            on_outputs = axis_of(info.axis, rank) == axis % rank
            _refuse_unless(on_outputs, f"the weights' scales are on axis {info.axis}, not on {axis % rank}")

    def _product(self, inputs: list[Any], context: Context) -> Tensor:
        most = 2 if self.name == "MatMul" else 3
        require(2 <= len(inputs) <= most and inputs[1], f"it takes two factors, in at most {most} inputs")
        x, w, bias = inputs[0], inputs[1], inputs[2] if len(inputs) > 2 else None
        x_info, w_info, bias_info = self.infos[:3]
        fixed = x_info.dtype in FIXED_POINT
        _among("the input", x_info.dtype, BYTE_TYPES + FIXED_POINT)
        _among(
            "the second factor",
            w_info.dtype,
            [x_info.dtype] if fixed else [*BYTE_TYPES, T.QSYMM8_PER_CHANNEL],
        )
        self._check_fixed_point(w_info)
        if bias is not None:
            _among("the bias", bias_info.dtype, [x_info.dtype if fixed else S32])
            self._check_fixed_point(bias_info)
            if not fixed and bias_info.scale is not None:
                agrees = np.allclose(bias_info.scale, np.multiply(x_info.scale, w_info.scale), 1e-3, 0)
                _refuse_unless(agrees, "the bias's scale is not the product of the factors' scales")
        attributes = dict(context.layer.attributes)
        product = self._matrices if self.name in ("Gemm", "MatMul") else self._convolution
        return self._rounded(product(_quantised(x, x_info), w, bias, attributes, context))

    def _bias_steps(self, bias: Tensor) -> Tensor:
        """A bias in steps of the sum. A fixed-point sum has twice the fractional bits."""
        info = self.infos[0]
        return astype(bias, S32) * round(1 / info.scale) if info.dtype in FIXED_POINT else bias

    def _matrices(self, a: Quantised, w: Tensor, c: Tensor | None, attributes: Any, _: Context) -> Tensor:
        require(self.name == "MatMul" or a.raw.rank == w.rank == 2, "it needs matrices")
        self._check_channel_axis(self.infos[1], 0 if attributes.get("transB") else -1)
        _refuse_unless(w.rank > 1 or not isinstance(self.infos[1].scale, tuple), "a vector has one scale")
        b = _quantised(w, self.infos[1])
        a, b = (x.transposed() if attributes.get(f"trans{n}") else x for x, n in ((a, "A"), (b, "B")))
        alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
        if c is None or alpha == beta:
            return real_product(a, b, c and self._bias_steps(c)) * alpha
        y = real_product(a, b) * alpha
        check_fits("bias", c, y.shape)
        return y + rescaled(self._bias_steps(c), a.scale, b.scale) * beta

    def _convolution(
        self, x: Quantised, w: Tensor, bias: Tensor | None, attributes: Any, context: Context
    ) -> Tensor:
        info, unshared = self.infos[1], self.name == "LocallyConnected"
        reshaped = attributes.pop("weights_reshaped", False)
        self._check_channel_axis(info, -1 if reshaped else int(unshared))
        if reshaped:
            channels, given = x.raw.shape[1] // attributes.get("group", 1), bias
            w, bias = plain_weights(w, bias, channels, attributes.get("kernel_shape"), 2 + unshared)
            _refuse_unless(bias is given or info.dtype in FIXED_POINT, "8-bit weights cannot hold the bias")
        if not unshared:
            attributes["context"] = context
        factors = centred_factors(x, _quantised(w, replace(info, axis=int(unshared))))
        steps = bias and widened_bias(self._bias_steps(bias), factors[0].dtype)
        total = self.base.function(*factors, steps, **attributes)
        return rescaled(total, x.scale, _parameters(replace(info, axis=1), total.rank)[0])


@dataclass(frozen=True, kw_only=True)
class _Adapted(Definition):
    call: Call

    def __call__(self, inputs: Sequence[Any], context: Context) -> Any:
        return self.call(list(inputs), context)

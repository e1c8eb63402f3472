"""Conversions between element types."""

from __future__ import annotations

from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import operator
from gpufsa.layer_support.tools import astype


@operator("Cast", since=6)
def cast(x: Tensor, *, to: int) -> Tensor:
    return astype(x, DataType.from_onnx(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor) -> Tensor:
    return cast(x, to=like.dtype.code)

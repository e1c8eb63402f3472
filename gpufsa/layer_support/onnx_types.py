"""The types that ONNX declares for values, as messages and as onnxruntime spells them, and their bytes.

Classical models have maps. Such a value has the element type of Python objects, so no device layer
accepts it, and the last word of its `container` spells the map: "map(int64,tensor(float))".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from gpufsa.core.graph import Value
from gpufsa.core.types import DataType, Dim


def as_text(string: Any) -> str:
    """One of a model's strings. Protobuf hands over bytes where it is not UTF-8."""
    return string.decode(errors="backslashreplace") if isinstance(string, bytes) else string


def declare(value: Value, kind: onnx.TypeProto) -> None:
    """Give a value as much of a type and a shape as a declaration states."""
    containers = []
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append("seq" if field == "sequence_type" else "optional")
        kind = getattr(kind, field).elem_type
    if field == "map_type":
        containers.append(type_text(kind))
        value.dtype = DataType.STRING
    elif field in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(kind, field)
        if tensor.elem_type:
            value.dtype = DataType.from_onnx(tensor.elem_type)
        if tensor.HasField("shape"):
            value.shape = tuple(map(_dim, tensor.shape.dim))
    value.container = " ".join(containers) or value.container


def _dim(dim: Any) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return as_text(dim.dim_param) if dim.HasField("dim_param") else None


def raw_length(dtype: DataType, shape: Sequence[int]) -> int:
    """The bytes of a tensor as ONNX stores it: types narrower than a byte are packed."""
    return -(-math.prod(shape) * dtype.bits // 8)


def from_raw_data(data: bytes | memoryview, dtype: DataType, shape: Sequence[int]) -> Any:
    """A view of such bytes, or for a packed type a copy."""
    if dtype.bits < 8:
        return onnx.numpy_helper.to_array(
            onnx.TensorProto(data_type=dtype.code, dims=shape, raw_data=bytes(data))
        )
    return np.frombuffer(data, dtype.numpy).reshape(shape)


def type_text(kind: onnx.TypeProto) -> str:
    """A type as onnxruntime spells it."""
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_text(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_name(kind.map_type.key_type)},{type_text(kind.map_type.value_type)})"
    return f"tensor({_name(kind.tensor_type.elem_type)})"


def parse_type(text: str) -> onnx.TypeProto:
    """The inverse of `type_text`."""
    outer, _, inner = text[:-1].partition("(")
    match outer:
        case "seq":
            return onnx.helper.make_sequence_type_proto(parse_type(inner))
        case "optional":
            return onnx.helper.make_optional_type_proto(parse_type(inner))
        case "map":
            key, _, item = inner.partition(",")
            return onnx.helper.make_map_type_proto(_code(key), parse_type(item))
    return onnx.helper.make_tensor_type_proto(_code(inner), None)


def _name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def _code(name: str) -> int:
    return onnx.TensorProto.DataType.Value(name.upper())


def declare_text(value: Value, text: str) -> None:
    """Give a value a type that is spelled as onnxruntime does."""
    value.container = ""
    declare(value, parse_type(text))


def declared_text(dtype: DataType | None, container: str) -> str:
    """The inverse of `declare_text`."""
    words = container.split()
    text = words.pop() if "map(" in container else f"tensor({_name(dtype.code if dtype else 0)})"
    for word in reversed(words):
        text = f"{word}({text})"
    return text

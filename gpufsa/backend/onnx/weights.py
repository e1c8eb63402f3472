"""A model's stored tensors: checking that their data is all there, and mapping external files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gpufsa.backend.onnx.files import ModelFiles
from gpufsa.core.errors import ModelError
from gpufsa.core.files import release_pages


def attach(model: ir.Model, files: ModelFiles, set_aside: Mapping[str, Any]) -> None:
    """Check every tensor of a model, and replace external ones by views of their files.

    `set_aside` has the bytes that parsing took out of the main graph's initializers.
    """

    def checked(tensor: Any, name: str | None, data: Any = None) -> Any:
        try:
            return _checked(tensor, files, data)
        except (ModelError, ValueError, TypeError, AssertionError) as error:
            raise ModelError(f"Tensor {name!r}: {str(error).rstrip('.')}.") from error

    for graph in _graphs(model.graph):
        for name, value in graph.initializers.items():
            data = set_aside.get(name) if graph is model.graph else None
            value.const_value = checked(value.const_value, name, data)
        for node in graph:
            for key, attribute in list(node.attributes.items()):
                if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = checked(attribute.value, attribute.value.name or node.name or key)
                    if tensor is not attribute.value:
                        node.attributes[key] = ir.AttrTensor(key, tensor)


def _graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for attribute in node.attributes.values():
            if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
                yield from _graphs(attribute.value)


def _checked(tensor: Any, files: ModelFiles, set_aside: Any) -> Any:
    shape = tuple(tensor.shape.numpy())
    if min(shape, default=0) < 0:
        raise ModelError(f"its shape is {list(shape)}")
    if isinstance(tensor, ir.ExternalTensor):
        return _mapped(tensor, files)
    proto = tensor.raw
    if isinstance(proto, onnx.TensorProto) and proto.HasField("raw_data"):
        # SessionOptions may have put other data in the place of what was set aside.
        if set_aside is not None and tensor.nbytes and not proto.raw_data:
            _check_length(tensor, len(set_aside))
            return _from_bytes(tensor, set_aside, memoryview(set_aside))
        _check_length(tensor, len(proto.raw_data))
    else:
        tensor.numpy()
    return tensor


def _check_length(tensor: Any, length: int) -> None:
    if length != tensor.nbytes:
        raise ModelError(f"its shape and type take {tensor.nbytes:,} bytes, but it has {length:,}")


class _MappedTensor(ir.Tensor):
    """A view of a file. Weights are packed one at a time, so reading one gives back the pages of the last."""

    def __init__(self, file: memoryview, view: Any, dtype: ir.DataType, name: str | None) -> None:
        super().__init__(view, dtype, name=name)
        self._file = file

    def numpy(self) -> Any:
        release_pages(self._file)
        return super().numpy()


def _mapped(tensor: ir.ExternalTensor, files: ModelFiles) -> Any:
    location, start = os.fspath(tensor.location), tensor.offset or 0
    file, end = files.data_file(location), start + tensor.nbytes
    data = np.frombuffer(file, np.uint8)
    _check_length(tensor, tensor.length or tensor.nbytes)
    if not 0 <= start <= end <= len(data):
        raise ModelError(
            f"its data file {location!r} is cut short: it has {len(data):,} bytes,"
            f" and the tensor lies from {start:,} to {end:,}"
        )
    return _from_bytes(tensor, data[start:end], file)


def _from_bytes(tensor: Any, data: Any, file: memoryview) -> Any:
    """A tensor like one without data. The bytes lie in a `file`, which may be mapped."""
    dtype, shape = tensor.dtype, tensor.shape.numpy()
    if dtype.bitwidth >= 8:
        return _MappedTensor(file, data.view(dtype.numpy()).reshape(shape), dtype, tensor.name)

    def packed() -> Any:
        release_pages(file)
        proto = onnx.TensorProto(data_type=int(dtype), dims=shape, raw_data=data.tobytes())
        return ir.serde.TensorProtoTensor(proto)

    return ir.LazyTensor(packed, dtype, tensor.shape, name=tensor.name)

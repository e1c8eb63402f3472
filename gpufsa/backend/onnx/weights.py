"""A model's stored tensors: checking that their data is all there, and finding it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from gpufsa.backend.onnx.files import ModelFiles
from gpufsa.backend.onnx.structure import bodies
from gpufsa.core.errors import Error, ModelError
from gpufsa.core.files import release_pages
from gpufsa.core.tensor import Constant
from gpufsa.core.types import DataType
from gpufsa.layer_support.onnx_graphs import constant_from
from gpufsa.layer_support.onnx_types import as_text, from_raw_data, raw_length


class Weights:
    """Reads the tensors of a model, wherever their data lies.

    `set_aside` has the bytes that parsing took out of the initializers of its main `graph`. Those become
    external tensors, in files that are only in memory.
    """

    def __init__(self, graph: onnx.GraphProto, files: ModelFiles, set_aside: Mapping[str, Any]) -> None:
        self._files, self._in_memory = files, dict[str, memoryview]()
        for tensor in graph.initializer:
            # SessionOptions may have put other data in the place of what was set aside.
            if tensor.name in set_aside and _is_hollow(tensor):
                # No real file has a null in its name.
                location, data = f"\0{len(self._in_memory)}", set_aside[tensor.name]
                self._in_memory[location] = memoryview(data)
                del tensor.external_data[:]
                onnx.external_data_helper.set_external_data(tensor, location, length=len(data))
                tensor.ClearField("raw_data")

    def constant(self, tensor: TensorProto, name: str) -> Constant:
        """A checked tensor. Large ones in external files are mapped, not read."""
        try:
            return constant_from(tensor, self._reader(tensor))
        except (Error, ValueError, TypeError, AssertionError) as error:
            raise ModelError(f"Tensor {name!r}: {str(error).rstrip('.')}.") from error

    def embed(self, graph: onnx.GraphProto) -> None:
        """Put the data of a graph's external tensors into them."""
        for tensor in tensors(graph):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = self._external(tensor)[1].tobytes()
                tensor.ClearField("data_location")
                del tensor.external_data[:]

    def _reader(self, tensor: TensorProto) -> Callable[[], Any]:
        dtype, shape = DataType.from_onnx(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"its shape is {list(shape)}")
        if tensor.data_location == TensorProto.EXTERNAL:
            file, data = self._external(tensor)
            return lambda: _from_file(file, data, dtype, shape)
        if dtype is DataType.STRING:
            strings = np.array(list(map(as_text, tensor.string_data)), object).reshape(shape)
            return lambda: strings
        if tensor.HasField("raw_data"):
            _check_length(tensor, len(tensor.raw_data))
            return lambda: from_raw_data(tensor.raw_data, dtype, shape)
        onnx.numpy_helper.to_array(tensor)  # This checks it. Keeping the result would hold it twice.
        return lambda: onnx.numpy_helper.to_array(tensor)

    def _external(self, tensor: TensorProto) -> tuple[memoryview, memoryview]:
        """An external tensor's file, and its part of it."""
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, start = as_text(fields.get("location", "")), int(fields.get("offset", 0))
        file = self._in_memory.get(location) or self._files.data_file(location)
        _check_length(tensor, int(fields.get("length", 0)) or nbytes(tensor))
        end = start + nbytes(tensor)
        if not 0 <= start <= end <= len(file):
            raise ModelError(
                f"its data file {location!r} is cut short: it has {len(file):,} bytes,"
                f" and the tensor lies from {start:,} to {end:,}"
            )
        return file, file[start:end]


def tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    """The initializers and the tensors in attributes, of a graph and its subgraphs."""
    for body in bodies(graph):
        yield from body.initializer
        yield from (a.t for node in body.node for a in node.attribute if a.HasField("t"))


def nbytes(tensor: TensorProto) -> int:
    """What a tensor's shape and type take."""
    return raw_length(DataType.from_onnx(tensor.data_type), tensor.dims)


def _is_hollow(tensor: TensorProto) -> bool:
    has_no_data = tensor.HasField("raw_data") and not tensor.raw_data
    return has_no_data and 0 not in tensor.dims and tensor.data_location != TensorProto.EXTERNAL


def _check_length(tensor: TensorProto, length: int) -> None:
    if length != nbytes(tensor):
        raise ModelError(f"its shape and type take {nbytes(tensor):,} bytes, but it has {length:,}")


def _from_file(file: memoryview, data: memoryview, dtype: DataType, shape: tuple[int, ...]) -> Any:
    """Weights are packed one at a time, so reading one gives back the pages of the last."""
    release_pages(file)
    return from_raw_data(data, dtype, shape)

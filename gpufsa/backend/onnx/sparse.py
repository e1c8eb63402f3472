"""Sparse initializers and Constants, as dense ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from gpufsa.backend.onnx.structure import bodies
from gpufsa.core.errors import ModelError

# A dense tensor has to fit a protobuf message.
MAX_BYTES = 2**31 - 1


def _sparse_values(body: Any) -> list[onnx.AttributeProto]:
    constants = (node for node in body.node if node.op_type == "Constant")
    return [a for node in constants for a in node.attribute if a.HasField("sparse_tensor")]


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, shape = sparse.values.name, tuple(sparse.dims)
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ModelError(f"The sparse tensor {name!r} is in an external file, which only dense ones may be.")
    values = numpy_helper.to_array(sparse.values)
    if math.prod(shape) * values.itemsize > MAX_BYTES:
        raise ModelError(f"The sparse tensor {name!r} would take more than 2 GB when dense.")
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    if values.size:
        # Indices are flat, or rows of coordinates.
        indices = numpy_helper.to_array(sparse.indices)
        target, places = (dense.reshape(-1), indices[:, None]) if indices.ndim == 1 else (dense, indices)
        if places.shape != (values.size, target.ndim) or ((places < 0) | (places >= target.shape)).any():
            raise ModelError(f"The sparse tensor {name!r} has indices that do not fit its values or shape.")
        target[tuple(places.T)] = values
    return numpy_helper.from_array(dense, name)


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, or a copy if it has sparse tensors."""
    every = bodies(model.graph, *model.functions)
    if not any(getattr(body, "sparse_initializer", ()) or _sparse_values(body) for body in every):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for body in bodies(copy.graph, *copy.functions):
        for attribute in _sparse_values(body):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            body.ClearField("sparse_initializer")
    return copy

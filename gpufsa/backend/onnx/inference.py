"""What ONNX's shape inference can tell of values that a model does not declare."""

from __future__ import annotations

import math

import onnx

from gpufsa.backend.onnx.weights import Weights
from gpufsa.core.graph import Graph
from gpufsa.core.tensor import SMALL
from gpufsa.layer_support.onnx_types import as_text, declare


def infer_types(graph: Graph, model: onnx.ModelProto, weights: Weights) -> None:
    """Add to the declarations of the `graph` that was made from a model."""
    try:
        inferred = onnx.shape_inference.infer_shapes(_without_weights(model, weights))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return  # The layers are then judged when they run.
    _declare_all(graph, inferred.graph)


def _without_weights(model: onnx.ModelProto, weights: Weights) -> onnx.ModelProto:
    """Large initializers become inputs. Small ones may be shapes, which inference reads."""
    light = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    for field in ("node", "input", "output", "value_info"):
        getattr(light.graph, field).extend(getattr(model.graph, field))
    inputs = {info.name for info in model.graph.input}
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) <= SMALL:
            light.graph.initializer.append(tensor)
        if tensor.name not in inputs:
            light.graph.input.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
    weights.embed(light.graph)
    return light


def _declare_all(graph: Graph, inferred: onnx.GraphProto) -> None:
    types = {as_text(i.name): i.type for i in (*inferred.value_info, *inferred.output, *inferred.input)}
    for value in (*graph.inputs, *(value for layer in graph.layers for value in layer.outputs)):
        if value and value.name in types:
            declare(value, types[value.name])
    for layer, node in zip(graph.layers, inferred.node, strict=True):
        for attribute in node.attribute:
            if isinstance(inner := layer.attributes.get(attribute.name), Graph):
                _declare_all(inner, attribute.g)

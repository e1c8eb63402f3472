"""Graphs from ONNX's protobuf messages, and the bodies of operators that ONNX defines as functions."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from gpufsa.core.errors import ModelError
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.tensor import SMALL, Constant, Tensor, constant
from gpufsa.core.types import DataType
from gpufsa.layer_support.onnx_types import as_text, declare

# The values that a node may read, by name: those of its own graph, then those of the graphs around it.
Scope = ChainMap[str, Value | None]


def constant_from(tensor: onnx.TensorProto, read: Callable[[], Any]) -> Constant:
    """A constant that reads a large ONNX tensor only when its data is needed."""
    dtype, shape = DataType.from_onnx(tensor.data_type), tuple(tensor.dims)
    if math.prod(shape) <= SMALL and dtype is not DataType.STRING:
        return constant(np.array(read()), dtype)
    return Constant(shape, dtype, read)


def _inline_constant(tensor: onnx.TensorProto, name: str) -> Constant:
    return constant_from(tensor, lambda: onnx.numpy_helper.to_array(tensor))


class Converter:
    """Turns nodes, which are in order, into layers. `constants` is given each tensor and a name for it."""

    def __init__(
        self,
        opsets: Iterable[onnx.OperatorSetIdProto],
        constants: Callable[[onnx.TensorProto, str], Constant] = _inline_constant,
        parent: Layer | None = None,
    ) -> None:
        self._opsets = {_domain(opset.domain): opset.version for opset in opsets}
        self._constants, self._parent = constants, parent
        self._arguments: Mapping[str, Any] = {}

    def graph(self, graph: onnx.GraphProto, outer: Scope | None = None) -> Graph:
        scope = Scope() if outer is None else outer.new_child()
        inputs = [Value(as_text(info.name)) for info in graph.input]
        own = scope.maps[0] = {info.name: value for info, value in zip(graph.input, inputs, strict=True)}
        for tensor in graph.initializer:
            stored = self._constants(tensor, tensor.name)
            value = own.get(tensor.name) or Value(as_text(tensor.name), stored.dtype, tuple(tensor.dims))
            value.constant, own[tensor.name] = stored, value
        layers = self._layers(graph.node, scope)
        outputs = [_use(info.name, scope, "a graph output") for info in graph.output]
        for info in (*graph.value_info, *graph.output):
            if (declared := own.get(info.name)) and declared not in inputs:
                declare(declared, info.type)
        for info, value in zip(graph.input, inputs, strict=True):
            declare(value, info.type)
        return Graph(inputs, list(filter(None, outputs)), layers)

    def function(self, function: onnx.FunctionProto, call: Layer, defaults: Mapping[str, Any]) -> list[Layer]:
        """A function's body, wired to the inputs, outputs and attributes of a call."""
        self._arguments = {**defaults, **call.attributes}
        missing = [None] * len(function.input)
        scope = Scope(dict(zip(function.input, (*call.inputs, *missing), strict=False)))
        layers = self._layers(function.node, scope)
        for name, output in zip(function.output, call.outputs, strict=False):
            if output is not None:
                layers.append(Layer("Identity", (scope[name],), (output,), parent=call))
        return layers

    def attribute(self, attribute: AttributeProto, scope: Scope | None = None, node_name: str = "") -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g, scope)
            case AttributeProto.TENSOR:
                return self._constants(attribute.t, attribute.t.name or node_name or attribute.name)
            case AttributeProto.STRING:
                return _decoded(attribute.s)
            case AttributeProto.STRINGS:
                return list(map(_decoded, attribute.strings))
        return onnx.helper.get_attribute_value(attribute)

    def _layers(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> list[Layer]:
        return [self._layer(node, position, scope) for position, node in enumerate(nodes)]

    def _layer(self, node: onnx.NodeProto, position: int, scope: Scope) -> Layer:
        domain = _domain(node.domain)
        name = as_text(node.name) or f"{node.op_type}_{position}"
        layer = Layer(node.op_type, name=name, domain=domain, parent=self._parent, source=node)
        if domain not in self._opsets:
            raise ModelError(f"{layer}: the model imports no opset for the domain {domain!r}.")
        layer.version = self._opsets[domain]
        layer.inputs = tuple(_use(name, scope, layer) for name in node.input)
        attributes = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                attributes[as_text(attribute.name)] = self.attribute(attribute, scope, node.name)
            elif attribute.ref_attr_name in self._arguments:
                attributes[attribute.name] = self._arguments[attribute.ref_attr_name]
        layer.attributes = attributes
        layer.outputs = tuple(_define(name, scope, layer) for name in node.output)
        return layer


def _define(name: str, scope: Scope, layer: Layer) -> Value | None:
    if not name:
        return None
    if name in scope.maps[0]:
        raise ModelError(f"{layer} defines {name!r}, which its graph has already.")
    value = scope[name] = Value(as_text(name))
    return value


def _use(name: str, scope: Scope, user: Layer | str) -> Value | None:
    try:
        return scope[name] if name else None
    except KeyError:
        raise ModelError(f"{user} reads {name!r}, which nothing before it defines.") from None


def _decoded(data: bytes) -> str | bytes:
    """Custom operators keep whole files in string attributes, and those stay bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def schema_of(layer: Layer) -> Any:
    """ONNX's schema of the layer's operator, or None."""
    version = layer.version or onnx.defs.onnx_opset_version()
    if onnx.defs.has(layer.op, version, layer.domain):
        return onnx.defs.get_schema(layer.op, version, layer.domain)
    return None


def has_body(layer: Layer) -> bool:
    schema = schema_of(layer)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def function_body(layer: Layer, inputs: Sequence[Any]) -> list[Layer]:
    """The layers that ONNX's function body for this layer consists of."""
    schema = schema_of(layer)
    version = layer.version or onnx.defs.onnx_opset_version()
    if schema.has_function:
        body = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, version))
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            _nearest(schema.context_dependent_function_opset_versions, version),
            _node_proto(layer).SerializeToString(),
            [_type_proto(value).SerializeToString() for value in inputs],
        )
    if not body:
        raise ModelError("ONNX's definition of it rejects these inputs and attributes")
    proto = onnx.FunctionProto.FromString(body)
    # A body declares every optional output, but may compute only those that the layer asks for.
    computed = {*proto.input, *(name for node in proto.node for name in node.output)}
    for name in [name for name in proto.output if name not in computed]:
        proto.node.append(onnx.helper.make_node("Identity", proto.input[:1], [name]))
    # The bodies of preview operators use the default domain without importing it.
    newest = onnx.helper.make_opsetid("", onnx.defs.onnx_opset_version())
    converter = Converter([newest, *proto.opset_import], parent=layer)
    defaults = {
        name: converter.attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return converter.function(proto, layer, defaults)


def _nearest(versions: Sequence[int], version: int) -> int:
    return max((v for v in versions if v <= version), default=min(versions))


def _node_proto(layer: Layer) -> onnx.NodeProto:
    inputs, outputs = (
        [f"{side}{i}" if value else "" for i, value in enumerate(values)]
        for side, values in (("in", layer.inputs), ("out", layer.outputs))
    )
    node = onnx.helper.make_node(layer.op, inputs, outputs, domain=layer.domain)
    for name, value in layer.attributes.items():
        if isinstance(value, Graph):
            node.attribute.extend(a for a in layer.source.attribute if a.name == name)
        else:
            data = onnx.numpy_helper.from_array(value.read()) if isinstance(value, Constant) else value
            node.attribute.append(onnx.helper.make_attribute(name, data))
    return node


def _type_proto(value: Any) -> onnx.TypeProto:
    if isinstance(value, Tensor):
        return onnx.helper.make_tensor_type_proto(value.dtype.code, value.info.shape)
    if isinstance(value, list):
        element = _type_proto(value[0]) if value else onnx.TypeProto()
        return onnx.helper.make_sequence_type_proto(element)
    return onnx.TypeProto()

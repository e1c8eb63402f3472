"""Graphs from onnx-ir's in-memory form, and the bodies of operators that ONNX defines as functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gpufsa.core.errors import ModelError
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.tensor import SMALL, Constant, Tensor, constant
from gpufsa.core.types import DataType


def as_text(string: Any) -> str:
    """One of a model's strings. Protobuf hands over bytes where it is not UTF-8."""
    return string.decode(errors="backslashreplace") if isinstance(string, bytes) else string


def constant_from(tensor: Any) -> Constant:
    """A constant that reads a large ONNX tensor only when its data is needed."""
    dtype = DataType.from_onnx(int(tensor.dtype))
    shape = tensor.shape.numpy()
    if math.prod(shape) <= SMALL and dtype is not DataType.STRING:
        return constant(np.array(tensor.numpy()), dtype)
    return Constant(shape, dtype, tensor.numpy)


def declare(value: Value, source: ir.Value) -> None:
    """Give a value the type and shape that the model states for it."""
    kind, containers = source.type, []
    while isinstance(kind, ir.SequenceType | ir.OptionalType):
        containers.append("seq" if isinstance(kind, ir.SequenceType) else "optional")
        kind = kind.elem_type
    value.container = " ".join(containers)
    if kind is not None and kind.dtype:
        value.dtype = DataType.from_onnx(int(kind.dtype))
    if source.shape is not None:
        dims = (d if isinstance(d, int) else d.value for d in source.shape)
        value.shape = tuple(None if isinstance(d, int) and d < 0 else d for d in dims)


class Converter:
    """Turns nodes into layers. `values` maps each of onnx-ir's values to ours."""

    def __init__(self, opsets: Mapping[str, int], parent: Layer | None = None) -> None:
        self.values: dict[ir.Value, Value | None] = {}
        self._opsets = {_domain(name): version for name, version in opsets.items()}
        self._parent = parent
        self._arguments: Mapping[str, Any] = {}

    def graph(self, graph: ir.Graph) -> Graph:
        for source in (*graph.inputs, *graph.initializers.values()):
            self._define(source)
        layers = self.layers(graph)
        outputs = [self._use(source, "a graph output") for source in graph.outputs]
        inputs = [self.values[source] for source in graph.inputs]
        return Graph(list(filter(None, inputs)), list(filter(None, outputs)), layers)

    def function(self, function: ir.Function, call: Layer, defaults: Mapping[str, Any]) -> list[Layer]:
        """A function's body, wired to the inputs, outputs and attributes of a call."""
        self._arguments = {**defaults, **call.attributes}
        missing = [None] * len(function.inputs)
        self.values.update(zip(function.inputs, (*call.inputs, *missing), strict=False))
        layers = self.layers(function)
        for source, output in zip(function.outputs, call.outputs, strict=False):
            if output is not None:
                layers.append(Layer("Identity", (self.values[source],), (output,), parent=call))
        return layers

    def layers(self, nodes: Iterable[ir.Node]) -> list[Layer]:
        return [self._layer(node, position) for position, node in enumerate(nodes)]

    def attribute(self, attribute: Any) -> Any:
        value = attribute.value
        match attribute.type:
            case ir.AttributeType.GRAPH:
                return self.graph(value)
            case ir.AttributeType.TENSOR:
                return constant_from(value)
        return list(value) if attribute.type.name.endswith("S") else value

    def _layer(self, node: ir.Node, position: int) -> Layer:
        domain = _domain(node.domain)
        name = as_text(node.name) or f"{node.op_type}_{position}"
        layer = Layer(node.op_type, name=name, domain=domain, parent=self._parent, source=node)
        if domain not in self._opsets:
            raise ModelError(f"{layer}: the model imports no opset for the domain {domain!r}.")
        layer.version = self._opsets[domain]
        layer.inputs = tuple(None if v is None else self._use(v, layer) for v in node.inputs)
        attributes = {}
        for key, attribute in node.attributes.items():
            if not attribute.is_ref():
                attributes[key] = self.attribute(attribute)
            elif attribute.ref_attr_name in self._arguments:
                attributes[key] = self._arguments[attribute.ref_attr_name or ""]
        layer.attributes = attributes
        layer.outputs = tuple(self._define(v) if v.name else None for v in node.outputs)
        return layer

    def _define(self, source: ir.Value) -> Value | None:
        if source not in self.values:
            value = self.values[source] = Value(as_text(source.name or ""))
            declare(value, source)
            if source.const_value is not None:
                value.constant = constant_from(source.const_value)
        return self.values[source]

    def _use(self, source: ir.Value, user: Layer | str) -> Value | None:
        if source not in self.values and source.name:
            raise ModelError(f"{user} reads {source.name!r}, which nothing before it defines.")
        return self.values.get(source)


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
    function = ir.serde.deserialize_function(proto)
    # The bodies of preview operators use the default domain without importing it.
    converter = Converter({"": onnx.defs.onnx_opset_version(), **function.opset_imports}, parent=layer)
    defaults = {
        name: converter.attribute(ir.serde.deserialize_attribute(attribute.default_value))
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return converter.function(function, layer, defaults)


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
            node.attribute.append(ir.serde.serialize_attribute(layer.source.attributes[name]))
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

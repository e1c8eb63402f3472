"""Running definitions over layers, to get the primitives that a graph consists of."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from gpufsa.core.errors import ModelError, UnsupportedError
from gpufsa.core.graph import Layer, Value
from gpufsa.core.host import HostValues, NeedsData
from gpufsa.core.rewrite import walk
from gpufsa.core.target import Target
from gpufsa.core.tensor import Map, Tensor, ancestors
from gpufsa.core.types import DataType
from gpufsa.layer_support import onnx_graphs
from gpufsa.layer_support import operators as operators
from gpufsa.layer_support.registry import (
    Context,
    Definition,
    Expansion,
    Later,
    Stepwise,
    definition_of,
)


def tensors_in(lowered: Any) -> list[Tensor]:
    """The tensors of a lowered value: a tensor, a sequence of them, or None for no value."""
    if isinstance(lowered, list | tuple):
        return [tensor for item in lowered for tensor in tensors_in(item)]
    return [lowered] if isinstance(lowered, Tensor) else []


def check_known(layer: Layer) -> None:
    """Refuse what can be refused without knowing the inputs."""
    if definition := definition_of(layer):
        definition.check_attributes(layer)
    elif not onnx_graphs.has_body(layer):
        where = f"domain {layer.domain!r}" if layer.domain else f"opset {layer.version or 'any'}"
        raise UnsupportedError(f"there is no definition of this operator ({where})")


class Lowering:
    """Lowers layers one by one. `values` holds what each edge has become."""

    def __init__(self, target: Target, host: HostValues, values: dict[Value, Any]) -> None:
        self.target, self.host, self.values = target, host, values
        # Layers that the backend drives from the host.
        self.steps: dict[Layer, Stepwise] = {}

    def has(self, value: Value) -> bool:
        return value in self.values or value.constant is not None

    def __getitem__(self, value: Value | None) -> Any:
        return None if value is None else self.values.get(value, value.constant)

    def run(self, layers: Iterable[Layer]) -> list[Layer]:
        """Lower all that can be lowered before the device has run, and return the rest."""
        pending, waiting = deque(layers), []
        while pending:
            layer = pending.popleft()
            if not all(map(self.has, layer.reads)):
                waiting.append(layer)
                continue
            try:
                pending.extendleft(reversed(self.lower(layer)))
            except NeedsData:
                waiting.append(layer)
            except (ModelError, UnsupportedError) as error:
                raise type(error)(f"{layer}: {error}.") from error
        return waiting

    def lower(self, layer: Layer) -> list[Layer]:
        """Lower a layer, or return the layers that take its place."""
        check_known(layer)
        inputs = [self[value] for value in layer.inputs]
        definition = definition_of(layer)
        if definition is None:
            return onnx_graphs.function_body(layer, inputs)
        result = self._call(definition, layer, inputs)
        if isinstance(result, Stepwise):
            self.steps[layer] = result
            raise NeedsData
        if isinstance(result, Expansion):
            return list(result.layers)
        if isinstance(result, Later):
            self._claim(result.inputs, layer)
            carried = tuple(Value(f"{layer.name} part {i}") for i in range(len(result.inputs)))
            self.values.update(zip(carried, result.inputs, strict=True))
            rest = Definition(layer.op, result.function)
            return [Layer(layer.op, carried, layer.outputs, parent=layer, source=rest)]
        results = result if isinstance(result, tuple) else (result,)
        if any(layer.outputs[len(results) :]):
            raise UnsupportedError(f"it yields {len(results)} outputs, not {len(layer.outputs)}")
        produced = {v: r for v, r in zip(layer.outputs, results, strict=False) if v is not None}
        self._claim(list(produced.values()), layer)
        self.values.update(produced)
        return []

    def _call(self, definition: Definition, layer: Layer, inputs: list[Any]) -> Any:
        try:
            return definition(inputs, Context(layer, self.target, self.host))
        except (TypeError, ValueError, IndexError, ArithmeticError, AttributeError) as error:
            # Definitions check what exporters get wrong. This catches the rest, such as a
            # list where a number belongs.
            shown = ", ".join(str(t.info) for t in tensors_in(inputs))
            raise ModelError(f"its attributes do not fit its inputs ({shown}): {error}") from error

    def _claim(self, results: Any, layer: Layer) -> None:
        """Record the layer on the primitives it made, and check that the device has their types."""
        made = ancestors(tensors_in(results), lambda t: t.layer is not None)
        for tensor in made:
            if tensor.layer is None and not tensor.constant:
                self._check_types(tensor)
        for tensor in made:
            if tensor.layer is None and (tensor.sources or isinstance(tensor, Map)):
                tensor.layer = layer.origin
                for check in tensor.checks if isinstance(tensor, Map) else ():
                    check.layer = check.layer or str(layer)

    def _check_types(self, tensor: Tensor) -> None:
        types = {tensor.dtype, *(source.dtype for source in tensor.sources)}
        if other := next((t for t in types if t.kind == "o"), None):
            raise UnsupportedError(f"tensors of type {other} are not supported")
        if not self.target.fp64:
            types.update(e.dtype for e in walk(tensor.body if isinstance(tensor, Map) else 0))
            if DataType.F64 in types:
                raise UnsupportedError("it computes in float64, which the device lacks")

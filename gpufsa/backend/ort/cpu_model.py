"""Some layers of a model, as a model of their own on onnxruntime's CPU provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.ort.library import BUILT_IN_DOMAINS, cpu_session, import_onnxruntime
from gpufsa.backend.ort.partition import Partition
from gpufsa.backend.ort.values import is_foreign, to_array, to_value
from gpufsa.backend.stages.values import boxed, dtype_of, unboxed
from gpufsa.core.errors import InputError, UnsupportedError
from gpufsa.core.graph import Graph, Value
from gpufsa.core.types import DataType
from gpufsa.layer_support.onnx_types import as_text, declare_text, declared_text, parse_type

# For each input, its type as onnxruntime spells it, and its rank where that is known.
Types = tuple[tuple[str, int | None], ...]


class CpuModel:
    """A partition. It is loaded once the types of its inputs are known, at the latest in a run."""

    def __init__(self, loaded: Model, part: Partition, outputs: list[Value]) -> None:
        self._loaded, self._part, self._outputs = loaded, part, outputs
        self._graph, self._given_options = Graph([], [], part.layers), loaded.session_options
        fed = set(loaded.graph.inputs)
        reads = dict.fromkeys(part.reads)
        # Some operators want their weights at load, and all run faster with them.
        self._literals = [
            layer
            for layer in loaded.graph.layers
            if layer.op == "Constant" and not layer.domain and layer.outputs[0] in reads
        ]
        self._weights = [v for v in reads if v.constant is not None and v not in fed]
        known = {*self._weights, *(layer.outputs[0] for layer in self._literals)}
        self.inputs = [value for value in reads if value not in known]
        self.operators = " + ".join(sorted({layer.op for layer in part.layers}))
        self._sessions: dict[tuple[str, ...], Any] = {}

    def __str__(self) -> str:
        first, *others = self._part.layers
        return f"{first} or one of the {len(others)} layers that go with it" if others else str(first)

    def session(self, types: Types) -> Any:
        """The session for these types. It takes any ranks, since they can change between runs."""
        key = tuple(text for text, _ in types)
        if key not in self._sessions:
            self._sessions[key] = self._load(tuple((text, None) for text in key))
        return self._sessions[key]

    def declare_outputs(self, types: Types) -> None:
        """Declare the types and ranks that onnxruntime infers."""
        for value, output in zip(self._outputs, self._load(types, threads=1).get_outputs(), strict=True):
            declare_text(value, output.type)
            # An unknown rank looks like a scalar here, so neither is declared.
            if value.shape is None and output.shape and not value.container:
                value.shape = tuple(1 if size == 1 else None for size in output.shape)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        pairs = list(zip(self.inputs, arrays, strict=True))
        session = self.session(tuple((_type_of(value, data), None) for value, data in pairs))
        try:
            feeds = {value.name: _to_feed(data) for value, data in pairs if data is not None}
            kinds = [output.type for output in session.get_outputs()]
            if any(is_foreign(DataType.from_onnx(parse_type(k).tensor_type.elem_type or 1)) for k in kinds):
                return _run_raw(session, feeds)
            results = zip(session.run(None, feeds), kinds, strict=True)
            return [boxed(result) if "map(" in kind else result for result, kind in results]
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(f"{self}: onnxruntime failed on these inputs: {error}") from error

    def _load(self, types: Types, threads: int = 0) -> Any:
        options, proto = self._options(threads), self._proto(types)
        try:
            return cpu_session(proto.SerializeToString(), options)
        except Exception as error:
            raise UnsupportedError(
                f"{self}: neither the device nor onnxruntime can run it: {error}"
            ) from error

    def _options(self, threads: int) -> Any:
        given = self._given_options
        if given and any(layer.domain not in BUILT_IN_DOMAINS for layer in self._graph.all_layers()):
            return given  # They may hold a library of custom operators, which cannot be copied out.
        options = import_onnxruntime("The fallback").SessionOptions()
        options.intra_op_num_threads = threads or (given.intra_op_num_threads if given else 0)
        options.log_severity_level = 4  # Its errors reach the user through ours.
        # Spinning threads would take the cores from the layers that follow.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    def _proto(self, types: Types) -> onnx.ModelProto:
        # Before version 4, initializers had to be inputs as well.
        source = self._loaded.proto
        model = onnx.ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
        graph = model.graph
        graph.name = "fallback"
        for value, (text, rank) in zip(self.inputs, types, strict=True):
            kind = parse_type(text)
            if rank and kind.HasField("tensor_type"):
                kind = onnx.helper.make_tensor_type_proto(kind.tensor_type.elem_type, [None] * rank)
            graph.input.append(onnx.helper.make_value_info(value.name, kind))
        graph.output.extend(onnx.helper.make_empty_tensor_value_info(value.name) for value in self._outputs)
        names = {value.name for value in self._weights}
        graph.initializer.extend(
            tensor for tensor in source.graph.initializer if as_text(tensor.name) in names
        )
        graph.node.extend(layer.source for layer in (*self._literals, *self._part.layers))
        self._loaded.weights.embed(graph)
        return model


def _type_of(value: Value, data: Any) -> str:
    if value.container and value.dtype:
        return declared_text(value.dtype, value.container)
    if isinstance(data, list):
        return declared_text(dtype_of(data[0]) if data else DataType.F32, "seq")
    return "optional(tensor(float))" if data is None else declared_text(dtype_of(data), "")


def _to_feed(data: Any) -> Any:
    if isinstance(data, list):
        return [_to_feed(item) for item in data]
    return to_value(data) if is_foreign(dtype_of(data)) else unboxed(data)


def _run_raw(session: Any, feeds: dict[str, Any]) -> list[Any]:
    values = {name: to_value(data) if isinstance(data, np.ndarray) else data for name, data in feeds.items()}
    return [to_array(result).copy() for result in session.run_with_ort_values(None, values)]

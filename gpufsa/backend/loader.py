"""Reading an ONNX model into layers."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from gpufsa.core.errors import ModelError
from gpufsa.core.graph import Graph
from gpufsa.layer_support.onnx_graphs import Converter, declare

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


@dataclass
class Model:
    """A model as layers, and as onnx-ir holds it."""

    graph: Graph
    ir: ir.Model
    converter: Converter

    def infer_types(self) -> None:
        """Add what ONNX's shape inference can tell to the values' declarations."""
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(self.ir)
        for source, value in self.converter.values.items():
            if value is not None:
                declare(value, source)


def load(source: ModelSource) -> Model:
    model = _read(source)
    if model.functions:
        passes.InlinePass()(model)
    converter = Converter(model.opset_imports)
    graph = converter.graph(model.graph)
    if model.ir_version < 4:
        # Until then every initializer had to be listed as an input.
        graph.inputs = [value for value in graph.inputs if value.constant is None]
    return Model(graph, model, converter)


def _read(source: ModelSource) -> ir.Model:
    if isinstance(source, onnx.ModelProto):
        return ir.from_proto(source)
    name = "The model" if isinstance(source, bytes) else repr(os.fspath(source))
    try:
        if isinstance(source, bytes):
            return ir.from_proto(onnx.ModelProto.FromString(source))
        return ir.load(Path(source).absolute(), format="protobuf")
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror}.") from error
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}.") from error

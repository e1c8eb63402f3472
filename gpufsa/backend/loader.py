"""Reading an ONNX model into layers."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from gpufsa.backend.maps import declare_text, without_maps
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
        with contextlib.suppress(ir.serde.SerdeError):  # onnx-ir cannot hold an inferred map type.
            passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(self.ir)
        for source, value in self.converter.values.items():
            if value is not None and source.type is not None:
                declare(value, source)


def load(source: ModelSource) -> Model:
    proto, maps = without_maps(_read(source))
    model = ir.serde.deserialize_model(proto)
    if not isinstance(source, bytes | onnx.ModelProto):
        ir.external_data.set_base_dir(model.graph, Path(source).absolute().parent)
    if model.functions:
        passes.InlinePass()(model)
    converter = Converter(model.opset_imports)
    graph = converter.graph(model.graph)
    for value in converter.values.values():
        if value and value.name in maps:
            declare_text(value, maps[value.name])
    if model.ir_version < 4:
        # Until then every initializer had to be listed as an input.
        graph.inputs = [value for value in graph.inputs if value.constant is None]
    return Model(graph, model, converter)


def _read(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    name = "The model" if isinstance(source, bytes) else repr(os.fspath(source))
    try:
        return onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror}.") from error
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}.") from error

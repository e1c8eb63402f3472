"""Reading an ONNX model into layers."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from gpufsa.backend.metadata import NO_VERSION, ModelMetadata
from gpufsa.backend.onnx import inline_weights, other_formats, sparse, structure, weights
from gpufsa.backend.onnx.files import MAX_FILE_BYTES, ModelFiles, ModelSource
from gpufsa.backend.onnx.map_types import declare_text, without_maps
from gpufsa.backend.ort.options import apply_session_options
from gpufsa.core.errors import Error, ModelError
from gpufsa.core.files import release_pages
from gpufsa.core.graph import Graph
from gpufsa.layer_support.onnx_graphs import Converter, as_text, declare

# onnx-ir logs, with tracebacks, what our errors go on to say. This keeps it from stderr by default.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass
class Model:
    """A model as layers, and as onnx-ir holds it."""

    graph: Graph
    ir: ir.Model
    converter: Converter
    metadata: ModelMetadata
    # onnxruntime's SessionOptions, if it was loaded with some.
    session_options: Any = None

    def infer_types(self) -> None:
        """Add what ONNX's shape inference can tell to the values' declarations."""
        if any("map(" in value.container for value in self.graph.inputs):
            return  # It would see that input untyped, on which onnx 1.23 crashes.
        with contextlib.suppress(ir.serde.SerdeError):  # onnx-ir cannot hold an inferred map type.
            passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(self.ir)
        for source, value in self.converter.values.items():
            if value is not None and source.type is not None:
                declare(value, source)


def load(source: ModelSource | ModelFiles, session_options: Any = None) -> Model:
    """Read and check a model. Large weights in external files are mapped, not read.

    onnxruntime's `session_options` may replace weights and fix sizes.
    """
    files = source if isinstance(source, ModelFiles) else ModelFiles(source)
    name = files.name
    try:
        proto, set_aside = _proto(files)
    except ModelError:
        file = files.path or (files.main and files.main.obj)
        if isinstance(file, Path | bytes) and (advice := other_formats.advice(file)):
            raise ModelError(f"{name} is not an ONNX model. It is {advice}.") from None
        raise
    if session_options is not None:
        apply_session_options(session_options, proto, has_path=files.path is not None)
    try:
        return replace(_convert(proto, files, set_aside), session_options=session_options)
    except (Error, MemoryError):
        raise
    except Exception as error:  # onnx-ir reports malformed models with errors of many kinds.
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        raise ModelError(f"{name} is malformed: {str(cause)[:300]}") from error


def _proto(files: ModelFiles) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model, and the weights that parsing has set aside."""
    name = files.name
    proto, set_aside = (files.proto, {}) if files.main is None else _parse(files.main, name)
    if not proto.HasField("graph"):
        raise ModelError(f"{name} is not an ONNX model: it has no graph.")
    if not proto.opset_import and proto.ir_version >= 3:
        raise ModelError(f"{name} imports no opset: it may be cut short.")
    return proto, set_aside


def _metadata(proto: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=as_text(proto.producer_name),
        graph_name=as_text(proto.graph.name),
        domain=as_text(proto.domain),
        description=as_text(proto.doc_string),
        graph_description=as_text(proto.graph.doc_string),
        version=proto.model_version if proto.HasField("model_version") else NO_VERSION,
        custom_metadata_map={as_text(entry.key): as_text(entry.value) for entry in proto.metadata_props},
    )


def _convert(proto: onnx.ModelProto, files: ModelFiles, set_aside: dict[str, Any]) -> Model:
    structure.check(proto)
    proto, maps = without_maps(sparse.densified(proto))
    model = ir.serde.deserialize_model(proto)
    for graph_or_body in (model.graph, *(function.graph for function in model.functions.values())):
        structure.sort(graph_or_body)
    if model.functions:
        passes.InlinePass()(model)
    weights.attach(model, files, set_aside)
    converter = Converter(model.opset_imports)
    graph = converter.graph(model.graph)
    for value in converter.values.values():
        if value and value.name in maps:
            declare_text(value, maps[value.name])
    if model.ir_version < 4:
        # Until then every initializer had to be listed as an input.
        graph.inputs = [value for value in graph.inputs if value.constant is None]
    return Model(graph, model, converter, _metadata(proto))


def _parse(data: memoryview, name: str) -> tuple[onnx.ModelProto, dict[str, Any]]:
    if not data:
        raise ModelError(f"{name} is empty.")
    if len(data) > MAX_FILE_BYTES:
        raise ModelError(f"{name} is not an ONNX model: those keep weights over 2 GB in external files.")
    try:
        return inline_weights.parse(data)
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short: {error}.") from error
    finally:
        release_pages(data)

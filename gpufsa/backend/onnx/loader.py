"""Reading an ONNX model into layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from gpufsa.backend.metadata import NO_VERSION, ModelMetadata
from gpufsa.backend.onnx import inference, inline_weights, other_formats, sparse, structure
from gpufsa.backend.onnx.files import MAX_FILE_BYTES, ModelFiles, ModelSource
from gpufsa.backend.onnx.weights import Weights, nbytes, tensors
from gpufsa.backend.ort.options import apply_session_options
from gpufsa.core.errors import Error, ModelError
from gpufsa.core.files import release_pages
from gpufsa.core.graph import Graph
from gpufsa.layer_support.onnx_graphs import Converter
from gpufsa.layer_support.onnx_types import as_text


@dataclass
class Model:
    """A model as layers, and the `proto` that they come from: in order, and with its functions inlined."""

    graph: Graph
    proto: onnx.ModelProto
    weights: Weights
    metadata: ModelMetadata
    # onnxruntime's SessionOptions, if it was loaded with some.
    session_options: Any = None

    def infer_types(self) -> None:
        """Add what ONNX's shape inference can tell to the values' declarations."""
        inference.infer_types(self.graph, self.proto, self.weights)

    def whole(self) -> onnx.ModelProto | None:
        """A copy that holds all its weights, or None if they are too large for that."""
        if sum(map(nbytes, tensors(self.proto.graph))) >= MAX_FILE_BYTES:
            return None
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        self.weights.embed(copy.graph)
        return copy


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
    except Exception as error:  # onnx and onnx-ir report malformed models with errors of many kinds.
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
    proto = sparse.densified(proto)
    for body in (proto.graph, *proto.functions):
        structure.sort(body)
    if proto.functions:
        from gpufsa.backend.onnx.editing import inlined

        proto = inlined(proto)
    weights = Weights(proto.graph, files, set_aside)
    graph = Converter(proto.opset_import, weights.constant).graph(proto.graph)
    if proto.ir_version < 4:
        # Until then every initializer had to be listed as an input.
        graph.inputs = [value for value in graph.inputs if value.constant is None]
    return Model(graph, proto, weights, _metadata(proto))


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

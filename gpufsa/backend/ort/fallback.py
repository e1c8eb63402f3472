"""Handing the layers that the device cannot run to onnxruntime's CPU provider."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.ort.cpu_model import CpuModel
from gpufsa.backend.ort.library import import_onnxruntime
from gpufsa.backend.ort.partition import Partition, partition
from gpufsa.core.errors import Error
from gpufsa.core.graph import Graph, Layer
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.onnx_types import declared_text
from gpufsa.layer_support.registry import Definition, Stepwise

MAX_NAMED = 20


def _stepwise(*inputs: Any, model: CpuModel) -> Stepwise:
    return Stepwise()


_FALLBACK = Definition("Fallback", _stepwise, domain="gpufsa", types=frozenset(DataType))


def settled(loaded: Model, analysis: Analysis) -> Analysis:
    """The verdicts that a split goes by, which may need types that only onnxruntime knows."""
    typed = all(_is_typed(layer, analysis) for layer in loaded.graph.layers)
    return analysis if typed else _analyse_with_types(loaded, analysis)


def split(loaded: Model, analysis: Analysis) -> Graph:
    """The model's graph, with one layer in place of each partition that onnxruntime runs."""
    graph, analysis = loaded.graph, settled(loaded, analysis)
    refused = [layer for layer in graph.layers if not analysis.statuses[layer]]
    for layer in refused[:1]:
        import_onnxruntime(f"{layer}: {analysis.statuses[layer].reason}. The fallback")
    parts = partition(graph.layers, refused)
    shared = {*graph.outputs, *(value for part in parts for value in part.reads)}
    layers = []
    for part in parts:
        if not part.chosen:
            layers += part.layers
        elif outputs := [value for value in part.results if value in shared]:
            model = CpuModel(loaded, part, outputs)
            if (types := _known_types(model, analysis)) is not None:
                model.session(types)  # What onnxruntime cannot run either should fail at load.
            layer = Layer(_FALLBACK.name, tuple(model.inputs), tuple(outputs), {"model": model})
            layer.domain, layer.source = _FALLBACK.domain, _FALLBACK
            layers.append(layer)
    warnings.warn(announcement({layer: analysis.statuses[layer].reason for layer in refused}), stacklevel=8)
    return Graph(graph.inputs, graph.outputs, layers)


def announcement(reasons: Mapping[Layer, str]) -> str:
    """The warning that names the layers left to onnxruntime."""
    lines = [f"{layer}: {reason}." for layer, reason in reasons.items()][:MAX_NAMED]
    if len(reasons) > MAX_NAMED:
        lines.append(f"And {len(reasons) - MAX_NAMED} more, which 'gpufsa support' lists.")
    return "\n  ".join([f"{len(reasons)} of the model's layers run on onnxruntime's CPU provider:", *lines])


def _is_typed(layer: Layer, analysis: Analysis) -> bool:
    return all(value.dtype or analysis.lowering.has(value) for value in filter(None, layer.outputs))


def _analyse_with_types(loaded: Model, first: Analysis) -> Analysis:
    """Judge the layers again, asking onnxruntime for each type that is not known.

    ONNX cannot infer types for other domains, and the layers that follow may get strings or maps.
    """
    analysis = Analysis(first.lowering.target)
    analysis.graph(Graph(loaded.graph.inputs, [], []))
    for layer in loaded.graph.layers:
        analysis.layer(layer)
        if _is_typed(layer, analysis):
            continue
        part = Partition([layer], True)
        model = CpuModel(loaded, part, part.results)
        if (types := _known_types(model, analysis)) is not None:
            # The device may run what onnxruntime cannot; if not, loading its partition says so.
            with contextlib.suppress(Error):
                model.declare_outputs(types)
            analysis.layer(layer)
    return analysis


def _known_types(model: CpuModel, analysis: Analysis) -> tuple[tuple[str, int | None], ...] | None:
    types: list[tuple[str, int | None]] = []
    for value in model.inputs:
        if isinstance(tensor := analysis.lowering[value], Tensor):
            types.append((declared_text(tensor.dtype, value.container), analysis.rank(value)))
        elif value.dtype:
            types.append((declared_text(value.dtype, value.container), None))
        else:
            return None
    return tuple(types)

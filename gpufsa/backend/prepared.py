"""A model that has been loaded and checked for a device, with the graph that a session runs."""

from __future__ import annotations

import dataclasses

from gpufsa.backend.interface import Interface, Port
from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.ort import fallback as fallbacks
from gpufsa.core.errors import ModelError, UnsupportedError
from gpufsa.core.graph import Graph, Value
from gpufsa.core.target import Target
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.onnx_types import declared_text


def analysed(loaded: Model, target: Target) -> Analysis:
    """The status of each of a model's layers."""
    analysis = Analysis(target, loaded.infer_types)
    analysis.graph(loaded.graph)
    return analysis


def load_planner() -> None:
    """Load the modules and the templates that every plan needs."""
    from gpufsa.backend.stages import planner  # noqa: F401
    from gpufsa.workloads.kernels.codegen.writer import helper_macros

    helper_macros()


def prepare(loaded: Model, analysis: Analysis, fallback: bool) -> tuple[Graph, Interface]:
    """With `fallback`, the graph has one layer in place of each partition that onnxruntime runs."""
    graph = loaded.graph
    refused = [layer for layer in graph.layers if not analysis.statuses[layer]]
    reasons = [f"{layer}: {analysis.statuses[layer].reason}." for layer in refused]
    if refused and refused[0] in analysis.malformed:
        raise ModelError(reasons[0])
    if refused and not fallback:
        raise UnsupportedError(
            "\n  ".join([f"{len(refused)} of the model's layers cannot run on the device:", *reasons])
        )
    if refused:
        graph = fallbacks.split(loaded, analysis)
    return graph, interface_of(loaded, bool(refused))


def interface_of(loaded: Model, falls_back: bool = False) -> Interface:
    inputs, outputs = (tuple(map(_port, values)) for values in (loaded.graph.inputs, loaded.graph.outputs))
    return Interface(inputs, outputs, dataclasses.asdict(loaded.metadata), falls_back)


def _port(value: Value) -> Port:
    code, text = value.dtype.code if value.dtype else None, declared_text(value.dtype, value.container)
    return Port(value.name, code, value.shape, value.container, text, value.constant is not None)

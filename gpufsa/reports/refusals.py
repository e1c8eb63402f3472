"""Refused layers, grouped by cause, and what the user can do about each cause."""

from __future__ import annotations

from dataclasses import dataclass

from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.ort.fallback import settled
from gpufsa.backend.prepared import analysed
from gpufsa.core.graph import Layer
from gpufsa.core.target import Target
from gpufsa.layer_support.analysis import Analysis

# The first phrase that a reason holds picks the way out.
_WAYS_OUT = {
    "float64": "Export the model in float32, or choose a device with fp64 (see gpufsa devices).",
    "of type string": "Do the text processing outside the model, and feed it numbers.",
    "of type": "Cast the layer's inputs to float32 or an integer type when exporting.",
    "the attribute": "Export the model without that attribute.",
    "this operator (domain": "Export standard operators only, or use gpufsa.register_operator.",
    "no definition": "Express it with other operators, or define it with gpufsa.register_operator.",
    "": "Change the layer so that this no longer holds.",
}


@dataclass(frozen=True)
class Refusal:
    """The layers refused for one reason. A `malformed` layer would fail on any backend."""

    reason: str
    ops: list[str]
    layers: list[str]
    malformed: bool
    way_out: str


def verdicts(loaded: Model, target: Target) -> Analysis:
    """Each layer's status, as a session with fallback finds it."""
    analysis = analysed(loaded, target)
    refused = [layer for layer in loaded.graph.layers if not analysis.statuses[layer]]
    return settled(loaded, analysis) if refused and refused[0] not in analysis.malformed else analysis


def refusals(layers: list[Layer], analysis: Analysis) -> list[Refusal]:
    """The most common cause first."""
    causes: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        if not (status := analysis.statuses[layer]):
            causes.setdefault((status.reason, layer in analysis.malformed), []).append(layer)
    found = []
    for (reason, malformed), refused in causes.items():
        advice = next(advice for phrase, advice in _WAYS_OUT.items() if phrase in reason)
        way_out = "The layer is malformed: export the model again." if malformed else advice
        ops = sorted({layer.op for layer in refused})
        found.append(Refusal(reason, ops, [layer.name for layer in refused], malformed, way_out))
    return sorted(found, key=lambda refusal: -len(refusal.layers))

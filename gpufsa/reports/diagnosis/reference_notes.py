"""When a difference from onnxruntime says as much about onnxruntime as about the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from gpufsa.backend.onnx.editing import editable
from gpufsa.backend.onnx.files import ModelSource
from gpufsa.backend.onnx.loader import load
from gpufsa.core.errors import Error
from gpufsa.core.graph import Graph
from gpufsa.inputs.files import flattened
from gpufsa.reports.difference import allows_bytes, difference
from gpufsa.reports.reference import Reference, to_rewrite
from gpufsa.reports.text import counted, error, some

# The accuracy_level that asks for float32.
_FLOAT32 = 1
# onnxruntime differs "as much" from itself if it does by this part of our difference from it.
_AS_MUCH = 1 / 3
Arrays = Mapping[str, Any]


def own_differences(model: ModelSource, feeds: Arrays, expected: Arrays) -> dict[str, float]:
    """How far each of onnxruntime's outputs moves when its graph optimisations are on, if they work."""
    try:
        other = flattened(Reference(model, optimise=True).run(feeds))
    except Error:
        return {}
    return {name: difference(other.get(name), array).relative for name, array in expected.items()}


def unsteady(failed: Mapping[str, float], own: Mapping[str, float], tolerance: float) -> list[str]:
    """A note on the outputs, among those that failed by some error, that onnxruntime does not repeat."""
    names = [name for name, ours in failed.items() if tolerance < own.get(name, 0) >= _AS_MUCH * ours]
    if not names:
        return []
    moved = f"{some(list(map(repr, names)))} by {error(max(own[name] for name in names))}"
    return [
        f"onnxruntime differs about as much from itself: its graph optimisations move {moved}."
        " The model magnifies rounding or draws random numbers, so this need not be a fault."
    ]


def in_bytes(model: ModelSource, graph: Graph, feeds: Arrays, ours: Arrays, theirs: Arrays) -> list[str]:
    """A note on layers that onnxruntime computes in 8 bits. `ours` has the device's outputs that differ."""
    if not (count := sum(map(allows_bytes, graph.all_layers()))):
        return []
    layers = counted(count, "MatMulNBits layer")
    note = f"onnxruntime computes {layers} in 8 bits (accuracy_level 4), and the device may too."
    if not ours:
        return [note]
    try:
        exact = flattened(Reference(_in_float32(model)).run(feeds))
    except Error as cause:
        return [f"{note} {cause}"]
    device, reference = (
        error(max(difference(side.get(name), exact.get(name)).relative for name in ours))
        for side in (ours, theirs)
    )
    return [f"{note} Against those in float32, onnxruntime is off by {reference} and the device by {device}."]


def _in_float32(model: ModelSource) -> Any:
    edited = editable(to_rewrite(load(model), "The accuracy_level can be changed"))
    for node in edited.graph.all_nodes():
        if node.op_type == "MatMulNBits":
            node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", _FLOAT32)
    return ir.to_proto(edited)

"""Each layer's error, split into what it adds and what it inherits.

There are three runs. The device and onnxruntime each run the model with intermediates as further
outputs (taps), which gives the total error. Then onnxruntime runs every layer on the inputs that the
device gave that layer. The device's distance from this third result is the layer's own error,
and this result's distance from onnxruntime's first is the inherited error.

Where only some intermediates are tapped, the layers from one tap to the next count as one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes

from gpufsa.backend.onnx.editing import editable
from gpufsa.backend.onnx.loader import Model
from gpufsa.backend.session import InferenceSession
from gpufsa.core.graph import Graph, Value
from gpufsa.core.types import DataType
from gpufsa.reports.difference import relative_error
from gpufsa.reports.reference import Reference, to_rewrite

# Put before the names that the rewritten models add, to keep them apart from the model's own.
_MARK = "gpufsa tap: "


@dataclass(frozen=True)
class LayerError:
    """Relative errors of one output of a layer. `depth` counts the longest path from an input.

    `own` is what the last `span` layers add, of which this is the last. `incoming` is the largest total
    error of their inputs, and `growth` is `inherited` over that.
    """

    name: str
    op: str
    output: str
    depth: int
    total: float
    own: float
    inherited: float
    problem: str
    incoming: float = 0.0
    growth: float = 0.0
    span: int = 1


class _Errors(NamedTuple):
    total: float
    own: float
    inherited: float
    problem: str
    span: frozenset[str]


class Taps:
    """Measures errors inside a model, which it rewrites. `depths` has the values that depend on the feeds."""

    def __init__(
        self,
        loaded: Model,
        feeds: Mapping[str, Any],
        open_session: Callable[[onnx.ModelProto], InferenceSession],
    ) -> None:
        self._graph, self._open_session = loaded.graph, open_session
        self._model = editable(to_rewrite(loaded, "Layers can be compared"))
        self.depths = _depths(loaded.graph, feeds)
        # What each side feeds. Once a value is cut from its readers, that side's result for it is fed too.
        self._our_feeds, self._their_feeds = dict(feeds), dict(feeds)
        self._values = {v.name: v for node in self._model.graph for v in node.outputs if v.name}
        self._found: dict[str, _Errors] = {}
        for value in self._values.values():
            if not value.is_graph_output():
                # Exporters leave the example's sizes on intermediates.
                value.shape = None

    def measure(
        self, names: Collection[str], in_place: bool, step: Callable[[str], None]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Measure some values. Returns the device's and onnxruntime's results for the model's outputs.

        `in_place` leaves each an intermediate on the device, with the layout and type that it has anyway.
        """
        graph = self._model.graph
        wanted = set(names)
        outputs = {str(value.name): value for value in graph.outputs}
        taps = {name: self._values[name] for name in names}
        step("Running the layers in onnxruntime")
        expected = Reference(self._with_outputs(outputs | taps)).run(self._their_feeds)
        taps = {name: tap for name, tap in taps.items() if isinstance(expected[name], np.ndarray)}

        step("Running the layers on the device")
        inner = [name for name in taps if in_place and name not in outputs]
        copies = {name: node for name in inner if (node := _exact_copy(taps[name], expected[name].dtype))}
        graph.extend(copies.values())
        read = outputs | taps | {name: node.outputs[0] for name, node in copies.items()}
        with self._open_session(self._with_outputs(read)) as session:
            actual = dict(zip(read, session.run(None, self._our_feeds), strict=True))
        for name, node in copies.items():
            copied = actual[name]
            actual[name] = (
                np.asarray(-copied) if node.op_type == "Neg" else copied.astype(expected[name].dtype)
            )
        graph.outputs.clear()
        graph.remove(list(copies.values()), safe=True)

        step("Telling own from inherited error")
        for name, tap in taps.items():
            self._cut(tap, actual[name], expected[name])
        alone = Reference(self._with_outputs(taps)).run(self._our_feeds) if taps else {}
        spans = self.spans(lambda value, _: value.name in wanted or value.name in self._found)
        for name in taps:
            ours, local, theirs = actual[name], alone[name], expected[name]
            (total, problem), (own, own_problem) = relative_error(ours, theirs), relative_error(ours, local)
            self._found[name] = _Errors(
                total, own, relative_error(local, theirs)[0], own_problem or problem, spans[name]
            )
        return {name: actual[name] for name in outputs}, {name: expected[name] for name in outputs}

    def look_into(self, ends: Collection[str], most: int, in_place: bool) -> None:
        """Measure every layer of the spans that end in some taps, as far as `most` layers allow."""
        inside, graph, coarse = set[str](), self._model.graph, dict(self._found)
        for span in (coarse[end].span for end in ends):
            if len(span) > 1 and len(inside | span) <= most:
                inside |= span
        if not inside:
            return
        names = [value.name for value in self.depths if value.name in inside]
        graph.outputs.clear()
        graph.outputs.extend(self._values[name] for name in names)
        passes.RemoveUnusedNodesPass()(self._model)
        for unused in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(unused)
            self._our_feeds.pop(str(unused.name), None)
            self._their_feeds.pop(str(unused.name), None)
        graph.outputs.clear()
        self.measure(names, in_place, lambda work: None)
        # An error that needs fused layers to show is gone now, and stays with its whole span.
        self._found |= {end: coarse[end] for end in ends if self._found[end].total < coarse[end].total / 10}

    def errors(self) -> list[LayerError]:
        """All that has been measured, in the model's order."""
        errors, carried = [], dict[Value, float]()
        for layer in self._graph.layers:
            incoming = max((carried.get(value, 0.0) for value in layer.reads), default=0.0)
            for value in filter(None, layer.outputs):
                found = self._found.get(value.name)
                # Unequal integers have no relative error, so they pass on that of their inputs.
                carried[value] = found.total if found and found.total < np.inf else incoming
                if found:
                    place = layer.name, layer.op, value.name, self.depths[value]
                    growth = found.inherited / incoming if incoming else 0.0
                    errors.append(LayerError(*place, *found[:4], incoming, growth, len(found.span)))
        return errors

    def spans(self, is_tap: Callable[[Value, int], bool]) -> dict[str, frozenset[str]]:
        """For each tap, itself and the values that lead to it from the taps before.

        `is_tap` is asked of each value in turn, and is told how long its span would be.
        """
        spans, untapped = {}, dict[Value, frozenset[str]]()
        for layer in self._graph.layers:
            before = frozenset[str]().union(*(untapped.get(value, ()) for value in layer.reads))
            for value in (value for value in layer.outputs if value and value in self.depths):
                if is_tap(value, len(before) + 1):
                    spans[value.name] = before | {value.name}
                else:
                    untapped[value] = before | {value.name}
        return spans

    def _cut(self, tap: ir.Value, ours: Any, theirs: Any) -> None:
        """Have a value's readers take an input in its place."""
        if not tap.uses():
            return
        kind, name = ir.TensorType(ir.DataType.from_numpy(theirs.dtype)), f"{_MARK}fed {tap.name}"
        cut = ir.Value(name=name, type=kind, shape=ir.Shape([None] * theirs.ndim))
        tap.replace_all_uses_with(cut)
        self._model.graph.inputs.append(cut)
        self._our_feeds[name] = ours if (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) else theirs
        self._their_feeds[name] = theirs

    def _with_outputs(self, outputs: Mapping[str, ir.Value]) -> onnx.ModelProto:
        self._model.graph.outputs.clear()
        self._model.graph.outputs.extend(outputs.values())
        return ir.to_proto(self._model)


def _exact_copy(tap: ir.Value, dtype: Any) -> ir.Node | None:
    """A layer whose result tells a value exactly. An output would be row-major, and never rounded."""
    result, stored = [ir.Value(name=f"{_MARK}{tap.name}")], DataType.from_numpy(dtype)
    if stored is DataType.F32:
        return ir.node("Neg", [tap], outputs=result)
    if stored in (DataType.F16, DataType.U8, DataType.S8):
        return ir.node("Cast", [tap], {"to": onnx.TensorProto.FLOAT}, outputs=result)
    return None


def _depths(graph: Graph, feeds: Mapping[str, Any]) -> dict[Value, int]:
    """The depth of each value that depends on an input."""
    depths = {value: 0 for value in graph.inputs if value.name in feeds}
    for layer in graph.layers:
        if before := [depths[value] for value in layer.reads if value in depths]:
            depths |= dict.fromkeys(filter(None, layer.outputs), max(before) + 1)
    return depths

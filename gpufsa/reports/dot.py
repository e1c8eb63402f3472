"""A support report as a Graphviz graph."""

from __future__ import annotations

from collections import defaultdict

from gpufsa.reports.report import JSON_VERSION
from gpufsa.reports.support import SupportReport
from gpufsa.reports.text import printable

_COLOURS = {"device": "#d7ebfa", "fallback": "#f9c9c4", "none": "#f0f0f0"}


def to_dot(report: SupportReport) -> str:
    """Layers as nodes, boxed by the kernel that they are fused into. Refused layers are red."""
    lines = [
        f"// gpufsa.dot version {JSON_VERSION}",
        "digraph model {",
        '  node [shape=box, style="rounded,filled", fontname="sans-serif", fontsize=10];',
        '  graph [style=rounded, color="#2b6cb0", fontname="sans-serif", fontsize=10, labeljust=l];',
    ]
    boxes, edges = defaultdict(list), []
    drawn = set()
    for position, layer in enumerate(report.layers):
        # Constants would double the graph's size and say nothing.
        if layer.placement == "none" and not layer.inputs:
            continue
        drawn.add(position)
        label = _quoted(layer.op, layer.name, *layer.outputs[:1], layer.reason)
        # A view that several kernels read is in each of them, but a node can be in one box only.
        boxes[layer.groups[-1] if layer.groups else None].append(
            f'n{position} [label={label}, fillcolor="{_COLOURS[layer.placement]}"];'
        )
        edges += [f"  n{source} -> n{position};" for source in layer.reads if source in drawn]
    lines += [f"  {node}" for node in boxes.pop(None, [])]
    for group, nodes in boxes.items():
        lines += [f"  subgraph cluster_{group} {{", f'    label="kernel {group}";']
        lines += [*(f"    {node}" for node in nodes), "  }"]
    return "\n".join([*lines, *edges, "}", ""])


def _quoted(*lines: str) -> str:
    # Graphviz reads entities in plain labels too.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'

"""Checks on the shape of a model as a whole: its size, its nesting and the order of its nodes."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from gpufsa.core.errors import ModelError

# Both count what is inside subgraphs, and inside functions at each call.
MAX_NODES = 500_000
MAX_NESTING = 30


def check(model: onnx.ModelProto) -> None:
    """Refuse broken nodes, and what inlining could not finish: small functions can stand for billions."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[Any, tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], calls: tuple[Any, ...]) -> tuple[int, int]:
        """The number of nodes, and the levels of nesting below them."""
        if len(calls) > MAX_NESTING:
            return 0, len(calls)
        count = levels = 0
        for node in nodes:
            _check_fields(node)
            parts = [measure(graph.node, (*calls, None)) for graph in _subgraphs(node)]
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key in calls:
                    raise ModelError(
                        f"The function {node.op_type!r} calls itself, directly or through others."
                    )
                if key not in measured:
                    measured[key] = measure(functions[key].node, (*calls, key))
                parts.append(measured[key])
            count += 1 + sum(inner for inner, _ in parts)
            levels = max([levels, *(1 + below for _, below in parts)])
        return count, levels

    count, levels = measure(model.graph.node, ())
    if levels > MAX_NESTING:
        raise ModelError(f"The model nests subgraphs and functions more than {MAX_NESTING} deep.")
    if count > MAX_NODES:
        raise ModelError(
            f"The model has {count:,} nodes with its functions inlined; the limit is {MAX_NODES:,}."
        )


def _check_fields(node: onnx.NodeProto) -> None:
    # Protobuf hands over bytes where a string is not UTF-8.
    if not all(isinstance(text, str) for text in (node.op_type, node.domain)):
        raise ModelError(f"Node {node.name!r}: the name of its operator or domain is not text.")
    for attribute in node.attribute:
        if not attribute.type and not attribute.ref_attr_name:
            raise ModelError(f"{node.op_type} {node.name!r}: the attribute {attribute.name!r} has no type.")


def bodies(*roots: Any) -> Iterator[Any]:
    """Some graphs or functions, each followed by every graph inside it."""
    for body in roots:
        yield body
        for node in body.node:
            yield from bodies(*_subgraphs(node))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def sort(body: onnx.GraphProto | onnx.FunctionProto) -> set[str]:
    """Put nodes after those they read from, in subgraphs too. Nodes that are in order stay as they are.

    Returns the names that the nodes read and do not define.
    """
    nodes = list(body.node)
    reads = [set(node.input).union(*map(_sort_subgraph, _subgraphs(node))) for node in nodes]
    # Backwards, so that a name that is defined twice is reported as that, and not as a cycle.
    makers = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output if name}
    needs = {i: [makers[name] for name in names if name in makers] for i, names in enumerate(reads)}
    if any(earlier >= i for i in needs for earlier in needs[i]):
        ordered = [nodes[i] for i in _order(needs, nodes)]
        del body.node[:]
        body.node.extend(ordered)
    return set[str]().union(*reads).difference(makers)


def _sort_subgraph(graph: onnx.GraphProto) -> set[str]:
    """Returns the names that it reads from the graphs around it."""
    return sort(graph) - {own.name for own in (*graph.input, *graph.initializer)}


def _order(needs: dict[int, list[int]], nodes: list[onnx.NodeProto]) -> list[int]:
    """The positions of the nodes, each time the first whose inputs are ready."""
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [f"{nodes[i].op_type} {nodes[i].name or nodes[i].output[0]!r}" for i in error.args[1]]
        shown = " -> ".join(names if len(names) <= 8 else [*names[:6], "...", names[-1]])
        raise ModelError(f"The graph has a cycle: {shown}.") from None
    order, ready = [], list[int]()
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order

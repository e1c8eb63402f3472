"""Will it run: each layer's verdict and fusion group, from metadata alone."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpufsa.backend.onnx.files import ModelSource
from gpufsa.backend.onnx.loader import Model, load
from gpufsa.backend.ort.partition import partition
from gpufsa.backend.prepared import interface_of
from gpufsa.backend.stages.guards import is_symbolic
from gpufsa.core.collector import collector_paused
from gpufsa.core.errors import InputError
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.host import is_on_host
from gpufsa.core.sizes import Symbol, atom_of, hint
from gpufsa.core.target import PRECISIONS, Precision, Target
from gpufsa.core.tensor import Input, Tensor
from gpufsa.core.types import Dim, tensor_type
from gpufsa.inputs.shapes import Shapes, chosen
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.lowering import tensors_in
from gpufsa.opencl.discovery import has_mesa
from gpufsa.reports.devices import is_stand_in, target_for
from gpufsa.reports.diagnosis.crossings import Crossing, crossings
from gpufsa.reports.dump import dump_kernels
from gpufsa.reports.kernels import FusedGroup, fused_groups
from gpufsa.reports.refusals import Refusal, refusals, verdicts
from gpufsa.reports.report import Report
from gpufsa.reports.text import model_name
from gpufsa.workloads.fusion.folding import fingerprint
from gpufsa.workloads.options import Options
from gpufsa.workloads.planning.describe import Describer
from gpufsa.workloads.planning.plan import Plan, make_plan

# Python, NumPy and a driver with its compiler, as measured with PoCL. Other drivers' figures differ.
PROCESS_BYTES = 110_000_000
# OpenCL loads every installed driver into a process, and Mesa's bring another LLVM.
MESA_BYTES = 69_000_000


@dataclass(frozen=True)
class LayerReport:
    """One layer of the model.

    `placement` is "device", "fallback", or "none" for a layer that needs no kernel. `groups`
    are the kernels it is fused into, `fusion_stop` is why its result is stored, and `reads`
    are the positions of the layers that it reads from.
    """

    name: str
    op: str
    supported: bool
    reason: str
    placement: str
    inputs: list[str]
    outputs: list[str]
    groups: list[int]
    fusion_stop: str
    reads: list[int]


@dataclass(frozen=True)
class Memory:
    """Bytes on the device. If it shares the host's memory, `peak` counts all of a warm process."""

    constants: int
    intermediates: int
    inputs_and_outputs: int
    total: int
    largest_buffer: int
    peak: int = 0


@dataclass(frozen=True)
class SupportReport(Report):
    """`ok` says that every layer runs on the device. Counts hold for the inputs' `shapes`."""

    format = "support"
    model: str
    device: str
    precision: str
    ok: bool
    shapes: dict[str, tuple[int, ...]]
    supported_layers: int
    device_flops: int
    fallback_flops: int
    device_partitions: int
    fallback_partitions: int
    memory: Memory
    warnings: list[str]
    refusals: list[Refusal]
    layers: list[LayerReport]
    groups: list[FusedGroup]
    crossings: list[Crossing] = field(default_factory=list)
    crossing_bytes: int = 0


@collector_paused()
def support_report(
    model: ModelSource,
    device: Any = None,
    precision: Precision = "fp32",
    fusion: bool = True,
    *,
    shapes: Shapes | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> SupportReport:
    """Which layers run on a device, why the others do not, and how they fuse. Compiles nothing.

    `device` may also be the path of what `gpufsa devices --json` printed on another machine.
    `shapes` maps inputs to shapes, or dynamic axes to sizes, for counting FLOPs and memory.
    `dump` is a folder that gets one standalone .cl file for each distinct kernel.
    """
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}.")
    loaded, target = load(model), target_for(device)
    graph = loaded.graph
    sizes = chosen(interface_of(loaded).inputs, shapes or {})
    analysis, plan = _planned(loaded, target, sizes, Options(precision, fusion))
    if dump is not None:
        dump_kernels(
            _planned(_as_run(load(model), sizes), target, sizes, Options(precision, fusion))[1], dump
        )
    refused = [layer for layer in graph.layers if not analysis.statuses[layer]]
    memory = _memory(plan, target, PROCESS_BYTES + MESA_BYTES * (not is_stand_in(device) and has_mesa()))
    warnings = []
    if memory.total > target.memory:
        warnings.append(f"The model needs {memory.total:,} bytes, but the device has {target.memory:,}.")
    if memory.largest_buffer > target.max_allocation:
        warnings.append(
            f"A tensor needs {memory.largest_buffer:,} bytes,"
            f" but the device allocates at most {target.max_allocation:,} at once."
        )
    layers, parts = _layers(graph, analysis, plan), partition(graph.layers, refused)
    working = {layer for layer, seen in zip(graph.layers, layers, strict=True) if seen.placement == "device"}
    copies = crossings(parts, working, functools.partial(_copied_bytes, analysis))
    return SupportReport(
        model=model_name(model),
        device=target.name,
        precision=precision,
        ok=not refused,
        shapes={v.name: sizes[v.name] for v in graph.inputs if v.name in sizes and v.constant is None},
        supported_layers=len(graph.layers) - len(refused),
        device_flops=sum(hint(kernel.flops) for kernel in plan.kernels),
        fallback_flops=sum(_estimated_flops(layer, analysis) for layer in refused),
        device_partitions=sum(not working.isdisjoint(part.layers) for part in parts),
        fallback_partitions=sum(part.chosen for part in parts),
        memory=memory,
        warnings=warnings,
        refusals=refusals(graph.layers, analysis),
        layers=layers,
        groups=fused_groups((None, info) for info in map(Describer(plan).info, plan.kernels)),
        crossings=copies,
        crossing_bytes=sum(crossing.bytes for crossing in copies),
    )


def _planned(
    loaded: Model, target: Target, shapes: Mapping[str, Sequence[int]], options: Options
) -> tuple[Analysis, Plan]:
    analysis = verdicts(loaded, target)
    _set_sizes(loaded.graph, analysis, shapes)
    stored = [tensor for tensor in analysis.stored(loaded.graph) if not is_on_host(tensor)]
    return analysis, make_plan(stored, target, options)


def _as_run(loaded: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    """Fix the dynamic axes that a run at these shapes would fix. One token gets kernels of its own."""
    for value in loaded.graph.inputs:
        if value.shape and value.name in shapes:
            pairs = zip(value.shape, shapes[value.name], strict=True)
            value.shape = tuple(dim if is_symbolic(size) else size for dim, size in pairs)
    return loaded


def _set_sizes(graph: Graph, analysis: Analysis, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give the symbols their values. Verdicts came first, so they hold for any size, as a session's do."""
    axes: dict[Dim, int] = {}

    def bind(tensor: Any, numbers: Sequence[Dim]) -> None:
        for size, number in zip(tensor.shape if isinstance(tensor, Input) else (), numbers, strict=False):
            if isinstance(symbol := atom_of(size), Symbol) and isinstance(number, int):
                analysis.scope.values[symbol] = max(number, 1)

    for value in graph.inputs:
        bind(analysis.lowering[value], shapes.get(value.name, ()))
        pairs = zip(value.shape or (), shapes.get(value.name, ()), strict=False)
        axes |= {dim: number for dim, number in pairs if isinstance(dim, str)}
    for layer in graph.layers:
        read = _tensors(analysis, layer.reads)
        for value in filter(None, layer.outputs):
            # What a layer yields out of our sight is as large as declared, or else like its input.
            if isinstance(tensor := analysis.lowering[value], Input) and tensor not in read:
                like = next((t.shape for t in read if t.rank == tensor.rank), ())
                bind(tensor, [hint(size) for size in like])
                bind(tensor, [axes.get(dim, dim) for dim in value.shape or ()])


def _tensors(analysis: Analysis, values: Sequence[Value | None]) -> list[Tensor]:
    return tensors_in([analysis.lowering[value] for value in values])


def _copied_bytes(analysis: Analysis, value: Value) -> int | None:
    """None for constants and shapes, which the host has anyway."""
    tensors = _tensors(analysis, [value])
    copied = [tensor for tensor in tensors if not (tensor.constant or is_on_host(tensor))]
    return sum(hint(t.size) * t.dtype.itemsize for t in copied) if copied or not tensors else None


def _estimated_flops(layer: Layer, analysis: Analysis) -> int:
    """With no definition to count from: one per element, or a product's if the layer is one."""
    inputs, outputs = _tensors(analysis, layer.inputs), _tensors(analysis, layer.outputs)
    elements = max((hint(tensor.size) for tensor in (*inputs, *outputs)), default=0)
    if len(inputs) > 1 and outputs and inputs[0].rank and inputs[1].rank:
        if "Conv" in layer.op:
            return 2 * hint(outputs[0].size) * hint(inputs[1].size) // max(hint(inputs[1].shape[0]), 1)
        if "MatMul" in layer.op or "Gemm" in layer.op:
            return 2 * hint(outputs[0].size) * hint(inputs[0].shape[-1])
    return elements


def _memory(plan: Plan, target: Target, process_bytes: int) -> Memory:
    nbytes = {t: hint(plan.context.storage.nbytes(t)) for kernel in plan.kernels for t in kernel.tensors}
    constants = sum({fingerprint(t): size for t, size in nbytes.items() if t.constant}.values())
    edges = sum(size for t, size in nbytes.items() if not t.constant and t not in plan.memory.slots)
    total = constants + plan.memory.total + edges
    peak = total + process_bytes * target.shared_memory
    return Memory(constants, plan.memory.total, edges, total, max(nbytes.values(), default=0), peak)


def _layers(graph: Graph, analysis: Analysis, plan: Plan) -> list[LayerReport]:
    groups = defaultdict(list)
    for index, kernel in enumerate(plan.kernels):
        for layer in kernel.work.layers:
            groups[layer].append(index)
    # Fusion works from the outputs back, so a layer's first reason is that of its result.
    stops = {tensor.layer: reason for tensor, reason in reversed(plan.reasons.items())}
    returned = set(graph.outputs)
    producers = {value: position for position, layer in enumerate(graph.layers) for value in layer.outputs}

    @functools.cache
    def described(value: Value) -> str:
        if isinstance(tensor := analysis.lowering[value], Tensor):
            return tensor_type(tensor.dtype, tensor.shape)
        shape = ["..."] if value.shape is None else value.shape
        return f"{value.container} {tensor_type(value.dtype or '?', shape)}".strip()

    reports = []
    for layer in graph.layers:
        status, stop = analysis.statuses[layer], stops.get(layer, "")
        if stop == "it is an output" and returned.isdisjoint(layer.outputs):
            stop = "it leaves this stage: the host, a subgraph or onnxruntime reads it"
        # A subgraph's kernels, and those of a layer whose inputs are unknown, are planned in the run.
        unplanned = layer.subgraphs or not all(map(analysis.lowering.has, layer.reads))
        reports.append(
            LayerReport(
                name=layer.name,
                op=layer.op,
                supported=status.ok,
                reason=status.reason,
                placement="fallback" if not status else "device" if groups[layer] or unplanned else "none",
                inputs=[described(value) for value in layer.inputs if value],
                outputs=[described(value) for value in layer.outputs if value],
                groups=groups[layer],
                fusion_stop=stop,
                reads=sorted({producers[value] for value in layer.reads if value in producers}),
            )
        )
    return reports

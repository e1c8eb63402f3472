"""The provider's logic: which layers it takes, and how it runs them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence

from gpufsa.backend.cache.entry import graph_entry
from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.ort.abi.tensors import Tensors
from gpufsa.backend.ort.fallback import announcement
from gpufsa.backend.ort.library import BUILT_IN_DOMAINS
from gpufsa.backend.ort.partition import Partition, partition
from gpufsa.backend.ort.provider_options import provider_settings
from gpufsa.backend.ort.raw_tensors import array_at, write_at
from gpufsa.backend.stages.runner import Runner
from gpufsa.backend.stages.values import RunValue, on_host
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.tensor import constant
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.onnx_graphs import has_body
from gpufsa.opencl.handles import TensorHandle
from gpufsa.workloads.factory import WorkloadFactory
from gpufsa.workloads.runtime.random_keys import RandomKeys


class Provider:
    """The provider of one session. Its partitions share a queue, weights and scratch memory."""

    def __init__(self, options: Mapping[str, str]) -> None:
        settings = provider_settings(options)
        seed = settings.pop("seed", None)
        self._cache = Cache.configured() if settings.pop("cache", True) else None
        self._factory = WorkloadFactory(**settings)
        self._factory.workspace.random_keys = RandomKeys(seed)
        self._announced: set[str] = set()

    def claim(self, graph: Graph, parent: Layer | None) -> list[list[Layer]]:
        """The partitions that we take. The body of an If or Loop is offered before its parent."""
        if parent and has_body(parent):
            return []  # Unless we take the parent it is inlined, which fails if it holds fused nodes.
        free = [layer for layer in graph.layers if not layer.source.taken]
        reasons = self._refusals(graph)
        while True:
            parts = partition(graph.layers, [layer for layer in free if layer not in reasons])
            if not (stranded := _stranded(graph, parts)):
                break
            reasons.update(dict.fromkeys(stranded, "it exchanges values other than tensors with the CPU"))
        if parent is None:
            # A node of another domain may be a function of the model, which is inlined and offered again.
            self._announce({k: reasons[k] for k in free if k in reasons and k.domain in BUILT_IN_DOMAINS})
        return [part.layers for part in parts if part.chosen]

    def _refusals(self, graph: Graph) -> dict[Layer, str]:
        analysis = Analysis(self._factory.target)
        analysis.graph(graph)
        statuses = analysis.statuses
        return {layer: statuses[layer].reason for layer in graph.layers if not statuses[layer]} | {
            layer: f"add_initializer replaces {layer.source.replaced[0]!r} inside its body"
            for layer in graph.layers
            if layer.source.replaced
        }

    def _announce(self, reasons: Mapping[Layer, str]) -> None:
        if new := {layer: why for layer, why in reasons.items() if layer.name not in self._announced}:
            self._announced.update(layer.name for layer in new)
            warnings.warn(announcement(new), stacklevel=1)

    def compile(
        self, graph: Graph, weights: Collection[Value], tensors: Callable[[Sequence[int]], Tensors]
    ) -> Kernel:
        return Kernel(graph, self._factory, self._cache, weights, tensors)


def _stranded(graph: Graph, parts: list[Partition]) -> list[Layer]:
    """Our layers that take or give what a fused node cannot: sequences, optionals and strings."""
    shared = {*graph.outputs, *(value for part in parts for value in part.reads)}
    stranded = []
    for part in parts:
        if part.chosen:
            edge = {*part.reads, *shared.intersection(part.results)}
            other = {value for value in edge if not _is_plain(value)}
            stranded += [layer for layer in part.layers if other.intersection([*layer.reads, *layer.outputs])]
    return stranded


def _is_plain(value: Value) -> bool:
    return not value.container and value.dtype is not None and value.dtype.kind != "o"


class Kernel:
    """Runs a partition. Tensors go straight between ONNX Runtime's memory and the device."""

    def __init__(
        self,
        graph: Graph,
        factory: WorkloadFactory,
        cache: Cache | None,
        weights: Collection[Value],
        tensors: Callable[[Sequence[int]], Tensors],
    ) -> None:
        self._fed = [i for i, value in enumerate(graph.inputs) if value not in weights]
        stored = {i: value for i, value in enumerate(graph.inputs) if value in weights}
        self._stored, self._weights, self._tensors = (
            list(stored.values()),
            tensors(list(stored)),
            tensors(self._fed),
        )
        self._graph, self._factory, self._cache = graph, factory, cache
        self._runner: Runner | None = None

    def __call__(self, context: int) -> None:
        # ONNX Runtime lets several threads into one session.
        self._factory.exclusively(self._run, context)

    def _open(self, context: int) -> Runner:
        """Weights come with the first run. They stay in ONNX Runtime's memory, so they need no copy."""
        for value, array in zip(self._stored, self._weights.inputs(context), strict=True):
            value.constant = constant(array)
        graph, factory = self._graph, self._factory
        with factory.phases("cache"):
            entry = graph_entry(self._cache, graph, factory.target, "a partition from ONNX Runtime")
        return Runner(lambda: graph, factory, entry)

    def _run(self, context: int) -> None:
        queue = self._factory.queue

        def deliver(results: list[RunValue]) -> None:
            for position, result in enumerate(results):
                address = self._tensors.output(context, position, result.shape)
                if isinstance(result, TensorHandle) and result.dtype.bits >= 8:
                    queue.download_later(result, into=array_at(address, result.shape, result.dtype))
                else:
                    write_at(address, on_host(queue, result))

        self._runner = self._runner or self._open(context)
        feeds = dict(zip(self._fed, self._tensors.inputs(context), strict=True))
        # On a GPU, results would be written to new arrays only to be copied out of those.
        self._runner.run(feeds, deliver, for_host=self._factory.target.coherent)

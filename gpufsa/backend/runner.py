"""Running a graph in stages.

A stage lowers every layer that it can, for sizes like those at hand, and runs them as one
plan. Layers that need the results on the host (a shape that depends on data, the condition
of an If, a Loop, a fallback partition) wait for the next stage. Most models are one stage.
Each stage keeps a few variants, and a run takes the first whose guards it passes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from gpufsa.backend import patterns
from gpufsa.backend.patterns import Bindings, RunValue
from gpufsa.core.errors import ModelError
from gpufsa.core.evaluate import evaluate
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.host import HostValues, is_on_host
from gpufsa.core.sizes import TESTS, Index, Scope, value_of
from gpufsa.core.tensor import Input, Tensor
from gpufsa.layer_support.lowering import Lowering, tensors_in
from gpufsa.opencl.queue import TensorHandle
from gpufsa.workloads.executable import Executable
from gpufsa.workloads.factory import WorkloadFactory

MAX_VARIANTS = 32


class Step(Protocol):
    """Runs a layer from the host: from the values of `layer.reads` to those of its outputs."""

    def __call__(self, values: Mapping[Value, RunValue]) -> Sequence[RunValue]: ...


# How to run each operator whose definition returns Stepwise, by (domain, name).
STEPS: dict[tuple[str, str], Callable[[Layer, WorkloadFactory], Step]] = {}


@dataclass(eq=False)
class Stage:
    """The layers left to run, what earlier stages lowered, and the values that arrive as data."""

    layers: list[Layer]
    lowered: dict[Value, Any]
    arriving: list[Value]
    variants: list[Variant] = field(default_factory=list)
    seen: dict[Hashable, int | None] = field(default_factory=dict)


@dataclass(eq=False)
class Variant:
    """A stage as planned for some sizes."""

    arrivals: list[Any]
    # Inputs whose contents were read while lowering, and what they must look like.
    contents: dict[Tensor, Any]
    guards: dict[tuple[str, Index], bool]
    executable: Executable
    # The stand-in that later stages know each computed tensor by.
    handed_on: dict[Tensor, Input]
    lowered: dict[Value, Any]
    steps: list[Layer]
    following: Stage | None
    passed: Bindings | None = None


class Runner:
    """Runs a graph. `trusted` says that its inputs' declared shapes are to be believed."""

    def __init__(self, graph: Graph, factory: WorkloadFactory, trusted: bool = True) -> None:
        self.graph, self.factory = graph, factory
        self._trusted = set(graph.inputs) if trusted else set()
        self._scope = Scope()
        self._first: dict[tuple[Value, ...], Stage] = {}
        self._steps: dict[Layer, Step] = {}

    def run(self, feeds: Mapping[Value, RunValue]) -> list[RunValue]:
        """The outputs, each on the host or the device. They may share memory with the feeds."""
        fed = tuple(feeds)
        if fed not in self._first:
            self._first[fed] = Stage(self.graph.layers, {}, list(fed))
        stage, sizes, data = self._first[fed], Bindings(), dict[Tensor, RunValue]()
        while True:
            variant, sizes = self._variant(stage, [feeds[v] for v in stage.arriving], sizes, data)
            inputs = {t: self._on_device(t, data) for t in variant.executable.inputs}
            for tensor, handle in variant.executable.run(sizes, inputs).items():
                data[variant.handed_on[tensor]] = handle
            if variant.following is None:
                return [self._fetch(variant.lowered[v], sizes, data) for v in self.graph.outputs]
            feeds = {}
            for layer in variant.steps:
                values = {v: self._fetch(variant.lowered[v], sizes, data) for v in layer.reads}
                results = zip(layer.outputs, self._step(layer)(values), strict=False)
                feeds.update((v, result) for v, result in results if v is not None)
            stage = variant.following

    def _step(self, layer: Layer) -> Step:
        if layer not in self._steps:
            self._steps[layer] = STEPS[layer.domain, layer.op](layer, self.factory)
        return self._steps[layer]

    def _on_device(self, tensor: Tensor, data: dict[Tensor, RunValue]) -> TensorHandle:
        if not isinstance(data[tensor], TensorHandle):
            return self.factory.queue.upload(data[tensor])
        return data[tensor]  # type: ignore[no-any-return]

    def on_host(self, value: RunValue) -> Any:
        return self.factory.queue.download(value) if isinstance(value, TensorHandle) else value

    def _fetch(self, lowered: Any, sizes: Bindings, data: dict[Tensor, RunValue]) -> RunValue:
        if lowered is None:
            return None
        if isinstance(lowered, list):
            return [self._fetch(item, sizes, data) for item in lowered]
        return data[lowered] if isinstance(lowered, Input) else np.asarray(evaluate(lowered, sizes))

    def _variant(
        self, stage: Stage, arriving: list[RunValue], sizes: Bindings, data: dict[Tensor, RunValue]
    ) -> tuple[Variant, Bindings]:
        read: dict[int, Any] = {}

        def contents(tensor: Tensor) -> Any:
            if id(data[tensor]) not in read:
                read[id(data[tensor])] = self.on_host(data[tensor])
            return read[id(data[tensor])]

        for position, variant in enumerate(stage.variants):
            bound = dict(sizes)
            if self._fits(variant, arriving, bound, data, contents):
                stage.variants.insert(0, stage.variants.pop(position))
                return variant, bound
        variant = self._plan(stage, arriving, sizes, data, contents)
        stage.variants[:] = [variant, *stage.variants[: MAX_VARIANTS - 1]]
        return variant, dict(self._scope.values)

    def _fits(
        self,
        variant: Variant,
        arriving: list[RunValue],
        sizes: Bindings,
        data: dict[Tensor, RunValue],
        contents: Callable[[Tensor], Any],
    ) -> bool:
        pairs = zip(variant.arrivals, arriving, strict=True)
        if not all(patterns.match(pattern, value, sizes, data) for pattern, value in pairs):
            return False
        if not all(patterns.match_contents(p, contents(t), sizes) for t, p in variant.contents.items()):
            return False
        if sizes != variant.passed:
            for (op, size), answer in variant.guards.items():
                if TESTS[op](value_of(size, sizes), 0) != answer:
                    return False
            variant.passed = sizes
        return True

    def _plan(
        self,
        stage: Stage,
        arriving: list[RunValue],
        sizes: Bindings,
        data: dict[Tensor, RunValue],
        contents: Callable[[Tensor], Any],
    ) -> Variant:
        scope = self._scope
        scope.values, scope.guards = dict(sizes), {}
        describer = patterns.Describer(scope, stage.seen)
        arrivals = []
        for value, given in zip(stage.arriving, arriving, strict=True):
            arrivals.append(describer.describe(value, given, value.shape if value in self._trusted else None))
            patterns.match(arrivals[-1], given, {}, data)
        read: dict[Tensor, Any] = {}

        def elements(tensor: Input) -> list[Any]:
            array = np.array(contents(tensor))
            values = array.ravel().tolist()
            if tensor.dtype.is_integer:
                values = [describer.size((tensor, i), v) for i, v in enumerate(values)]
            read[tensor] = values if tensor.dtype.is_integer else array
            return values  # type: ignore[no-any-return]

        known = stage.lowered | dict(zip(stage.arriving, arrivals, strict=True))
        lowering = Lowering(self.factory.target, HostValues(elements), known)
        waiting = lowering.run(stage.layers)
        steps = [layer for layer in waiting if layer in lowering.steps]
        needed = dict.fromkeys([*self.graph.outputs, *(v for layer in waiting for v in layer.reads)])
        lowered = {v: lowering[v] for v in needed if lowering.has(v)}
        computed = [t for t in tensors_in(list(lowered.values())) if not is_on_host(t)]
        executable = self.factory.executable(computed)
        handed_on = {t: Input(t.shape, t.dtype) for t in executable.plan.outputs}
        if waiting and not (steps or handed_on):
            raise ModelError(
                f"{waiting[0]}: it needs values on the host that are too large or never computed."
            )
        lowered = {v: _replaced(item, handed_on) for v, item in lowered.items()}
        produced = [v for layer in steps for v in layer.outputs if v is not None]
        rest = [layer for layer in waiting if layer not in lowering.steps]
        following = Stage(rest, lowered, produced) if waiting else None
        return Variant(arrivals, read, scope.guards, executable, handed_on, lowered, steps, following)


def _replaced(lowered: Any, stand_ins: Mapping[Tensor, Input]) -> Any:
    if isinstance(lowered, list):
        return [_replaced(item, stand_ins) for item in lowered]
    return stand_ins.get(lowered, lowered)

"""InferenceSession: an ONNX model, ready to run."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.feeds import NodeArg, accept, check_outputs, deliver
from gpufsa.backend.metadata import ModelMetadata
from gpufsa.backend.model import SessionModel, Source
from gpufsa.backend.onnx.files import ModelSource
from gpufsa.backend.ort.interface import OnnxruntimeMethods, accepts_onnxruntime_arguments, obeying
from gpufsa.backend.stages.runner import Runner
from gpufsa.backend.startup import StartUp
from gpufsa.backend.stream import Stream
from gpufsa.core.errors import InputError
from gpufsa.core.graph import Graph
from gpufsa.core.target import Precision
from gpufsa.core.threads import in_parallel
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.factory import WorkloadFactory
from gpufsa.workloads.runtime.random_keys import RandomKeys


class InferenceSession(OnnxruntimeMethods):
    """Runs an ONNX model on an OpenCL device, with the interface of onnxruntime's class.

    `device` is "gpu", "cpu", an index, part of a name or a pyopencl device. "tf32" and "fp16"
    allow narrower arithmetic inside the model. With `fallback`, layers that the device cannot
    run go to onnxruntime; without, they are an error. Threads may share a session: their runs take
    turns. With a `seed`, random operators give the same series of results in every session. Without
    `chains`, each kernel is a launch of its own. With `cache`, programs and packed weights are kept on
    disk for later processes.

    It can also be called as onnxruntime's class is, with SessionOptions and `providers`.
    """

    @accepts_onnxruntime_arguments
    def __init__(
        self,
        model: ModelSource,
        device: Any = None,
        precision: Precision = "fp32",
        fallback: bool = True,
        fusion: bool = True,
        *,
        profiling: bool = False,
        seed: int | None = None,
        chains: bool = True,
        cache: bool = True,
        sess_options: Any = None,
    ) -> None:
        def open_model() -> Source:
            source = Source(model, Cache.configured() if cache else None, sess_options)
            return source.work_ahead(lambda: open_device(device).target)

        def open_factory() -> WorkloadFactory:
            return WorkloadFactory(device, precision, fusion, profiling=profiling, chains=chains)

        # On a first start, the driver builds its test kernel while the model loads.
        source, factory = in_parallel([open_model, open_factory])
        self._factory: WorkloadFactory = factory
        self._sess_options = sess_options
        factory.workspace.random_keys = RandomKeys(seed)
        source.phases = factory.phases.including(source.phases)
        opened = SessionModel(source, factory.target, fallback)
        self._model: SessionModel | None = opened
        self._runner, self._interface = Runner(opened.graph, factory, opened.entry), opened.interface
        self._inputs = {port.name: port for port in self._interface.inputs}
        self._outputs = {port.name: position for position, port in enumerate(self._interface.outputs)}
        self._options = {
            "device": device,
            "precision": precision,
            "fallback": fallback,
            "fusion": fusion,
            "profiling": profiling,
            "seed": seed,
            "chains": chains,
            "cache": cache,
        }

    def __reduce__(self) -> Any:
        """A session pickles as its model and options. Unpickling opens a device and loads the model."""
        from gpufsa.backend import pickling

        if self._model is None:
            raise InputError("The session is closed.")
        loaded = self._factory.exclusively(self._model.source.loaded)
        return pickling.recipe(type(self), loaded, self._options, self._factory.target.name)

    @property
    def startup(self) -> StartUp:
        """The time spent so far on getting ready to run, and whether the cache has spared planning."""
        stored, planned = self._runner.stored, self._runner.planned
        return StartUp(dict(self._factory.phases.ms), stored, planned, stored > 0 and planned == 0)

    @property
    def factory(self) -> WorkloadFactory:
        """What builds and runs the kernels: the device, the options that plans follow, and the workspace."""
        return self._factory

    @property
    def queue(self) -> Any:
        """The pyopencl queue that runs use."""
        return self._factory.queue.cl

    def pinned_array(self, shape: Sequence[int], dtype: Any) -> Any:
        """An empty NumPy array to fill and feed, in memory that the device copies from fastest."""
        return self._factory.exclusively(self._factory.queue.pinned, shape, dtype)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._inputs.values() if not port.has_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._inputs.values() if port.has_default]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self._interface.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(self._interface.metadata))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """The named outputs, or all: NumPy arrays, or with `on_device` pyopencl arrays on `queue`."""
        if output_names:
            check_outputs(self._outputs, output_names)
        with obeying(run_options):
            return self._factory.exclusively(self._run, output_names, input_feed, on_device)

    def _run(self, names: Sequence[str] | None, given: Mapping[str, Any], on_device: bool) -> list[Any]:
        queue = self._factory.queue
        feeds = accept(self._inputs, given, queue)

        def chosen(results: list[Any]) -> list[Any]:
            wanted = [results[self._outputs[name]] for name in names] if names else results
            return deliver(wanted, feeds.values(), queue, on_device)

        outputs = self._runner.run(feeds, chosen, for_host=not on_device)
        if on_device:
            queue.cl.flush()  # A driver need not start on anything before that.
        return outputs

    def stream(
        self, state: Mapping[str, str] | None = None, *, last_position: Collection[str] = ()
    ) -> Stream:
        """A series of runs whose state stays on the device.

        `state` maps outputs to the inputs that they feed. Without it the names decide: present.0.key feeds
        past_key_values.0.key, and the like. The outputs in `last_position`, such as ["logits"], are
        computed for the last position of their second axis alone.
        """
        return Stream(self, state, last_position)

    def close(self) -> None:
        """Wait for runs under way, and free the model's memory. Outputs already returned stay valid."""
        self._factory.close()
        self._model = None
        self._runner = Runner(lambda: Graph([], [], []), self._factory)

    def __enter__(self) -> InferenceSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

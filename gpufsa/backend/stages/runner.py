"""Running a graph in stages.

A stage is every layer that can be lowered without waiting for the device, and runs as one
program. Layers that need its results on the host (a shape that depends on data, the condition
of an If, a Loop, a fallback partition) wait for the next stage. Most models are one stage.
Each stage keeps a few variants, and a run takes the first whose guards it passes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpufsa.backend.cache.entry import Entry
from gpufsa.backend.stages import guards
from gpufsa.backend.stages.call import Call
from gpufsa.backend.stages.stage import LoadedVariant, Stage, first_key
from gpufsa.backend.stages.steps import run_step
from gpufsa.backend.stages.stream_form import StreamForm
from gpufsa.backend.stages.values import RunValue, on_host
from gpufsa.backend.stages.variant import Pattern, Sample, Variant
from gpufsa.core.collector import collector_paused
from gpufsa.core.formulas import Bindings
from gpufsa.core.graph import Graph
from gpufsa.core.target import Target
from gpufsa.core.termination import stop_if_terminated
from gpufsa.core.threads import in_parallel
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.queue import Queue
from gpufsa.workloads.factory import WorkloadFactory
from gpufsa.workloads.runtime.build import Rejected, build_ahead, build_stored
from gpufsa.workloads.runtime.executable import Executable
from gpufsa.workloads.runtime.workspace import ReadWeights

# The planner is imported only where it is used: running a stored variant needs none of it.
if TYPE_CHECKING:
    from gpufsa.backend.stages.planner import LoweredStage, StagePlanner
    from gpufsa.workloads.planning.emit import Emitted

MAX_VARIANTS = 32


class _Run:
    """The state of one pass through a graph. `varying` are the dynamic sizes of the graphs around it.

    `kept` has the positions of the graph's outputs that stay on the device, or is None if all do.
    """

    def __init__(self, queue: Queue, varying: Collection[int], kept: Collection[int] | None) -> None:
        self._queue, self._varying, self._kept = queue, varying, kept
        self.registers: list[RunValue] = []
        self.sizes: Bindings = {}
        self._on_host: dict[int, Any] = {}
        self._on_device: dict[int, TensorHandle] = {}

    @property
    def varying(self) -> set[int]:
        return {*self._varying, *self.sizes.values()}

    def on_host(self, register: int) -> Any:
        if register not in self._on_host:
            self._on_host[register] = on_host(self._queue, self.registers[register])
        return self._on_host[register]

    def _sent(self, register: int) -> TensorHandle:
        if register not in self._on_device:
            send = self._queue.upload if self._kept is None else self._queue.borrow
            self._on_device[register] = send(self.registers[register])
        return self._on_device[register]

    def launch(self, loaded: LoadedVariant, sizes: Bindings) -> None:
        """Enqueue a variant's program, whose outputs take the next registers."""
        inputs = [
            value if isinstance(value := self.registers[register], TensorHandle) else self._sent(register)
            for register in loaded.variant.inputs
        ]
        for_host = () if self._kept is None else loaded.for_host(self._kept, len(self.registers))
        self.registers += loaded.executable.run(sizes, inputs, for_host)
        self.sizes = sizes


class Runner:
    """Runs the graph that a function gives. That is called only when something has to be planned.

    `entry` is the graph's place in the cache. `stored` counts the variants read from it, and `planned`
    the others.
    """

    def __init__(
        self, graph: Callable[[], Graph], factory: WorkloadFactory, entry: Entry | None = None
    ) -> None:
        self.graph, self.factory, self._entry = graph, factory, entry
        self.stored = self.planned = 0
        self._target = factory.target
        # The first stage, for each set of inputs that are fed and each form of stream.
        self._first: dict[tuple[tuple[int, ...], StreamForm | None], Stage] = {}

    def run(
        self,
        feeds: Mapping[int, RunValue],
        deliver: Callable[[list[RunValue]], Any] = list,
        form: StreamForm | None = None,
        for_host: bool = False,
    ) -> Any:
        """Return what `deliver` makes of the outputs, for feeds by their positions among the inputs.

        The outputs are on the host or the device, and may share memory with the feeds. `deliver` gets
        them before the run waits for its checks, so that its copies need no wait of their own. `for_host`
        says that it keeps only a stream's state on the device, so that the host's memory may be used.
        """
        key = tuple(feeds), form
        if key not in self._first:
            self._first[key] = Stage(
                functools.partial(_first_stage, self.graph, self._target, *key), *self._first_key(*key)
            )
        kept = None if not for_host else form.state if form else ()
        return self._run(self._first[key], list(feeds.values()), (), deliver, kept)

    def _run(
        self,
        stage: Stage,
        arriving: Sequence[RunValue],
        varying: Collection[int],
        deliver: Callable[..., Any] = list,
        kept: Collection[int] | None = None,
    ) -> Any:
        run = _Run(self.factory.queue, varying, kept)
        while True:
            stop_if_terminated()
            run.registers += arriving
            arrivals = [guards.pattern_of(value) for value in arriving]
            loaded = (
                self._launch_known(stage, arrivals, run)
                or self._launch_stored(stage, arrivals, run)
                or self._launch_new(stage, arrivals, run)
            )
            if (results := loaded.variant.results) is not None:
                delivered = deliver([loaded.fetch(result, run.registers, run.sizes) for result in results])
                loaded.executable.verify()
                return delivered
            loaded.executable.verify()
            positions = range(len(loaded.variant.steps))
            arriving = [
                value for position in positions for value in run_step(self._call(loaded, position, run))
            ]
            stage = loaded.following

    def _call(self, loaded: LoadedVariant, position: int, run: _Run) -> Call:
        step = loaded.variant.steps[position]
        inputs, outer = (
            [loaded.fetch(reference, run.registers, run.sizes) for reference in references]
            for references in (step.inputs, step.body.outer if step.body else ())
        )
        run_body = functools.partial(self._run, loaded.bodies[position], varying=run.varying)
        return Call(
            step, self.factory.queue, inputs, outer, run_body, lambda: loaded.lowered().steps[position]
        )

    def _launch_known(self, stage: Stage, arrivals: list[Pattern], run: _Run) -> LoadedVariant | None:
        for position, loaded in enumerate(stage.variants):
            # Guards depend on shapes alone, unless the variant also reads contents.
            if loaded.latest and loaded.latest[0] == (arrivals, run.sizes) and not loaded.variant.contents:
                sizes: Bindings | None = loaded.latest[1]
            else:
                sizes = guards.bind(loaded.variant, arrivals, run.on_host, run.sizes)
            if sizes is not None:
                loaded.latest = (arrivals, run.sizes), sizes
                if position:
                    stage.variants.insert(0, stage.variants.pop(position))
                run.launch(loaded, sizes)
                return loaded
        return None

    def _launch_stored(self, stage: Stage, arrivals: list[Pattern], run: _Run) -> LoadedVariant | None:
        entry, phases = stage.entry, self.factory.phases
        if entry is None:
            return None
        with phases("cache"):
            for key, variant in entry.variants(stage.key, {loaded.key for loaded in stage.variants}):
                sizes = guards.bind(variant, arrivals, run.on_host, run.sizes)
                if sizes is not None and entry.has_weights(variant):
                    lowered = functools.cache(functools.partial(_lowered, stage.planner, variant.sample))
                    try:
                        with phases("build"):
                            build_stored(variant.program, self.factory.device)
                        loaded = self._launch_first(stage, variant, entry.read_weights, lowered, run, sizes)
                    except Rejected:
                        # It was planned with no driver at hand. A new plan meets this too, and reports it.
                        entry.forget(stage.key, key)
                        return None
                    self.stored += 1
                    return loaded
        return None

    @collector_paused()
    def _launch_new(self, stage: Stage, arrivals: list[Pattern], run: _Run) -> LoadedVariant:
        """Plan a variant for this run. It is kept once the driver has accepted its launches."""
        phases = self.factory.phases

        def launch(emitted: Emitted) -> LoadedVariant:
            variant = lowered.variant(emitted)
            read: ReadWeights = emitted.read
            sizes = guards.bind(variant, arrivals, run.on_host, run.sizes)
            assert sizes is not None, "a variant does not serve the run that it was planned for"

            def pack() -> None:
                nonlocal variant, read
                if stage.entry:
                    with phases("weights"):
                        variant, read = stage.entry.with_weights(variant, read)

            with phases("build"):
                in_parallel([functools.partial(build_ahead, variant.program, self.factory.device), pack])
            return self._launch_first(stage, variant, read, lambda: lowered, run, sizes)

        if stage.entry:
            stage.entry.check()
        with phases("plan"):
            from gpufsa.backend.stages.planner import LoweredStage

            planner, earlier = stage.planner(), [known.variant.sample for known in stage.variants]
            if stage.entry:
                earlier += [variant.sample for _, variant in stage.entry.variants(stage.key, ())]
            lowered = LoweredStage(
                planner, planner.sample(arrivals, run.sizes, run.varying, earlier), run.on_host
            )
            loaded = self._compile(stage, lowered, launch)
        self.planned += 1
        if stage.entry:
            stage.entry.save(stage.key, loaded.key, loaded.variant)
        return loaded

    def _compile(
        self, stage: Stage, lowered: LoweredStage, launch: Callable[[Emitted], LoadedVariant]
    ) -> LoadedVariant:
        return self.factory.compiler(lowered.computed, lowered.names).attempt(launch)

    def _launch_first(
        self,
        stage: Stage,
        variant: Variant,
        read: ReadWeights,
        lowered: Callable[[], LoweredStage],
        run: _Run,
        sizes: Bindings,
    ) -> LoadedVariant:
        """Build a variant and launch it. If the driver accepts that, the stage keeps it."""
        loaded = LoadedVariant(
            stage, variant, Executable(variant.program, self.factory.workspace, read), lowered
        )
        with self.factory.phases("launch"):
            run.launch(loaded, sizes)
            # PoCL finishes compiling the kernels outside chains only now.
            self.factory.queue.finish()
        stage.variants[:] = [loaded, *stage.variants[: MAX_VARIANTS - 1]]
        return loaded

    def _first_key(self, *form: Any) -> tuple[str, Entry | None]:
        """The key of a first stage, and the entry that holds it."""
        key = first_key(self.factory.options, form)
        return key, self._entry if key else None


def _lowered(planner: Callable[[], StagePlanner], sample: Sample) -> LoweredStage:
    from gpufsa.backend.stages.planner import LoweredStage

    return LoweredStage(planner(), sample)


def _first_stage(
    graph: Callable[[], Graph], target: Target, fed: Sequence[int], form: StreamForm | None
) -> StagePlanner:
    from gpufsa.backend.stages.planner import StagePlanner
    from gpufsa.backend.stages.stream_graph import streamed

    whole = graph() if form is None else streamed(graph(), form)
    return StagePlanner(whole, target, whole.layers, [whole.inputs[position] for position in fed])

"""From a plan to a program: rendering its kernels, and numbering all that they take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Check
from gpufsa.core.sizes import Symbol, hint
from gpufsa.core.tensor import RandomKey, Tensor
from gpufsa.workloads.fusion.folding import fingerprint
from gpufsa.workloads.kernels.chains import chained
from gpufsa.workloads.kernels.chains.chain import Chain, Counters
from gpufsa.workloads.kernels.codegen import c_types
from gpufsa.workloads.kernels.codegen import source as sources
from gpufsa.workloads.kernels.codegen.source import (
    ImageArgument,
    SizeArgument,
    Source,
    StatusArgument,
    underlying,
)
from gpufsa.workloads.kernels.codegen.twins import rendered
from gpufsa.workloads.planning.describe import Describer
from gpufsa.workloads.planning.formula_table import FormulaTable
from gpufsa.workloads.planning.plan import Plan
from gpufsa.workloads.runtime.program import Argument, Launch, Output, Program, RandomStream, Weights


class Emitted(NamedTuple):
    """A program, with what its numbers stand for.

    `inputs` are the tensors that it takes, `weights` the constants by their keys, and `sources` its launches.
    """

    program: Program
    inputs: list[Tensor]
    weights: dict[str, Tensor]
    sources: list[Source]

    def read(self, key: str) -> Any:
        """Pack the weights with a key."""
        return evaluate(self.weights[key])

    def listings(self) -> list[str]:
        """Each kernel on its own, even those in chains, under the comment that describes it."""
        kernels = (kernel for launch in self.program.launches for kernel in launch.kernels)
        members = (member for source in self.sources for member in _members(source))
        return [kernel.header + member.text for kernel, member in zip(kernels, members, strict=True)]


def _members(source: Source) -> Sequence[Source]:
    return source.kernel.members if isinstance(source.kernel, Chain) else [source]


def emit(plan: Plan, symbols: Mapping[Symbol, str], chains: bool) -> Emitted:
    """`symbols` has the names by which a run binds them."""
    families = {s: plan.kernels[s.kernel].family for s in rendered(plan.kernels, plan.context)}
    launches = chained(families, plan.context, plan.memory.slots) if chains else list(families)
    emitter = _Emitter(plan, symbols, list(families))
    if any(isinstance(source.kernel, Chain) and source.kernel.builds_slowly for source in launches):
        return emitter.emit(list(families), later=launches)
    return emitter.emit(launches)


def listings_with_helpers(plan: Plan) -> dict[str, str]:
    """Each distinct kernel of a plan as an OpenCL program of its own, by name. This needs no device."""
    describer, listings = Describer(plan), {}
    for source in rendered(plan.kernels, plan.context):
        if source.name not in listings:
            listing = describer.info(source.kernel, source).header + source.text
            listings[source.name] = "\n".join([*source.helpers.values(), listing])
    return listings


class _Emitter:
    def __init__(self, plan: Plan, symbols: Mapping[Symbol, str], kernels: list[Source]) -> None:
        self._plan, self._table = plan, FormulaTable(symbols)
        self._describer = Describer(plan, self._table)
        used = dict.fromkeys(underlying(argument) for source in kernels for argument in source.parameters)
        tensors = [a for a in used if isinstance(a, Tensor)]
        self._weights = {fingerprint(t): t for t in tensors if t.constant}
        self._checks = [a for a in used if isinstance(a, Check)]
        # In the model's order, so that a seed gives the same numbers however the layers fuse.
        self._keys = sorted((t for t in tensors if isinstance(t, RandomKey)), key=lambda t: t.serial)
        own = {*self._keys, *plan.memory.slots, *plan.outputs}
        taken = dict.fromkeys([*tensors, *plan.in_place.values()])
        self._inputs = [t for t in taken if not t.constant and t not in own]
        self._numbered: dict[Any, Argument] = {
            t: Argument("slot", slot) for t, slot in plan.memory.slots.items()
        }
        lists: dict[Any, Any] = {"input": self._inputs, "output": plan.outputs, "weights": self._weights}
        lists |= {"random": self._keys, "check": self._checks}
        for kind, items in lists.items():
            self._numbered |= {item: Argument(kind, position) for position, item in enumerate(items)}
        self._numbered |= {output: self._numbered[base] for output, base in plan.in_place.items()}

    def emit(self, launches: list[Source], later: Sequence[Source] = ()) -> Emitted:
        plan, table, storage = self._plan, self._table, self._plan.context.storage
        slots: list[dict[int, None]] = [{} for _ in set(plan.memory.slots.values())]
        for tensor, slot in plan.memory.slots.items():
            slots[slot][table.add(storage.nbytes(tensor))] = None
        indexed = (*plan.outputs, *self._inputs, *self._weights.values(), *plan.memory.slots)
        extents = {table.add(t.size): str(t.layer or "A tensor") for t in reversed(indexed)}
        program = Program(
            launches=tuple(map(self._launch, launches)),
            chained=tuple(map(self._launch, later)),
            sources={source.name: source.text for source in (*launches, *later)},
            helpers={name: text for source in (*launches, *later) for name, text in source.helpers.items()},
            outputs=tuple(map(self._output, plan.outputs)),
            slots=tuple(map(tuple, slots)),
            weights=tuple(Weights(key, hint(storage.nbytes(t))) for key, t in self._weights.items()),
            random=self._random_streams(),
            checks=tuple(check.message for check in self._checks),
            extents=tuple(reversed(extents.items())),
            formulas=table.formulas,
        )
        return Emitted(program, self._inputs, self._weights, launches)

    def _output(self, tensor: Tensor) -> Output:
        extends = self._numbered[tensor].number if tensor in self._plan.in_place else None
        return Output(tensor.dtype.code, self._table.add_all(tensor.shape), extends)

    def _launch(self, source: Source) -> Launch:
        kernel, table = source.kernel, self._table
        return Launch(
            name=source.name,
            helpers=tuple(source.helpers),
            arguments=tuple(self._argument(underlying(argument)) for argument in source.parameters),
            grid=table.add_all([source.grid[0] * source.spacing, *source.grid[1:]]),
            threads=kernel.threads,
            repeats=None if kernel.repeats is None else table.add(kernel.repeats),
            kernels=tuple(self._describer.info(member.kernel, member) for member in _members(source)),
            images=tuple(
                (position, c_types.stored(self._plan.context.storage[argument.tensor].dtype))
                for position, argument in enumerate(source.parameters)
                if isinstance(argument, ImageArgument)
            ),
        )

    def _argument(self, argument: sources.Argument) -> Argument:
        if isinstance(argument, SizeArgument):
            return Argument("long" if argument.wide else "int", self._table.add(argument.size))
        if isinstance(argument, StatusArgument | Counters):
            return Argument("counters" if isinstance(argument, Counters) else "status", 0)
        return self._numbered[
            fingerprint(argument) if isinstance(argument, Tensor) and argument.constant else argument
        ]

    def _random_streams(self) -> tuple[RandomStream, ...]:
        """A stream is named after its layer's result, which is the same in every program of a model."""
        streams, seen = [], Counter[str]()
        for key in self._keys:
            name = next((value.name for value in key.owner.outputs if value), "")
            streams.append(RandomStream(f"{seen[name]} {name}", key.seed))
            seen[name] += 1
        return tuple(streams)

"""The stages of a graph that runs have reached so far, each with its variants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpufsa.backend.cache.entry import Entry
from gpufsa.backend.cache.keys import text_digest
from gpufsa.backend.stages.values import RunValue
from gpufsa.backend.stages.variant import Reference, Variant
from gpufsa.core import records
from gpufsa.core.evaluate import evaluate
from gpufsa.core.formulas import Bindings, Numbers
from gpufsa.core.types import DataType
from gpufsa.workloads.options import Options
from gpufsa.workloads.planning.tuning import Tuning
from gpufsa.workloads.runtime.executable import Executable

if TYPE_CHECKING:
    from gpufsa.backend.stages.planner import LoweredStage, StagePlanner


class Stage:
    """`variants` has the one used last first. `planner` is called when none serves a run.

    If the stage has an `entry` in the cache, its variants are stored there under its `key`.
    """

    def __init__(self, planner: Callable[[], StagePlanner], key: str, entry: Entry | None) -> None:
        self.planner, self.key, self.entry = planner, key, entry
        self.variants: list[LoadedVariant] = []

    def key_of(self, variant: Variant) -> str:
        """A variant's sample decides the registers and symbols that later stages build on."""
        return text_digest(self.key, records.encode(variant.sample))


def first_key(options: Options, form: Any) -> str:
    """The key of a first stage. It is empty for a chooser other than tuning, which has no digest."""
    if not isinstance(options.chooser, Tuning):
        return ""
    return text_digest(replace(options, chooser=None), options.chooser.digest, form)


class LoadedVariant:
    """A variant on a device, with the stages that come after it. `lowered` gives what it was made from."""

    def __init__(
        self, stage: Stage, variant: Variant, executable: Executable, lowered: Callable[[], LoweredStage]
    ) -> None:
        self.variant, self.executable, self.lowered = variant, executable, lowered
        self.key, self._entry = stage.key_of(variant), stage.entry
        # The latest arrivals and earlier symbols that it served, with all the symbols then.
        self.latest: tuple[Any, Bindings] | None = None
        self._for_host: set[int] | None = None

    def for_host(self, kept: Collection[int], first_register: int) -> set[int]:
        """The program's outputs that no later stage or run reads, if the graph's `kept` outputs are state.

        Both arguments are the same in all of a variant's runs.
        """
        if self._for_host is None:
            results, outputs = self.variant.results, range(len(self.variant.program.outputs))
            staying = {results[position].number - first_register for position in kept} if results else outputs
            self._for_host = set(outputs).difference(staying)
        return self._for_host

    @cached_property
    def following(self) -> Stage:
        return Stage(functools.partial(_following, self.lowered), self.key, self._entry)

    @cached_property
    def bodies(self) -> list[Stage]:
        """The first stage of each step's body."""
        return [
            Stage(functools.partial(_body, self.lowered, position), f"{self.key}-{position}", self._entry)
            for position in range(len(self.variant.steps))
        ]

    def fetch(self, reference: Reference, registers: list[RunValue], sizes: Bindings) -> RunValue:
        """A value at the end of the stage."""
        match reference.kind:
            case "register":
                return registers[reference.number]
            case "list":
                return [self.fetch(item, registers, sizes) for item in reference.items]
            case "constant":
                return np.asarray(evaluate(self.lowered().constants[reference.number]))
            case "none":
                return None
        dtype = DataType.from_onnx(reference.dtype).numpy
        if reference.kind == "data":
            return np.frombuffer(bytes.fromhex(reference.data), dtype).reshape(reference.shape)
        numbers = Numbers(self.variant.formulas, sizes)
        return (
            np.array([numbers[formula] for formula in reference.formulas])
            .astype(dtype)
            .reshape(reference.shape)
        )


def _following(lowered: Callable[[], LoweredStage]) -> StagePlanner:
    following = lowered().following
    assert following is not None
    return following


def _body(lowered: Callable[[], LoweredStage], position: int) -> StagePlanner:
    return lowered().steps[position].body()

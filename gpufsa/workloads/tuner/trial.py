"""One piece of work alone on the device: a program for each schedule, all with the same made-up inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpufsa.core.rewrite import walk
from gpufsa.core.sizes import Index, Symbol, hint
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.opencl.handles import TensorHandle
from gpufsa.workloads.kernels.family import Candidate, Work
from gpufsa.workloads.planning.emit import emit
from gpufsa.workloads.planning.memory import MemoryPlan
from gpufsa.workloads.planning.plan import Plan
from gpufsa.workloads.runtime.executable import Executable
from gpufsa.workloads.runtime.random_keys import RandomKeys
from gpufsa.workloads.runtime.workspace import Workspace

# How far an element may be from the default's, as a share of the largest. Schedules sum in different
# orders, and tensor cores round where the others do not.
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}
# Made-up inputs repeat after so many elements, which is a prime, so that no two rows are alike.
_PERIOD = 1_000_003


class _SymbolNames(dict[Symbol, str]):
    """Names each symbol when it is first asked for."""

    def __missing__(self, symbol: Symbol) -> str:
        return self.setdefault(symbol, f"s{len(self)}")


class Trial:
    """The kernels of one candidate as a program of their own. All that they write lies in slots."""

    def __init__(self, rig: Rig, candidate: Candidate) -> None:
        self.candidate, self._rig = candidate, rig
        work, names = rig.work, _SymbolNames()
        kernels = dict.fromkeys(candidate.family.kernels(work, candidate.schedule), candidate)
        written = dict.fromkeys([*work.group.results, *(t for kernel in kernels for t in kernel.writes)])
        self._slot_bytes = [hint(work.storage.nbytes(tensor)) for tensor in written]
        total = sum(self._slot_bytes)
        memory = MemoryPlan({tensor: slot for slot, tensor in enumerate(written)}, total, total)
        self._emitted = emit(Plan((), work.context, kernels, memory, {}), names, chains=False)
        self._sizes = {name: hint(Index.of(symbol)) for symbol, name in names.items()}
        self._executable: Executable | None = None
        # Equal for schedules that differ only in what this work has no use for.
        self.identity = tuple(
            (source.name, tuple(map(hint, source.grid)), source.kernel.threads)
            for source in self._emitted.sources
        )

    def _enqueue(self) -> None:
        """Raises `Rejected` if the driver will not build or launch the kernels."""
        rig, emitted = self._rig, self._emitted
        self._executable = self._executable or Executable(emitted.program, rig.workspace, emitted.read)
        self._executable.run(self._sizes, [rig.input(tensor) for tensor in emitted.inputs])

    def result(self) -> Any:
        """What the kernels compute, as it lies in memory. Whatever they do not write has all bits set."""
        work, workspace = self._rig.work, self._rig.workspace
        workspace.reserve(self._slot_bytes)
        for slot, nbytes in zip(workspace.slots, self._slot_bytes, strict=False):
            workspace.queue.write(slot, np.full(nbytes, 255, np.uint8))
        workspace.random_keys = RandomKeys(0)
        self._enqueue()
        root = work.group.results[0]
        handle = TensorHandle(workspace.slots[0], (hint(root.size),), work.storage[root].dtype)
        return workspace.queue.download(handle)

    def milliseconds(self) -> float:
        """One run, by the device's clock."""
        workspace = self._rig.workspace
        with workspace.tracing() as trace:
            self._enqueue()
        workspace.queue.finish()
        return max(sum(workspace.queue.seconds(t.event)[1] for t in trace), 1e-9) * 1e3


class Rig:
    """What the trials of one piece of work share. The workspace's queue must have profiling on.

    `positive` inputs are for work that takes their roots or logarithms.
    """

    def __init__(self, work: Work, workspace: Workspace, positive: bool = False) -> None:
        self.work, self.workspace, self._positive = work, workspace, positive
        self._inputs: dict[Tensor, TensorHandle] = {}
        # A rounding that falls the other way moves a result by a whole step.
        nodes = list(walk(*work.group.expressions))
        rounds = any(e.op == "round" or (e.dtype.is_float and e.dtype.bits < 32) for e in nodes)
        self._tolerance = TOLERANCES["fp16" if rounds or work.may_round else work.context.precision]

    def input(self, tensor: Tensor) -> TensorHandle:
        if tensor not in self._inputs:
            rng = np.random.default_rng(len(self._inputs))
            count = hint(tensor.size)
            values = _made_up(rng, min(count, _PERIOD), self.work.storage[tensor].dtype)
            values = np.abs(values) if self._positive and tensor.dtype.is_float else values
            self._inputs[tensor] = self.workspace.queue.upload(np.resize(values, count))
            self.workspace.queue.wait()
        return self._inputs[tensor]

    def agrees(self, actual: Any, expected: Any) -> bool:
        """Whether two results differ by rounding alone."""
        if np.array_equal(actual.view(np.uint8), expected.view(np.uint8)):
            return True
        dtype = DataType.from_numpy(expected.dtype)
        if not dtype.is_float:
            is_quantised = dtype.is_integer and dtype.bits <= 8
            return is_quantised and np.abs(actual.astype(np.int16) - expected).max() <= 1
        ours, theirs = (x.astype(np.float64 if dtype.bits > 32 else np.float32) for x in (actual, expected))
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        return bool(np.allclose(ours, theirs, 0, self._tolerance * largest, equal_nan=True))


def _made_up(rng: np.random.Generator, count: int, dtype: DataType) -> Any:
    """Wide integers may be indices or lengths, so they are zeros and ones."""
    if dtype.is_float:
        return rng.standard_normal(count, np.float32).astype(dtype.numpy)
    return rng.integers(256 if dtype.is_integer and dtype.bits <= 8 else 2, size=count).astype(dtype.numpy)


def fastest_times(trials: Sequence[Trial], runs: int) -> list[float]:
    """The least milliseconds of each. They take turns, so a device that changes its clock favours none."""
    rounds = [[trial.milliseconds() for trial in trials] for _ in range(runs)]
    return [min(times) for times in zip(*rounds, strict=True)]

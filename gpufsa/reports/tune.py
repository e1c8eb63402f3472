"""Tuning: timing each kernel's candidate schedules in the model, and storing the winners."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpufsa.backend.loader import ModelSource
from gpufsa.backend.session import InferenceSession
from gpufsa.core.target import Precision
from gpufsa.inputs.feeds import read_inputs
from gpufsa.reports.bench import check_runs
from gpufsa.reports.difference import difference
from gpufsa.reports.report import Progress, Report, silent
from gpufsa.reports.text import model_name
from gpufsa.workloads.tuning import Tuning

# Schedules sum in different orders, and tensor cores round where the others do not.
_TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}
# A smaller gain may well be noise.
_WORTH_CHANGING = 0.97


@dataclass(frozen=True)
class Winner:
    """Milliseconds of device time per run, over all launches of this work."""

    work: str
    schedule: str
    candidates: int
    default_ms: float
    tuned_ms: float


@dataclass(frozen=True)
class Tuned(Report):
    """`rejected` gives the cause for each round of candidates that failed or changed the outputs."""

    format = "tune"
    model: str
    device: str
    precision: str
    file: str
    winners: list[Winner]
    rejected: list[str]


class _Round:
    """A chooser that gives every piece of work its candidate of one rank, or else its default."""

    def __init__(self, rank: int) -> None:
        self.rank, self.most = rank, 1
        self.chosen: dict[int, tuple[str, object]] = {}

    def __call__(self, work: str, schedules: Sequence[object]) -> int:
        position = self.rank if self.rank < len(schedules) else 0
        self.most = max(self.most, len(schedules))
        self.chosen[id(schedules[position])] = work, schedules[position]
        return position

    def measure(self, session: InferenceSession, feeds: Mapping[str, Any], runs: int) -> dict[Any, float]:
        """The least time of each (work, schedule)."""
        best: dict[Any, float] = {}
        for _ in range(runs):
            trace = session._factory.workspace.trace = []
            session.run(None, feeds)
            session.queue.finish()
            times: dict[Any, float] = Counter()  # type: ignore[assignment]
            for kernel, event, _ in trace:
                for work, schedule in filter(None, (self.chosen.get(id(c)) for c in kernel.choices)):
                    times[work, repr(schedule)] += (event.profile.end - event.profile.start) / 1e6
            best = {key: min(spent, best.get(key, spent)) for key, spent in times.items()}
        return best


def tune(
    model: ModelSource,
    feeds: Mapping[str, Any] | None = None,
    device: Any = None,
    precision: Precision = "fp32",
    *,
    runs: int = 5,
    candidates: int = 8,
    progress: Progress = silent,
) -> Tuned:
    """Find the fastest schedules for a model at the sizes of `feeds`. Later sessions use them.

    Up to `candidates` are tried for each kernel, the likeliest first, and only those count
    with which the model's outputs stay the same.
    """
    check_runs(runs)
    given = read_inputs(model) if feeds is None else feeds
    times: dict[str, dict[str, float]] = defaultdict(dict)
    rejected, expected = [], None
    rank, rounds = 0, max(candidates, 1)
    while rank < rounds:
        progress("Timing schedules", rank, rounds)
        chooser = _Round(rank)
        with InferenceSession(model, device, precision, profiling=True) as session:
            factory = session._factory
            factory.options = dataclasses.replace(factory.options, chooser=chooser)
            outputs = _arrays(session.run(None, given))
            expected = outputs if expected is None else expected
            errors = [difference(a, b).relative for a, b in zip(outputs, expected, strict=True)]
            if max(errors, default=0) > _TOLERANCES[precision]:
                rejected.append(f"candidates of rank {rank} change the outputs by {max(errors):.1e}")
            else:
                for (work, schedule), spent in chooser.measure(session, given, runs).items():
                    times[work][schedule] = min(spent, times[work].get(schedule, spent))
        rank, rounds = rank + 1, min(rounds, chooser.most)
    winners = [_winner(work, timed) for work, timed in times.items()]
    tuning = Tuning(factory.target)
    tuning.save({winner.work: winner.schedule for winner in winners})
    return Tuned(model_name(model), factory.target.name, precision, str(tuning.path), winners, rejected)


def _arrays(results: Sequence[Any]) -> list[Any]:
    items = (item for result in results for item in (result if isinstance(result, list) else [result]))
    return [item for item in items if hasattr(item, "dtype")]


def _winner(work: str, times: Mapping[str, float]) -> Winner:
    default, fastest = next(iter(times)), min(times, key=times.__getitem__)
    schedule = fastest if times[fastest] < _WORTH_CHANGING * times[default] else default
    return Winner(work, schedule, len(times), times[default], times[schedule])

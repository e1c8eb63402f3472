"""Tuning: searching each kernel's schedules on the device, and storing the winners."""

from __future__ import annotations

import dataclasses
import functools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl.array

from gpufsa.backend.onnx.loader import ModelSource, load
from gpufsa.backend.session import InferenceSession
from gpufsa.core.errors import InputError
from gpufsa.core.target import Precision
from gpufsa.inputs.feeds import read_inputs
from gpufsa.inputs.files import flattened
from gpufsa.reports.bench import check_runs, timed
from gpufsa.reports.difference import difference, tolerance_for
from gpufsa.reports.refusals import verdicts
from gpufsa.reports.report import Progress, Report, silent
from gpufsa.reports.text import model_name
from gpufsa.workloads.kernels.families import choose
from gpufsa.workloads.kernels.family import Candidate, Work
from gpufsa.workloads.options import Chooser
from gpufsa.workloads.planning.tuning import Tuning, WorkKey
from gpufsa.workloads.planning.winners import key_of, to_store
from gpufsa.workloads.tuner.search import WORTH_CHANGING, Search, Tuner

DEFAULT_BUDGET = 60.0
# Each kernel's share of the model's time is its median over so many runs.
_TRACED_RUNS = 3
# Whole runs with the defaults, and with the winners, are timed for at least this long.
_WHOLE_RUNS_MS = 300


@dataclass(frozen=True)
class Winner:
    """Milliseconds of device time per run, over all `launches` of this work. `candidates` were built."""

    work: str
    schedule: str
    candidates: int
    default_ms: float
    tuned_ms: float
    default: str = ""
    launches: int = 1


@dataclass(frozen=True)
class Tuned(Report):
    """`rejected` says why each candidate that was wrong or did not run was left out, or all the winners.

    `untimed` counts the pieces of work that the budget did not reach. If there are winners, whole runs
    were timed without and with them.
    """

    format = "tune"
    model: str
    device: str
    precision: str
    file: str
    winners: list[Winner]
    rejected: list[str]
    search_seconds: float = 0.0
    untimed: int = 0
    default_run_ms: float | None = None
    tuned_run_ms: float | None = None


def tune(
    model: ModelSource,
    feeds: Mapping[str, Any] | None = None,
    device: Any = None,
    precision: Precision = "fp32",
    *,
    runs: int = 5,
    candidates: int | None = None,
    budget: float | None = None,
    progress: Progress = silent,
) -> Tuned:
    """Find the fastest schedules for a model at the sizes of `feeds`. Later sessions use them.

    The search ends after `budget` seconds, or `candidates` schedules for each kernel; with neither, after
    a minute. Each winner is stored when it is found, so an interruption loses none. At the end, if the
    winners slow the whole model or change its outputs, the defaults return.
    """
    check_runs(runs)
    if budget is not None and not budget > 0:
        raise InputError(f"The budget is {budget}, but must be more than 0 seconds.")
    seconds = budget or (DEFAULT_BUDGET if candidates is None else math.inf)
    given = read_inputs(model) if feeds is None else feeds

    progress("Building the default kernels", 0, 1)
    with InferenceSession(model, device, precision, profiling=True, seed=0, cache=False) as session:
        factory = session.factory
        tuning = Tuning(factory.target)
        tuning.save([])
        keys = _searches(session, given, tuning)
        most = math.inf if candidates is None else max(candidates, 1)
        tuner, start = Tuner(list(keys), factory.workspace, runs, most), time.monotonic()
        saved: dict[Search, Candidate] = {}
        while (spent := time.monotonic() - start) < seconds and (search := factory.exclusively(tuner.step)):
            # An earlier winner is the first challenger, and stays until it has had its turn.
            if search.tried > 1 and saved.get(search) != search.best:
                saved[search] = search.best
                winner = None if search.best == search.default else search.best
                tuning.save([to_store(keys[search], search.work, winner)])
            tried = sum(s.tried for s in keys)
            done, total = (spent, seconds) if seconds < math.inf else (tried, most * len(keys))
            progress(f"Timing schedules: {tried:,} so far", int(done), math.ceil(total))
        rejected = tuner.rejected
        del tuner

    before = after = None
    if any(search.best != search.default for search in keys):
        progress("Checking the winners in the whole model", 0, 1)
        before, after, error = _whole_runs(model, given, device, precision, tuning, runs)
        allowed = tolerance_for(precision, verdicts(load(model), factory.target).statuses.items())[0]
        if error > allowed or after * WORTH_CHANGING > before:
            slower = f"a run takes {after:.3g} ms instead of {before:.3g}"
            effect = f"the outputs change by {error:.1e}" if error > allowed else slower
            rejected.append(f"the winners, with which {effect}")
            tuning.save(to_store(key, search.work, None) for search, key in keys.items())
            for search in keys:
                search.best, search.best_ms = search.default, search.default_ms
    return Tuned(
        model=model_name(model),
        device=factory.target.name,
        precision=precision,
        file=str(tuning.path),
        winners=[_winner(search) for search in keys if search.tried],
        rejected=rejected,
        search_seconds=spent,
        untimed=sum(not (search.tried or search.is_exhausted) for search in keys),
        default_run_ms=before,
        tuned_run_ms=after,
    )


def _choose_by(session: InferenceSession, chooser: Chooser | None) -> None:
    """Call this before the session's first run."""
    session.factory.options = dataclasses.replace(session.factory.options, chooser=chooser)


def _searches(session: InferenceSession, feeds: Mapping[str, Any], tuning: Tuning) -> dict[Search, WorkKey]:
    """Each distinct piece of work in a run with the default schedules, and its share of that run."""
    by_key: dict[WorkKey, Search] = {}
    # A launch is known by the name of its work and of its layers.
    by_names: dict[tuple[str, ...], Search] = {}

    def note(work: Work, offered: Sequence[Candidate]) -> int:
        if key := key_of(work):
            search = by_key.get(key) or Search(work, offered, choose(tuning, work, offered))
            by_key[key] = by_names[work.name, *(layer.name for layer in work.layers)] = search
        return 0

    _choose_by(session, note)
    session.run(None, feeds)
    # Work may take several kernels, which have different templates.
    times: dict[Search, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with session.factory.workspace.tracing() as trace:
        for _ in range(_TRACED_RUNS):
            session.run(None, feeds)
    session.queue.finish()
    for kernel, event, *_ in trace:
        if search := by_names.get((kernel.work, *(layer.name for layer in kernel.layers))):
            times[search][kernel.template].append(session.factory.queue.seconds(event)[1] * 1e3)
            # The default is what really ran: the driver may have rejected the first on offer.
            ran = (candidate for candidate in search.offered if str(candidate) == kernel.schedule)
            search.default = search.best = next(ran, search.default)
    for search, kernels in times.items():
        search.launches = max(max(map(len, kernels.values())) // _TRACED_RUNS, 1)
        search.model_ms = sum(map(statistics.median, kernels.values())) * search.launches
    return {search: key for key, search in by_key.items() if search.launches}


def _whole_runs(
    model: ModelSource, feeds: Mapping[str, Any], device: Any, precision: Precision, tuning: Tuning, runs: int
) -> tuple[float, float, float]:
    """The least milliseconds with the defaults and with the winners, and how far their outputs differ.

    A kernel that is faster alone may be slower with cold caches or in a chain, or keep others out of one.
    """
    with (
        InferenceSession(model, device, precision, seed=0, cache=False) as plain,
        InferenceSession(model, device, precision, seed=0) as tuned,
    ):
        _choose_by(plain, None)
        _choose_by(tuned, tuning)
        times: dict[InferenceSession, list[float]] = {plain: [], tuned: []}
        expected, actual = (
            flattened({str(i): result for i, result in enumerate(session.run(None, feeds))})
            for session in times
        )
        resident = {session: _with_floats_on_device(session, feeds) for session in times}
        order = random.Random(0)
        while any(len(spent) < runs or sum(spent) < _WHOLE_RUNS_MS for spent in times.values()):
            # Strict turns can fall into step with another program on the GPU, which then delays only one.
            for session in order.sample(list(times), 2):
                run = functools.partial(_run_on_device, session, resident[session])
                times[session].append(timed(run)[1])
    errors = (difference(actual.get(name), expected.get(name)).relative for name in actual | expected)
    return min(times[plain]), min(times[tuned]), max(errors, default=0.0)


def _with_floats_on_device(session: InferenceSession, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Copies can take longer than all the kernels, and vary by more. Integers may be needed on the host."""
    return {
        name: pyopencl.array.to_device(session.queue, data.copy()) if _is_float_array(data) else data
        for name, data in feeds.items()
    }


def _is_float_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype in (np.float16, np.float32)


def _run_on_device(session: InferenceSession, feeds: Mapping[str, Any]) -> None:
    session.run(None, feeds, on_device=True)
    session.queue.finish()


def _winner(search: Search) -> Winner:
    default_ms, tuned_ms = (ms * search.launches for ms in (search.default_ms, search.best_ms))
    return Winner(
        search.work.name,
        str(search.best),
        search.tried,
        default_ms,
        tuned_ms,
        str(search.default),
        search.launches,
    )

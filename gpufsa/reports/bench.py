"""How fast: whole runs from NumPy arrays to NumPy arrays, beside onnxruntime's."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpufsa.backend.onnx.files import ModelSource
from gpufsa.backend.session import InferenceSession
from gpufsa.backend.startup import StartUp
from gpufsa.core.errors import InputError
from gpufsa.core.target import Precision
from gpufsa.inputs.feeds import read_inputs
from gpufsa.opencl.discovery import working_device
from gpufsa.reports.report import Progress, Report, silent
from gpufsa.reports.text import model_name

Result = TypeVar("Result")


@dataclass(frozen=True)
class Timing:
    """Milliseconds. The first run, which builds the kernels, is not among the others."""

    load_ms: float
    first_run_ms: float
    min_ms: float
    median_ms: float
    p90_ms: float


@dataclass(frozen=True)
class Benchmark(Report):
    format = "bench"
    model: str
    device: str
    precision: str
    runs: int
    gpufsa: Timing
    onnxruntime: Timing | None
    startup: StartUp | None = None


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """A result, and the milliseconds that it took."""
    start = time.perf_counter()
    return work(), (time.perf_counter() - start) * 1e3


def check_runs(runs: int) -> None:
    if runs < 1:
        raise InputError(f"runs is {runs}, but must be at least 1.")


def bench(
    model: ModelSource,
    feeds: Mapping[str, Any] | None = None,
    device: Any = None,
    precision: Precision = "fp32",
    fallback: bool = True,
    fusion: bool = True,
    *,
    runs: int = 20,
    reference: bool = True,
    seed: int | None = None,
    chains: bool = True,
    cache: bool = True,
    progress: Progress = silent,
) -> Benchmark:
    """Time a model, and with `reference` onnxruntime's CPU provider too. Without `feeds` they are seeded."""
    check_runs(runs)
    given = read_inputs(model, cache=cache) if feeds is None else feeds

    def measure(name: str, load: Callable[[], Any], run: Callable[[Any], Any]) -> tuple[Any, Timing]:
        progress(f"Preparing {name}", 0, runs)
        session, load_ms = timed(load)
        first_run_ms, times = timed(lambda: run(session))[1], []
        if isinstance(session, InferenceSession):
            session.factory.finish_builds()
            run(session)  # It may time new chains.
        for done in range(runs):
            progress(f"Timing {name}", done, runs)
            times.append(timed(lambda: run(session))[1])
        return session, Timing(load_ms, first_run_ms, *np.percentile(times, [0, 50, 90]).tolist())

    # Ours first: onnxruntime's threads keep spinning after its runs.
    session, ours = measure(
        "gpufsa",
        lambda: InferenceSession(
            model, device, precision, fallback, fusion, seed=seed, chains=chains, cache=cache
        ),
        lambda s: s.run(None, given),
    )
    startup, theirs = session.startup, None
    session.close()
    if reference:
        from gpufsa.reports.reference import Reference

        _, theirs = measure(
            "onnxruntime", lambda: Reference(model, optimise=True, timed=True), lambda s: s.run(given)
        )
    return Benchmark(
        model_name(model), working_device(device).target.name, precision, runs, ours, theirs, startup
    )

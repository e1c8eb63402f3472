"""How every contender is timed and checked."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-2}


def median_ms(run: Callable[[], Any], seconds: float = 0.08) -> float:
    """The median latency of `run`, which must wait for its own result, after a warm-up."""
    times: list[float] = []
    for _ in range(2):
        run()
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def added_ms(run: Callable[[], Any], base: Callable[[], Any], seconds: float) -> float:
    """The median of how much longer `run` takes than `base`. Call by call, so that drift cancels."""
    differences: list[float] = []
    end = time.perf_counter() + seconds
    while len(differences) < 15 or time.perf_counter() < end:
        marks = [time.perf_counter()]
        for each in (base, run):
            each()
            marks.append(time.perf_counter())
        differences.append(marks[2] - 2 * marks[1] + marks[0])
    return statistics.median(differences) * 1e3


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

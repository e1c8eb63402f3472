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


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

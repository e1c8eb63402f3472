import math

import numpy as np
import pytest

from gpufsa.reports.difference import difference

NAN, INF = np.nan, np.inf


def test_figures():
    found = difference(np.float32([[3, 4], [1, 0]]), np.float32([[4, 3], [1, 0]]))
    assert found.max_absolute == 1 and found.top1 == 0.5
    assert (found.relative, found.cosine) == pytest.approx((math.sqrt(2 / 26), 25 / 26))


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([NAN, 1.0], [0.0, 1.0], "NaN against a number in 1 of 2"),
        ([0.0, 1.0], [NAN, 1.0], "NaN against"),
        ([NAN], [INF], "NaN against"),
        ([INF], [1e30], "infinity"),
        ([-INF], [INF], "infinity"),
        ([1.0], [[1.0]], "shape 1, not 1x1"),
        ([1], [1.0], "type int64"),
        ([2**60 + 1], [2**60], "1 of 1 elements differ"),
        (True, False, "differ"),
        (["a"], ["b"], "differ"),
    ],
)
def test_what_never_passes(actual, expected, problem):
    found = difference(np.array(actual), np.array(expected))
    assert found.relative == INF and problem in found.problem


@pytest.mark.parametrize("values", [[NAN, INF, -INF, 2.0], [], 0.0, [1e308, -1e308], [True], ["a"]])
def test_equal_values_do_not_differ(values):
    assert difference(np.array(values), np.array(values)).relative == 0


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e300])
def test_relative_error_is_the_same_at_any_scale(scale):
    assert difference(np.array([1.5, NAN]) * scale, np.array([1, NAN]) * scale).relative == pytest.approx(0.5)


def test_against_zeros_the_absolute_error_counts():
    assert difference(np.array([0, 1e-9]), np.zeros(2)).relative == pytest.approx(1e-9)

"""Reductions of long rows, which a CPU fetches ahead and compares in a form of its own."""

import numpy as np
import pytest

from tests.harness import Model, floats

LENGTH = 2103


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_nan_anywhere_in_a_row_is_its_extreme(dtype):
    rows = floats(7, LENGTH).astype(dtype)
    rows[0, 0] = rows[1, 1000] = rows[2, -1] = np.nan
    rows[3], rows[4] = -np.inf, np.inf
    model = Model()
    x = model.input(rows)
    for op in ("ReduceMax", "ReduceMin"):
        model.add(op, x, [1], keepdims=0)
    largest, least = model.session().run(None, model.feeds)
    np.testing.assert_array_equal(largest, rows.max(axis=1))
    np.testing.assert_array_equal(least, rows.min(axis=1))


def test_rows_that_are_padded_gathered_pooled_or_of_any_length():
    model = Model()
    x = model.input(floats(3, LENGTH), ["rows", "length"])
    model.add("LogSoftmax", x)
    model.add("Softmax", model.add("Pad", x, [1, 5, 0, 2]))
    model.add("Softmax", model.add("Gather", x, model.input(np.int64([1, 0, 1]))))
    planes = model.input(floats(2, 3, LENGTH))
    model.add("Softmax", model.add("ReduceSum", planes, [1], keepdims=0))
    model.add("LayerNormalization", model.add("Add", planes, floats(LENGTH)), floats(LENGTH))
    model.check(*(model.feeds | {x: floats(2, length)} for length in (4096, 17)), atol=1e-5)

"""Data and comparisons for tests of quantised operators."""

import numpy as np


def raw(rng, dtype, *shape):
    """Integers over a type's whole range."""
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def scales(rng, *shape, near=0.02):
    return np.asarray(near * rng.uniform(0.5, 1.5, shape), np.float32)


def assert_within_a_step(actual, expected, name=""):
    """Rounding may differ near a tie, but only there, and so only rarely."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    difference = np.abs(actual.astype(np.int64) - expected.astype(np.int64))
    assert difference.max(initial=0) <= 1, name
    assert np.count_nonzero(difference) <= 1 + difference.size // 50, name


def check_quantised(model, oracle="onnxruntime", **options):
    """Compare a model with an oracle: bytes within a step, int32 exactly and floats closely."""
    session = model.session(**options)
    pairs = zip(session.run(None, model.feeds), model.expected(oracle=oracle), strict=True)
    for output, (actual, expected) in zip(session.get_outputs(), pairs, strict=True):
        if expected.dtype.itemsize == 1:
            assert_within_a_step(actual, expected, output.name)
        elif expected.dtype.kind == "f":
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), output.name
            margin = 30 * np.finfo(expected.dtype).eps * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, 0, margin, err_msg=output.name)
        else:
            np.testing.assert_array_equal(actual, expected, output.name, strict=True)
    return session


def constant_bytes(session):
    """The device memory that a session's constants take."""
    return sum(c.buffer.size for c in session._factory.workspace.constants.values() if c.buffer)

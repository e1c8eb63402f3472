"""Quantisation by constant scales, which has code of its own, against NumPy."""

import numpy as np

from tests.harness import Model


def test_ties_their_neighbours_and_the_ends_of_the_range(device):
    model, rng, expected = Model(), np.random.default_rng(0), []
    scales = [*np.exp(rng.uniform(-12, 6, 9)), 1, 0.25, np.nextafter(np.float32(2), np.float32(0))]
    for case, scale in enumerate(np.float32(scales)):
        dtype = np.iinfo((np.int8, np.uint8, np.int16)[case % 3])
        zero = int(rng.integers(dtype.min, dtype.max)) * (case % 4 > 0)
        ties = np.float32((rng.integers(dtype.min - 9, dtype.max + 9, 999) - zero + 0.5) * scale)
        near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
        x = np.concatenate([near.ravel(), np.float32([np.inf, -np.inf, 1e30, -1e30, 0])])
        model.add("QuantizeLinear", model.input(x), scale, dtype.dtype.type(zero))
        expected.append(np.clip(np.rint(x / scale) + zero, dtype.min, dtype.max).astype(dtype.dtype))
    for ours, theirs in zip(model.session(device=device).run(None, model.feeds), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)

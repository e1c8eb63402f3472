"""In fp16, divisions and functions whose results become halves may be computed more cheaply."""

import math

import numpy as np

from gpufsa.core.types import DataType
from tests.harness import Model, launches, launches_of

EDGES = [0, -0.0, 1e-6, 88, -88, 1e4, -1e4, np.inf, -np.inf, np.nan]
X = np.concatenate([np.linspace(-12, 12, 4086), EDGES]).astype(np.float32)


def through_halves(model, y):
    """Has a value stored as an operand, and handed on by a product with ones."""
    rows = model.add("Reshape", y, np.array([-1, 1]))
    model.add("MatMul", model.add("Concat", rows, rows, axis=1), np.full((2, 4), 0.5, np.float32))


def in_fp16(model, device):
    session = model.session(device=device, precision="fp16", chains=False)
    results = [y[:, 0] for y in session.run(None, model.feeds)]
    return results, {name for launch in launches_of(session) for name in launch.helpers if "rough" in name}


def test_activations_are_right_to_the_last_bit_of_a_half(device):
    model, x = Model(), X.astype(float)
    given = model.input(X)
    for op, attributes in (("Sigmoid", {}), ("Gelu", {}), ("Gelu", {"approximate": "tanh"})):
        through_halves(model, model.add(op, given, **attributes))
    with np.errstate(all="ignore"):
        slope = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        erf = np.vectorize(math.erf)(x / math.sqrt(2))
        expected = [1 / (1 + np.exp(-x)), x / 2 * (1 + erf), x / 2 * (1 + np.tanh(slope))]
    results, helpers = in_fp16(model, device)
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 2**-10, 2e-6)
    assert helpers


def test_a_step_function_and_a_small_tanh_get_exact_operands(device):
    model, whole, small = Model(), np.arange(1, 1001, dtype=np.float32), np.float32([1e-7, 1e-6, 1e-5, 1e-4])
    through_halves(model, model.add("Floor", model.add("Div", model.input(whole * 41), np.float32(41))))
    x = model.input(small)
    through_halves(model, model.add("Div", model.add("Tanh", x), x))
    (floors, ratios), _ = in_fp16(model, device)
    np.testing.assert_array_equal(floors, whole)
    np.testing.assert_array_equal(ratios, 1)


def test_a_strided_depthwise_convolution_stores_halves():
    model, weights = Model(), np.ones((8, 1, 3, 3), np.float32) / 9
    x = model.add("Conv", model.input(np.ones((1, 8, 9, 9), np.float32)), np.ones((8, 8, 1, 1), np.float32))
    y = model.add("Conv", x, weights, group=8, strides=[2, 2])
    model.add("Mul", y, model.add("GlobalAveragePool", y)), model.add("Neg", y)
    kernels = launches(model.check(precision="fp16", rtol=2e-3), model.feeds)
    assert [use.itemsize for use in kernels[1].writes] == [DataType.F16.itemsize]

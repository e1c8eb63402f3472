"""Elementwise work of the operator API, against Python's exact integers and NumPy's doubles."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from gpufsa import DataType as T
from gpufsa import TensorInfo
from tests.quantised import raw
from tests.sketches import Cases, data_for, info_of, real, stored

OVERFLOWS, ROUNDINGS = ("wrap", "saturate"), ("to_zero", "nearest_even")
LONG = pytest.mark.long
ON_INTEGERS = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Div": lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0,
    "Min": min,
    "Max": max,
    "SquaredDiff": lambda a, b: (a - b) ** 2,
    "Pow": lambda a, b: pow(a, b, 2**64) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
    "PRelu": lambda a, b: a * b if a < 0 else a,
}
ON_REALS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "SquaredDiff": lambda a, b: (a - b) ** 2,
    "Pow": np.power,
    "PRelu": lambda a, b: np.where(a < 0, a * b, a),
}
ACTIVATIONS = {
    "identity": lambda x: x,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    ("linear", 2, -1): lambda x: 2 * x - 1,
    "relu": lambda x: np.maximum(x, 0),
    ("bounded_relu", 1): lambda x: np.clip(x, 0, 1),
    ("lu_bounded_relu", 1.5, -0.5): lambda x: np.clip(x, -0.5, 1.5),
    ("leaky_relu", 0.2): lambda x: np.where(x < 0, 0.2 * x, x),
    "soft_relu": lambda x: np.log1p(np.exp(x)),
    ("elu", 0.5): lambda x: np.where(x < 0, 0.5 * np.expm1(x), x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    ("tanh", 2, 0.5): lambda x: 2 * np.tanh(0.5 * x),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}


def samples(dtype):
    """All values of 8 bits; of wider types, the ends, the small ones and some others."""
    limits = np.iinfo(dtype)
    if limits.bits == 8:
        return np.arange(limits.min, limits.max + 1).astype(dtype)
    edges = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max, *range(-4, 8)]).astype(dtype)
    others = raw(np.random.default_rng(0), dtype, 48)
    return np.concatenate([edges, others >> np.arange(48).astype(dtype) % limits.bits])


def exactly(function, a, b, dtype, overflow="wrap"):
    exact, limits = np.frompyfunc(function, 2, 1)(a.astype(object), b.astype(object)), np.iinfo(dtype)
    if overflow == "saturate":
        return np.clip(exact, limits.min, limits.max).astype(dtype)
    return ((exact - limits.min) % 2**limits.bits + limits.min).astype(dtype)


@pytest.mark.parametrize(
    "types", [(np.int8, np.uint32), pytest.param((np.uint8, np.uint16, np.int16, np.int32), marks=LONG)]
)
def test_integers_are_exact_for_all_pairs(types):
    cases = Cases()
    for dtype, (op, function) in itertools.product(types, ON_INTEGERS.items()):
        a, b = samples(dtype)[:, None], samples(dtype)
        cases.call(op, [a, b], exactly(function, a, b, dtype))
        if op in ("Add", "Sub"):
            cases.call(op, [a, b], exactly(function, a, b, dtype, "saturate"), overflow="saturate")
    cases.check()


MUL_TABLE = [
    (np.uint8, np.uint8, np.uint8),
    (np.uint8, np.uint8, np.int16),
    (np.uint8, np.int16, np.int16),
    (np.int16, np.uint8, np.int16),
    *((t, t, t) for t in (np.int16, np.int8, np.uint16, np.int32, np.uint32)),
]
MUL_POLICIES = list(itertools.product((255, 1, 2, 2**15), OVERFLOWS, ROUNDINGS))


def scaled(divisor, rounding):
    products = {}

    def function(a, b):
        if a * b not in products:
            products[a * b] = (round if rounding == "nearest_even" else int)(Fraction(a * b, divisor))
        return products[a * b]

    return function


@pytest.mark.parametrize(
    "combinations",
    [
        [(row, MUL_POLICIES[(5 * i + 3) % 16]) for i, row in enumerate(MUL_TABLE)],
        *(pytest.param([(row, policy) for policy in MUL_POLICIES], marks=LONG) for row in MUL_TABLE),
    ],
)
def test_mul_rounds_the_exact_value(combinations):
    cases = Cases()
    for (a_type, b_type, dtype), (divisor, overflow, rounding) in combinations:
        a, b = samples(a_type)[:, None], samples(b_type)
        y = exactly(scaled(divisor, rounding), a, b, dtype, overflow)
        cases.call("Mul", [a, b], y, info_of(y), scale=1 / divisor, overflow=overflow, rounding=rounding)
    cases.check()


def operands(rng, op, dtype):
    scale, zero = {T.QASYMM8: (0.03, 120), T.QASYMM8_SIGNED: (0.03, -9), T.QSYMM16: (1e-4, 0)}.get(
        dtype, (0, 0)
    )
    infos = [TensorInfo(s, dtype, scale * f or None, zero) for s, f in (((9, 1, 24), 1), ((5, 24), 0.713))]
    a, b = (data_for(rng, info) for info in infos)
    # Keep to where the result is a number.
    a = stored(abs(real(a, infos[0])) + 0.1, infos[0]) if op == "Pow" else a
    b = np.where(b == zero, b + 1, b)
    return (a, infos[0]), (b, infos[1]), TensorInfo((9, 5, 24), dtype, scale * 1.37 or None, zero)


@pytest.mark.parametrize(
    "types", [(T.QASYMM8,), pytest.param((T.F16, T.F32, T.QASYMM8_SIGNED, T.QSYMM16), marks=LONG)]
)
def test_floats_and_quantised_values(types):
    rng, cases = np.random.default_rng(0), Cases()
    for dtype, (op, function) in itertools.product(types, ON_REALS.items()):
        a, b, output = operands(rng, op, dtype)
        # The policies have no say here.
        extra = {"scale": 0.5, "overflow": "wrap", "rounding": "to_zero"} if op == "Mul" else {}
        with np.errstate(over="ignore"):
            expected = stored(function(real(*a), real(*b)) * extra.get("scale", 1), output)
        cases.call(op, [a, b], expected, output, **extra)
    cases.check()


def test_activations_and_special_products():
    rng, cases = np.random.default_rng(0), Cases()
    a, b, _ = operands(rng, "Sub", T.F32)
    with np.errstate(invalid="ignore"):
        for activation, function in ACTIVATIONS.items():
            cases.call("Sub", [a, b], function(real(*a) - real(*b)), activation=activation)

    a, b, _ = operands(rng, "Add", T.QASYMM8)
    output = TensorInfo((9, 5, 24), T.QASYMM8, 1 / 256)
    expected = stored(ACTIVATIONS["logistic"](real(*a) + real(*b)), output)
    cases.call("Add", [a, b], expected, output, activation="logistic")

    a, b, _ = operands(rng, "Mul", T.QSYMM16)
    y = exactly(scaled(4, "nearest_even"), a[0], b[0], np.int32)
    cases.call("Mul", [a, b], y, info_of(y), scale=0.25, rounding="nearest_even")

    a, b = np.int8([-3, 100, 5]), np.int8([1, 100, 1])
    cases.call("Mul", [a, b], np.int8([-1, -120, 2]), scale=0.5)
    cases.call("Add", [a, b], np.int8([0, 127, 6]), overflow="saturate", activation=("bounded_relu", 300))

    a, b = (data_for(rng, TensorInfo(shape)) for shape in ((4, 1, 2), (3, 2)))
    y = (a.view(np.complex64) * b.view(np.complex64)).view(np.float32)
    cases.call("ComplexMul", [a, b], np.maximum(y, 0), activation="relu")
    cases.check()

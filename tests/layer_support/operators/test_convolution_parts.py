"""The products of the operator API and their parts, in floats, fixed point and 8 bits."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import gpufsa
from gpufsa import DataType as T
from gpufsa import TensorInfo
from tests.sketches import Cases, data_for, real, stored

LONG = pytest.mark.long
# The types of the input and of the weights.
FAMILIES = [
    (T.F32, T.F32),
    (T.QS8, T.QS8),
    (T.QASYMM8, T.QSYMM8_PER_CHANNEL),
    pytest.param(T.F16, T.F16, marks=LONG),
    pytest.param(T.QS16, T.QS16, marks=LONG),
    pytest.param(T.QASYMM8_SIGNED, T.QASYMM8, marks=LONG),
    pytest.param(T.QSYMM8, T.QSYMM8, marks=LONG),
]
QUANTISATION = {
    T.QS8: (2**-7, 0),
    T.QS16: (2**-15, 0),
    T.QASYMM8: (0.011, 130),
    T.QASYMM8_SIGNED: (0.011, -7),
    T.QSYMM8: (0.011, 0),
}


class Family:
    """Makes tensors as pairs of raw values and info. Weights are small, so that few sums saturate."""

    def __init__(self, x_type, w_type):
        self.rng, self.x_type, self.w_type = np.random.default_rng(0), x_type, w_type

    def info(self, dtype, shape, axis=0):
        if dtype is T.QSYMM8_PER_CHANNEL:
            return TensorInfo(shape, dtype, np.linspace(0.007, 0.013, shape[axis]), axis=axis)
        return TensorInfo(shape, dtype, *QUANTISATION.get(dtype, ()))

    def x(self, *shape):
        return data_for(self.rng, info := self.info(self.x_type, shape)), info

    def w(self, *shape, axis=0):
        info = self.info(self.w_type, shape, axis)
        per_tensor = replace(info, scale=0.01) if isinstance(info.scale, tuple) else info
        return stored(self.rng.uniform(-0.25, 0.25, shape), per_tensor), info

    def bias(self, w, *shape):
        if self.x_type in (T.F32, T.F16, T.QS8, T.QS16):
            return self.w(*shape)
        scale = QUANTISATION[self.x_type][0] * np.array(w[1].scale)
        info = TensorInfo(shape, T.S32, scale if scale.ndim else float(scale), axis=len(shape) - 1)
        return self.rng.integers(-3000, 3000, shape, np.int32), info

    def expected(self, values):
        return stored(values, self.info(self.x_type, values.shape))


def patches(x, kernel, pad, stride):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return sliding_window_view(padded, kernel, (2, 3))[:, :, ::stride, ::stride]


@pytest.mark.parametrize(("x_type", "w_type"), FAMILIES)
def test_products(x_type, w_type):
    make, cases = Family(x_type, w_type), Cases()
    x, geometry = make.x(2, 3, 5, 6), {"pads": [1, 1, 1, 1], "strides": [2, 2]}
    windows = patches(real(*x), (3, 2), 1, 2)

    def also_on_reshaped_weights(op, w, bias, expected):
        cases.call(op, [x, w, bias], expected, **geometry)
        sketch = gpufsa.Sketch()
        parts = [sketch.constant(*w), sketch.constant(*bias)]
        apart = [parts.pop()] if bias[1].dtype is T.S32 else []
        inputs = [sketch.input(x[1]), sketch.create_op("WeightsReshape", parts), *apart]
        sketch.output(sketch.create_op(op, inputs, weights_reshaped=True, kernel_shape=[3, 2], **geometry))
        cases.sketch(f"{op} on reshaped weights", sketch, [x[0]], expected)

    w = make.w(5, 3, 3, 2)
    bias = make.bias(w, 5)
    y = np.einsum("ncyxij,ocij->noyx", windows, real(*w)) + real(*bias)[:, None, None]
    also_on_reshaped_weights("Conv", w, bias, make.expected(y))

    w = make.w(12, 5, 3, 3, 2, axis=1)
    bias = make.bias(w, 12, 5)
    y = np.einsum("ncyxij,yxocij->noyx", windows, real(*w).reshape(3, 4, 5, 3, 3, 2))
    also_on_reshaped_weights("LocallyConnected", w, bias, make.expected(y + real(*bias).T.reshape(5, 3, 4)))

    a, b = make.x(20, 7), make.w(6, 20)
    c = make.bias(b, 6)
    y = np.maximum(0.5 * real(*a).T @ real(*b).T + 2 * real(*c), 0)
    cases.call(
        "Gemm", [a, b, c], make.expected(y), alpha=0.5, beta=2.0, transA=1, transB=1, activation="relu"
    )
    cases.check()


def test_rearrangements():
    cases = Cases()
    for dtype, banks in ((T.F32, ()), (T.QS16, (2,))):
        make = Family(dtype, dtype)
        w, bias = make.w(*banks, 5, 3, 2, 2), make.w(*banks, 5)
        rows = w[0].reshape(*banks, 5, 12).swapaxes(-1, -2)
        cases.call("WeightsReshape", [w, bias], np.concatenate([rows, bias[0][..., None, :]], -2))
    w = Family(T.QASYMM8, T.QSYMM8_PER_CHANNEL).w(5, 3, 2, 2)
    cases.call("WeightsReshape", [w], w[0].reshape(5, 12).T, replace(w[1], shape=(12, 5), axis=1))
    for dtype, width in ((T.F32, 4), (T.F16, 8), (T.QASYMM8, 16)):
        x = Family(dtype, dtype).x(3, 19)
        padded = np.pad(x[0], [(0, 0), (0, -19 % width)])
        cases.call("Transpose1xW", [x], padded.reshape(3, -1, width).swapaxes(0, 1).reshape(-1, 3 * width))
    cases.check()


def test_fixed_point_sums_pass_through_more_than_32_bits():
    cases = Cases()
    a = np.full((1, 9), 32767, np.int16), TensorInfo((1, 9), T.QS16, 2**-8)
    b = np.int16([32767] * 4 + [-32767] * 4 + [3])[:, None], TensorInfo((9, 1), T.QS16, 2**-8)
    cases.call("Gemm", [a, b], np.int16([[384]]))
    cases.call("Gemm", [a, (abs(b[0]), b[1])], np.int16([[32767]]))
    cases.check()

import ml_dtypes
import numpy as np
import pytest

import gpufsa
from tests.harness import Model, floats
from tests.quantised import check_quantised, constant_bytes, raw, scales

MICROSOFT = {"domain": "com.microsoft"}
LONG = pytest.mark.long


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=LONG) for seed in range(1, 5))])
def test_any_granularity_and_type_rounds_as_the_reference_does(seed):
    rng, model = np.random.default_rng(seed), Model()
    narrow = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    for case, dtype in enumerate([np.int8, np.uint8, np.int16, np.uint16, *narrow]):
        shape, axis, block = rng.integers(2, 9, 3).tolist(), int(rng.integers(-3, 3)), int(rng.integers(2, 5))
        blocks = list(shape)
        blocks[axis] = -(-shape[axis] // block)
        each, attributes = [
            ([], {}),
            ([shape[axis]], {"axis": axis}),
            (blocks, {"axis": axis, "block_size": block}),
        ][(case + seed) % 3]
        # Scales that are powers of two give exact ties, and the largest values saturate.
        scale = model.input(np.asarray(2.0 ** rng.integers(-3, 1, each), np.float32))
        zero = model.input(np.asarray(rng.integers(4, size=each) * (case < 6)).astype(dtype))
        x = model.input((rng.integers(-40, 40, shape) / 16 * 8.0 ** rng.integers(6, size=shape)).astype("f"))
        y = model.output(model.add("QuantizeLinear", x, scale, zero, **attributes))
        model.add("DequantizeLinear", y, scale, zero, **attributes)
    model.check(oracle="reference", rtol=0, atol=0)


def test_dynamic_ranges():
    model = Model()
    x = model.input(floats(3, 70), ["rows", 70])
    model.add("DynamicQuantizeLinear", x, outputs=3)
    others = [abs(floats(2, 70)), -abs(floats(5, 70)), np.zeros((2, 70), np.float32)]
    model.check(*({x: data} for data in others), rtol=1e-6, atol=0)


def test_qlinear_operators(device):
    rng, model = np.random.default_rng(0), Model()

    def quantised(*shape, each=(), give=model.input, near=0.02):
        zero = np.asarray(rng.integers(100, 150, each), np.uint8)
        return give(raw(rng, np.uint8, *shape)), scales(rng, *each, near=near), zero

    def output(near):
        return scales(rng, near=near), np.uint8(120)

    x, bias = quantised(2, 6, 5, 5), rng.integers(-5000, 5000, 6, np.int32)
    for group in (1, 6):
        w, scale, _ = quantised(6, 6 // group, 3, 3, each=(6,), give=model.constant)
        model.add("QLinearConv", *x, w, scale, np.uint8(127), *output(0.2), bias, group=group, pads=[1] * 4)
    model.add("QLinearMatMul", *quantised(2, 9, 20), *quantised(20, 6, each=(6,)), *output(0.2))
    model.add("QLinearAdd", *x, *quantised(6, 1, 5), *output(0.03), **MICROSOFT)
    model.add("QLinearMul", *x, *quantised(5), *output(0.03), **MICROSOFT)
    for last in (0, 1):
        model.add("QLinearGlobalAveragePool", *x, *output(0.01), channels_last=last, **MICROSOFT)
    a, b = quantised(20, 9), quantised(6, 20, each=(6,), give=model.constant)
    for result in ((), output(0.2)):
        model.add("QGemm", *a, *b, bias, *result, transA=1, transB=1, alpha=0.5, **MICROSOFT)
    check_quantised(model, device=device)


def add_nbits(model, rng, k, n, bits=4, block=32, zeros=None, dtype=np.float32, bias=False):
    blocks = -(-k // block)
    zeros = {
        None: None,
        "packed": raw(rng, np.uint8, n, -(-blocks * bits // 8)),
        "floats": rng.uniform(5, 10, (n, blocks)).astype(dtype),
    }[zeros]
    inputs = [raw(rng, np.uint8, n, blocks, block * bits // 8), scales(rng, n, blocks).astype(dtype), zeros]
    inputs += [None, floats(n, dtype=dtype)] * bias
    a = model.input(floats(2, 3, k, dtype=dtype))
    model.add("MatMulNBits", a, *inputs, K=k, N=n, bits=bits, block_size=block, **MICROSOFT)


def test_matmul_nbits(device):
    rng, model = np.random.default_rng(0), Model()
    add_nbits(model, rng, 90, 10, zeros="packed", bias=True)
    add_nbits(model, rng, 64, 8, zeros="floats", block=16, dtype=np.float16)
    add_nbits(model, rng, 64, 5, bits=2, zeros="packed")
    add_nbits(model, rng, 32, 3, bits=8)
    check_quantised(model, device=device)


def test_four_bit_weights_stay_four_bit():
    rng, model = np.random.default_rng(0), Model()
    add_nbits(model, rng, 256, 32, block=128)
    weights = rng.integers(-8, 8, (256, 33)).astype(ml_dtypes.int4)
    real = model.add("DequantizeLinear", weights, scales(rng, 2, 33), axis=0, block_size=128)
    model.add("MatMul", model.input(floats(3, 256)), real)
    assert constant_bytes(check_quantised(model)) <= 256 * 65 * 0.55


@pytest.mark.parametrize(
    ("op", "others", "attributes", "reason"),
    [
        ("DequantizeLinear", [floats(3)], {}, "axis 1 has 4 elements"),
        ("DequantizeLinear", [floats(2, 3)], {"block_size": 2}, "blocks of 2"),
        ("DequantizeLinear", [np.float32(1), np.int8(0)], {}, "zero point is int8"),
        ("MatMulInteger", [floats(4, 4)], {}, "type float32"),
        ("MatMulInteger", [np.ones((4, 4), np.int8), np.ones((1, 4), np.uint8)], {}, "axis that is summed"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(op, others, attributes, reason):
    x = gpufsa.TensorInfo((2, 4), gpufsa.DataType.U8)
    assert reason in gpufsa.LayerSupport().is_supported(op, [x, *others], **attributes).reason

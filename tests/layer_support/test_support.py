import itertools

import numpy as np
import pytest

import gpufsa
from gpufsa import DataType as T
from gpufsa import TensorInfo
from gpufsa.core.target import Target
from gpufsa.layer_support.fused_activations import OPERATORS
from gpufsa.opencl.discovery import open_device
from tests.sketches import Cases, data_for

PLAIN = [T.U8, T.S8, T.U16, T.S16, T.U32, T.S32, T.F16, T.F32]
QUANTISED = [t for t in T if t.is_quantised]
is_supported = gpufsa.LayerSupport(Target()).is_supported


def info(dtype, *shape, axis=0):
    shape = shape or (2, 2)
    scale = [0.25] * shape[axis] if dtype is T.QSYMM8_PER_CHANNEL else 0.25 if dtype.is_quantised else None
    return TensorInfo(shape, dtype, scale, 3 * dtype.name.startswith("QASYMM"), axis)


def accepted(op, types, count):
    found = set()
    for *inputs, output in itertools.product(types, repeat=count):
        status = is_supported(op, [info(t) for t in inputs], info(output))
        assert status.ok != status.reason.startswith(f"{op}: ")
        found |= {(*inputs, output)} if status.ok else set()
    return found


def test_muls_type_table():
    same = [*PLAIN, T.QASYMM8, T.QASYMM8_SIGNED, T.QSYMM16]
    mixed = [(T.U8, T.U8, T.S16), (T.U8, T.S16, T.S16), (T.S16, T.U8, T.S16), (T.QSYMM16, T.QSYMM16, T.S32)]
    assert accepted("Mul", PLAIN + QUANTISED, 3) == {(t, t, t) for t in same} | set(mixed)


@pytest.mark.parametrize("op", ["Add", "Sub", "Div", "Min", "Max", "SquaredDiff", "PRelu"])
def test_other_operators_keep_to_one_type(op):
    types = [T.U8, T.S16, T.F32, T.QASYMM8, T.QSYMM16, T.QS8]
    assert accepted(op, types, 3) == {(t, t, t) for t in types[:-1]}


F, Q, IMAGE = info(T.F32), info(T.QASYMM8), info(T.QASYMM8, 1, 2, 3, 3)
FILTERS = info(T.QSYMM8, 4, 2, 1, 1)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("Mul", [F, F], {"scale": 1 / 3}, "must be 1/255"),
        ("Mul", [Q, Q], {"scale": 2**-16}, "must be 1/255"),
        ("Mul", [F, F], {"rounding": "up"}, "rounding='up'"),
        ("Add", [F, F], {"overflow": "clamp"}, "overflow='clamp'"),
        ("Add", [info(T.S64)] * 2, {"overflow": "saturate"}, "64-bit"),
        ("Div", [F, F], {"overflow": "wrap"}, "attribute 'overflow'"),
        ("Add", [F, info(T.F32, 3)], {}, "do not broadcast"),
        ("Add", [F, F], {"output": info(T.F32, 4)}, "would be float32 2x2"),
        ("Add", [F, F], {"activation": "swish"}, "activation='swish'"),
        ("Add", [F, F], {"activation": "linear"}, "do not fit the activation"),
        ("Add", [F, F], {"activation": ("relu", 6)}, "do not fit the activation"),
        ("Add", [info(T.U8)] * 2, {"activation": "tanh"}, "needs floats"),
        ("Relu", [F], {"activation": "relu"}, "no fused activation"),
        ("Add", [Q, F], {}, "float32, not QASYMM8"),
        ("Add", [Q, TensorInfo((2,), T.QASYMM8)], {}, "needs a scale"),
        ("Add", [Q, TensorInfo((2,), T.QASYMM8, 0.0)], {}, "positive and finite"),
        ("Add", [Q, TensorInfo((2,), T.QASYMM8, 1, 256)], {}, "zero point 256"),
        ("Abs", [TensorInfo((2,), T.QSYMM16, 1, 2)], {}, "no zero point"),
        ("Abs", [TensorInfo((2,), T.QS8, 0.3)], {}, "fractional bits"),
        ("Abs", [TensorInfo((2,), T.F32, 0.5)], {}, "has no scale"),
        ("Abs", [TensorInfo((2,), np.float32)], {}, "not a gpufsa.DataType"),
        ("Abs", [info(T.F64)], {}, "float64"),
        ("ReduceProd", [Q], {}, "QASYMM8 are not supported"),
        ("Nothing", [F], {}, "no definition"),
        ("ComplexMul", [F, info(T.F32, 2, 1)], {}, "last axis of 2"),
        ("ComplexMul", [info(T.F16)] * 2, {}, "float16"),
        ("Conv", [IMAGE, FILTERS, info(T.F32, 4)], {}, "bias is float32"),
        ("Conv", [IMAGE, FILTERS, TensorInfo((4,), T.S32, 0.5)], {}, "product of the factors' scales"),
        ("Conv", [IMAGE, info(T.QSYMM8_PER_CHANNEL, 4, 2, 1, 1, axis=1)], {}, "on axis 1, not on 0"),
        ("Conv", [IMAGE, info(T.QSYMM8, 2, 4)], {"weights_reshaped": True}, "need kernel_shape"),
        ("Conv", [IMAGE, info(T.QSYMM8, 5, 4)], {"weights_reshaped": True, "kernel_shape": [1, 1]}, "2 rows"),
        ("Gemm", [info(T.QS8), TensorInfo((2, 2), T.QS8, 0.5)], {}, "fractional bits"),
        ("Gemm", [info(T.QS8), info(T.QS16)], {}, "QS16, not QS8"),
        ("WeightsReshape", [FILTERS, info(T.S32, 4)], {}, "no room"),
        ("WeightsReshape", [info(T.F32, 4, 2, 1, 1), info(T.F32, 3)], {}, "needs the shape"),
        ("LocallyConnected", [IMAGE, info(T.QSYMM8, 8, 4, 2, 1, 1)], {}, "needs the shape"),
        ("Transpose1xW", [IMAGE], {}, "needs a matrix"),
        ("Constant", [], {"output": info(T.COMPLEX64)}, "complex64 are not supported"),
    ],
)
def test_refusals_give_their_reason(op, inputs, attributes, reason):
    status = is_supported(op, inputs, **attributes)
    assert not status.ok and not status.outputs
    assert status.reason.startswith(op) and reason in status.reason


def test_outputs_are_inferred_and_nothing_is_built():
    builds = open_device().builds
    support = gpufsa.LayerSupport()
    assert support.is_supported("Mul", [Q, info(T.QASYMM8, 3, 1, 2)]).outputs == (info(T.QASYMM8, 3, 2, 2),)
    assert support.is_supported("Reshape", [Q, np.int64([4])]).outputs == (info(T.QASYMM8, 4),)
    rows = TensorInfo(("rows", 2))
    assert support.is_supported("Gemm", [rows, F], TensorInfo((None, 2))).outputs == (rows,)
    for dtype in PLAIN + QUANTISED:
        assert support.is_supported("Constant", [], info(dtype)).outputs == (info(dtype),)
    assert open_device().builds == builds


SHAPES = {
    "Conv": [(1, 2, 4, 3), (4, 2, 2, 2), (4,)],
    "LocallyConnected": [(2, 2, 3, 2), (2, 4, 2, 2, 2), (2, 4)],
    "Gemm": [(3, 5), (5, 4), (4,)],
    "MatMul": [(2, 3, 5), (5, 4)],
    "WeightsReshape": [(4, 2, 2, 2), (4,)],
    **dict.fromkeys(["Transpose1xW", "Transpose", "Relu", "Softmax", "DequantizeLinear"], ((3, 5),)),
    "QuantizeLinear": [(3, 5)],
    "GlobalAveragePool": [(1, 2, 3, 3)],
}
OPTIONS = {
    "overflow": ["wrap", "saturate"],
    "rounding": ["nearest_even"],
    "scale": [1 / 255, 0.125],
    "alpha": [2.0],
    "activation": ["relu", "square", "gelu", ("bounded_relu", 6)],
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_whatever_is_accepted_builds_and_runs(seed, device):
    rng, cases = np.random.default_rng([seed, device is None]), Cases(device)

    def pick(options):
        return options[rng.integers(len(options))]

    types = PLAIN + QUANTISED * 2 + [T.BF16, T.S64]
    for op in sorted(OPERATORS | set(SHAPES)):
        for _ in range(400):
            usual = pick(types)
            shapes = SHAPES.get(op) or [pick([(3, 1, 2), (9, 2), (1,), (2,)]) for _ in "ab"]
            shapes = shapes[: max(pick([2, 3]), 1)]
            inputs = [info(pick([usual, usual, pick(types), T.S32]), *s, axis=pick([0, -1])) for s in shapes]
            attributes = {name: pick(values) for name, values in OPTIONS.items() if rng.random() < 0.25}
            if not (status := is_supported(op, inputs, **attributes)) and op != "QuantizeLinear":
                continue
            output = info(pick([usual, pick(types)]), *(status.outputs or inputs)[0].shape)
            output = output if is_supported(op, inputs, output, **attributes) else None
            if status or output:
                cases.call(op, [(data_for(rng, x), x) for x in inputs], None, output, **attributes)
                break
    assert len(cases.cases) >= len(OPERATORS | set(SHAPES)) - 2
    cases.check()

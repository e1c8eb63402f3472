import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from gpufsa import DataType
from gpufsa.opencl.discovery import open_device
from tests.harness import Model, assert_close

VALUES = np.float32(
    [0, 1e-9, 0.0137, -0.3, 1.0625, 1.1875, -239, 250, 470, -6e4, 1e9, np.inf, -np.inf, np.nan]
)


def test_8_bit_floats_saturate_on_request():
    model, wanted = Model(25), []
    x = model.input(VALUES)
    for dtype in (DataType.F8E4M3FN, DataType.F8E4M3FNUZ, DataType.F8E5M2, DataType.F8E5M2FNUZ):
        limit = float(ml_dtypes.finfo(dtype.numpy).max)
        model.add("Cast", x, to=dtype.code)
        model.add("CastLike", x, np.zeros(1, dtype.numpy), saturate=0)
        wanted += [np.clip(VALUES, -limit, limit).astype(dtype.numpy), VALUES.astype(dtype.numpy)]
    assert_close(model.session().run(None, model.feeds), wanted, 0, 0)


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_float8e8m0_rounds_as_told(source):
    if source is np.float64 and not open_device().target.fp64:
        pytest.skip("the device has no float64")
    model = Model(25)
    x = model.input(source([1, 1.25, 1.5, 0.3, 3e38, np.inf, np.nan, 0]))
    codes = {
        ("up", 1): [127, 128, 128, 126, 254, 254, 255, 0],
        ("down", 1): [127, 127, 127, 125, 254, 254, 255, 0],
        ("nearest", 0): [127, 127, 128, 125, 255, 255, 255, 255],
    }
    for mode, saturate in codes:
        model.add("Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate)
    assert [y.view(np.uint8).tolist() for y in model.session().run(None, model.feeds)] == list(codes.values())


def test_bit_cast_keeps_the_bits():
    model, halves = Model(26), np.float16([1.5, -0.0, np.inf, 6e-8])
    model.add("BitCast", model.input(VALUES), to=TensorProto.INT32)
    model.add("BitCast", model.input(halves), to=TensorProto.UINT16)
    assert_close(model.session().run(None, model.feeds), [VALUES.view(np.int32), halves.view(np.uint16)])


def test_floats_truncate_to_narrow_integers_and_wrap_as_in_onnxruntime(device):
    model, values = Model(25), np.float32([-100, -9, -8.25, -1.25, 7.25, 8, 17, 100])
    for x in (model.input(values), values):
        for code in (TensorProto.INT4, TensorProto.UINT4):
            model.add("Cast", model.add("Cast", x, to=code), to=TensorProto.INT32)
    model.check(device=device)
    model = Model(25)
    model.add("Cast", model.input(np.float32([-1.7, 2.9])), to=TensorProto.INT4)
    assert model.session().run(None, model.feeds)[0].astype(int).tolist() == [-1, 2]

import numpy as np
import onnx.defs
import pytest

from tests.harness import Model, assert_close, floats, launches


def test_cumsum_along_each_axis_and_way(device):
    model = Model()
    x = model.input(floats(3, 300, 16))
    model.add("CumSum", x, np.int64(1), exclusive=1)
    model.add("CumSum", x, np.int32(-1), reverse=1)
    model.add("CumSum", x, np.int64(0), exclusive=1, reverse=1)
    model.add("CumSum", model.input(np.arange(200) + 2**55), np.int64(0), exclusive=1, reverse=1)
    model.check(device=device, atol=1e-4)


def test_one_kernel_serves_every_length(device):
    model = Model()
    model.add("CumSum", model.input(np.ones((2, 9), np.int32), ["rows", "length"]), np.int64(1))
    rng = np.random.default_rng(0)
    shapes = [(2, 2), (3, 128), (2, 129), (5000, 130), (2, 50_001), *rng.integers(2, 400, (10, 2))]
    feeds = [{"x0": rng.integers(-99, 99, shape, np.int32)} for shape in shapes]
    session = model.check(*feeds, device=device)
    assert len(session._factory.workspace.executables) == 1


def test_halves_are_totalled_in_float32(device):
    model = Model()
    model.add("CumSum", model.input(np.ones(5000, np.float16)), np.int64(0))
    (y,) = model.session(device=device).run(None, model.feeds)
    assert_close(y, np.arange(1, 5001).astype(np.float16), 0, 0)


def test_short_sums_of_sizes_need_no_kernel():
    model = Model()
    x = model.input(floats(2, 3), ["a", "b"])
    model.add("CumSum", model.add("Shape", x), np.int64(0))
    assert not launches(model.check(), model.feeds)


@pytest.mark.skipif(not onnx.defs.has("LogCumSumExp"), reason="this onnx lacks the operators")
def test_products_and_log_sums(device):
    x = floats(4, 200) * 50
    x[1, :150], x[2, 20:30], x[3, 170] = -np.inf, np.inf, np.nan
    factors = 1 + floats(200, 2) / 50
    model = Model(29)
    model.add("LogCumSumExp", model.input(x), axis=1)
    model.add("CumProd", model.input(factors), np.int64(0))
    logs, products = model.session(device=device).run(None, model.feeds)
    with np.errstate(invalid="ignore"):
        assert_close(logs, np.logaddexp.accumulate(x, 1))
    assert_close(products, np.cumprod(factors, 0))

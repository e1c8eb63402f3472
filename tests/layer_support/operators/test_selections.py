import numpy as np
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats


def test_top_k_of_any_length_with_ties(device):
    model = Model()
    model.add("TopK", model.input(floats(2, 9), ["rows", "length"]), model.input([3]), outputs=2)
    rng = np.random.default_rng(0)
    sizes = [(300_001, 50), (50_257, 50), (20_000, 20_000), (129, 129), (257, 2), (2, 2)]
    sizes += [(n, rng.integers(2, n)) for n in rng.integers(3, 3000, 12)]
    feeds = [{"x0": np.round(floats(3, n) * 20), "x1": np.array([k])} for n, k in sizes]
    session = model.check(*feeds, device=device)
    assert len(session._factory.workspace.executables) == 1
    with pytest.raises(gpufsa.Error, match=r"k is 10, but axis 1 has 9"):
        session.run(None, model.feeds | {"x1": np.array([10])})


def test_top_k_types_and_axes(device):
    rng = np.random.default_rng(1)
    model = Model()
    wide = rng.integers(-3, 3, (300, 2)) * 2**60 + rng.integers(-5, 5, (300, 2))
    model.add("TopK", model.input(wide), [200], axis=0, largest=0, outputs=2)
    model.add("TopK", model.input(rng.integers(-128, 128, (2, 7, 3), np.int8)), [1], axis=1, outputs=2)
    model.add("TopK", model.input(floats(2, 5)), [0], outputs=2)
    model.check(device=device)


def test_nan_is_highest_and_zeros_tie():
    model = Model(9)
    model.add("TopK", model.input(np.float16([-0.0, np.inf, -np.nan, 0, -np.inf, -1])), k=6, outputs=2)
    assert model.session().run(None, model.feeds)[1].tolist() == [2, 1, 0, 3, 5, 4]


def test_non_zero_and_compress_follow_the_data(device):
    def feeds(rows, share):
        rng = np.random.default_rng(rows)
        return {"x0": floats(rows, 3) * (rng.random((rows, 3)) < share), "x1": rng.random(rows) < share}

    model = Model()
    x, condition = map(model.input, feeds(9, 0.5).values(), [["rows", 3], ["rows"]])
    model.add("NonZero", x)
    model.add("Compress", x, condition, axis=0)
    model.add("Compress", x, condition)
    session = model.check(feeds(3000, 0.3), feeds(40, 1), device=device)
    assert len(session._factory.workspace.executables) == 2
    for none in (feeds(5, 0), feeds(0, 0)):
        assert_close(session.run(None, none), model.expected(none))


def test_non_zero_of_constants_and_scalars():
    model = Model()
    model.add("NonZero", [[0, 2], [3, np.nan]])
    model.add("NonZero", np.float32(2))
    matrix, scalar = model.session().run(None, {})
    assert matrix.tolist() == [[0, 1, 1], [1, 0, 1]]
    assert scalar.shape == (0, 1)


@pytest.mark.parametrize("options", [{}, {"axis": -2, "sorted": 0}])
def test_unique(device, options):
    def rows(count):
        return {"x0": np.random.default_rng(count).integers(-2, 2, (count, 3)).astype(np.float32)}

    model = Model()
    model.add("Unique", model.input(rows(20)["x0"], ["rows", 3]), outputs=4, **options)
    model.check(rows(700), rows(5), device=device)


def test_unique_of_wide_and_constant_tensors():
    model = Model()
    model.add("Unique", model.input(np.array([2**40 + 1, -(2**40), 2**40, 2**40 + 1, -(2**41)])), outputs=4)
    model.add("Unique", model.input(np.float64([1 + 1e-12, np.nan, 1, np.nan])))
    model.add("Unique", [3, 1, 3], outputs=4)
    model.check(oracle="reference", rtol=0, atol=0)


def test_unique_of_a_scalar_and_of_nothing():
    model = Model()
    model.add("Unique", model.input(np.uint8(7)), outputs=4, sorted=0)
    model.add("Unique", model.input(floats(0, 2)), outputs=4, sorted=0)
    expected = [np.uint8([7]), *np.int64([[0], [0], [1]]), floats(0), *np.zeros((3, 0), np.int64)]
    assert_close(model.session().run(None, model.feeds), expected)


def test_any_byte_but_zero_is_true():
    model, raw = Model(), np.uint8([255, 0, 2, 1, 0, 128, 0, 255] * 2)
    mask = model.input(raw.view(bool))
    model.add("Compress", np.arange(16), mask)
    model.add("Not", mask)
    model.add("Cast", mask, to=1)
    assert_close(model.session().run(None, model.feeds), [np.flatnonzero(raw), raw == 0, np.float32(raw > 0)])

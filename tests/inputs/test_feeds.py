import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gpufsa
from gpufsa.inputs.files import flattened, write_npz
from tests.harness import Model, floats

A, B = floats(2, 3), np.arange(10).reshape(2, 5)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model()
    model.add("Identity", model.input(A, ["batch", 3]))
    model.add("Identity", model.input(B, ["batch", "length"]))
    np.save("a.npy", A)
    np.save("b=1.npy", B)
    np.savez("both.npz", x1=B, x0=A)
    (tmp_path / "case/test_data_set_0").mkdir(parents=True)
    onnx.save_tensor(numpy_helper.from_array(A), "case/test_data_set_0/input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(B, "x1"), "case/test_data_set_0/input_1.pb")
    return model.proto()


@pytest.mark.parametrize(
    "sources",
    [
        ["both.npz"],
        ["x0=a.npy", "x1=b=1.npy"],
        ["x0=both.npz", "case/test_data_set_0/input_1.pb"],
        ["case"],
        ["case/test_data_set_0"],
    ],
)
def test_every_kind_of_source_gives_the_same_feeds(model, sources):
    np.testing.assert_equal(gpufsa.read_inputs(model, sources), {"x0": A, "x1": B})


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (["a.npy"], "Say which input 'a.npy' is for"),
        (["y=a.npy"], "no input 'y'"),
        (["x0=a.npy", "both.npz"], "'x0' is given twice"),
        (["x0=gone.npy"], "'gone.npy' cannot be read: No such file"),
        (["gone"], "'gone' does not exist"),
        (["."], "has no input_0.pb"),
        (["x0=pickled.npy"], "'pickled.npy' cannot be read"),
        *[([f"x0=cut.{kind}"], f"'cut.{kind}' cannot be read") for kind in ("npy", "npz", "pb")],
        *[([f"x0=empty.{kind}"], f"'empty.{kind}' cannot be read") for kind in ("npy", "npz", "pb")],
    ],
)
def test_a_bad_source_is_named(model, tmp_path, sources, cause):
    np.save("pickled.npy", np.array([{}]))
    for whole in map(tmp_path.joinpath, ["a.npy", "both.npz", "case/test_data_set_0/input_0.pb"]):
        (tmp_path / f"cut{whole.suffix}").write_bytes(whole.read_bytes()[:-5])
        (tmp_path / f"empty{whole.suffix}").touch()
    with pytest.raises(gpufsa.InputError, match=cause):
        gpufsa.read_inputs(model, sources)


def test_seeded_feeds_repeat_and_share_named_axes(model):
    def shapes(given):
        return [data.shape for data in gpufsa.read_inputs(model, shapes=given).values()]

    np.testing.assert_equal(gpufsa.read_inputs(model), gpufsa.read_inputs(model))
    assert shapes({}) == [(1, 3), (1, 64)]
    assert shapes({"x0": (5, 3), "length": 0}) == [(5, 3), (5, 0)]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"x0": (2, 4)}, "'x0' has shape 2x4, but the model takes batchx3"),
        ({"width": 2}, "no input or dynamic axis 'width'"),
        ({"batch": (2, 2)}, "one size"),
        ({"batch": -1}, "negative"),
        ({"batch": 10**30}, "too large"),
    ],
)
def test_a_bad_shape_is_named(model, shapes, cause):
    with pytest.raises(gpufsa.InputError, match=cause):
        gpufsa.read_inputs(model, shapes=shapes)


def test_outputs_of_any_name_and_type_are_saved(tmp_path):
    narrow = np.array([1.5], ml_dtypes.bfloat16)
    outputs = {"file": A, "a/b": narrow, "s": [np.array(["x"], object), {7: 0.5}], "absent": None}
    write_npz(tmp_path / "out.npz", flattened(outputs))
    expected = {"file": A, "a/b": np.float32([1.5]), "s.0": ["x"], "s.1.7": 0.5}
    np.testing.assert_equal(dict(np.load(tmp_path / "out.npz")), expected)

import json

import numpy as np
import pytest

import gpufsa
from gpufsa.layer_support.registry import DEFINITIONS, Definition
from gpufsa.reports.summaries import divergence
from tests.harness import Model, floats
from tests.reports.models import DIGITS, chain, digits, mixed, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*onnxruntime's CPU provider")


@pytest.fixture
def plant(monkeypatch):
    """Replace an operator's definition with a faulty one."""
    return lambda op, function: monkeypatch.setitem(DEFINITIONS, ("", op), [Definition(op, function)])


def test_the_bundled_model_matches_layer_by_layer():
    report = gpufsa.compare(DIGITS, digits(), fallback=False, layers=True)
    (output,) = report.outputs
    assert report.ok and report.tolerance == 1e-4 and not report.warnings
    assert output.difference.top1 == 1 and output.difference.cosine == pytest.approx(1)
    assert report.first_divergence is None
    assert [layer.depth for layer in report.layers] == list(range(1, 14))


def test_a_planted_fault_is_named_and_later_layers_inherit_it(plant):
    plant("Neg", lambda x: x * -1.01)
    report = gpufsa.compare(chain(["Abs", "Neg", "Abs", "Identity"]).proto(), layers=True)
    before, faulty, *after = report.layers
    assert not report.ok and report.first_divergence == faulty and faulty.name == "Neg1"
    assert before.total == 0 and (faulty.own, faulty.inherited) == pytest.approx((0.01, 0), abs=1e-6)
    assert [(x.own, x.inherited) for x in after] == [pytest.approx((0, 0.01), abs=1e-6)] * 2
    assert "Neg 'Neg1'. The error is its own" in divergence(report)


def test_a_layer_that_only_magnifies_error_is_not_blamed(plant):
    plant("Neg", lambda x: x * -1.00001)
    model = Model()
    x = model.input(floats(4, 8))
    model.add("Add", model.add("Neg", x), model.add("Mul", x, np.float32(0.999)))
    report = gpufsa.compare(model.proto(), model.feeds, layers=True)
    first = report.first_divergence
    assert first.op == "Add" and first.own < 1e-4 and first.inherited == pytest.approx(0.01, rel=0.05)
    assert "inherits" in divergence(report)


def test_nan_fails_at_any_tolerance(plant):
    plant("Neg", lambda x: x * float("nan"))
    report = gpufsa.compare(chain(["Neg"]).proto(), tolerance=1e30)
    saved = json.loads(report.to_json())["outputs"][0]
    assert not report.ok and saved["difference"]["relative"] is None
    assert "NaN against a number" in saved["difference"]["problem"]


def test_finds_where_fp16_overflows():
    model = Model()
    x = model.add("MatMul", model.input(floats(4, 16)), floats(16, 16, seed=1))
    x = model.add("MatMul", x, floats(16, 16, seed=2) * 1e4)
    model.add("MatMul", x, floats(16, 16, seed=3))
    report = gpufsa.compare(model.proto(), model.feeds, precision="fp16", layers=True)
    assert not report.ok and report.tolerance == 2e-2
    assert 1e-5 < report.layers[0].own < 2e-3
    assert report.first_divergence.name == "MatMul1" and report.first_divergence.own > 0.02


def test_the_tolerance_suits_the_model():
    half = Model()
    half.add("Cast", half.add("Cast", half.input(floats(4)), to=10), to=1)
    report = gpufsa.compare(half.proto())
    assert (report.tolerance, report.tolerance_reason) == (2e-2, "the model computes in float16")


def test_fallback_is_warned_of():
    report = gpufsa.compare(mixed().proto(), layers=True)
    (warning,) = report.warnings
    assert report.ok and "1 layer of 4" in warning and len(report.layers) == 4
    alone = Model()
    refused(alone, alone.input(floats(2, 3)))
    assert "vacuous for 'Binarizer0_0'" in gpufsa.compare(alone.proto()).warnings[1]


def test_arrays_in_any_memory_order_give_the_same_result():
    clean = digits()["image"]
    strided = np.repeat(clean, 2, axis=3)[..., ::2]
    session = gpufsa.InferenceSession(DIGITS)
    for odd in (np.asfortranarray(clean), clean.astype(">f4"), strided, clean[::-1].copy()[::-1]):
        np.testing.assert_array_equal(session.run(None, {"image": odd}), session.run(None, {"image": clean}))
        assert gpufsa.compare(DIGITS, {"image": odd}).ok
    with pytest.raises(gpufsa.InputError, match="'image' is float64, but the model takes float32"):
        gpufsa.compare(DIGITS, {"image": clean.astype(float)})

import numpy as np
import pytest

import gpufsa
from tests.harness import Model, floats, launches


def gate(x, *, sharpness=1.0, context):
    return x * context.apply("Sigmoid", x * sharpness)


@pytest.fixture(autouse=True)
def registered(own_operators):
    gpufsa.register_operator("Gate", domain="org.example.tests", types=[gpufsa.DataType.F32])(gate)


def gated(**attributes):
    model = Model()
    y = model.add("MatMul", model.input(floats(3, 8)), floats(8, 8))
    model.add("Relu", model.add("Gate", y, domain="org.example.tests", **attributes))
    return model


def test_it_runs_inside_the_kernel_before_it():
    model, y = gated(sharpness=2.0), floats(3, 8) @ floats(8, 8)
    session = model.session()
    np.testing.assert_allclose(
        session.run(None, model.feeds)[0], (y / (1 + np.exp(-2 * y))).clip(0), 1e-4, 1e-5
    )
    (kernel,) = launches(session, model.feeds)
    assert [layer.op for layer in kernel.layers] == ["MatMul", "Gate", "Relu"]


def test_it_is_reported():
    layers = gpufsa.support_report(gated().proto()).layers
    assert all(layer.supported for layer in layers) and len({tuple(layer.groups) for layer in layers}) == 1
    assert "attribute 'other'" in gpufsa.support_report(gated(other=1).proto()).layers[1].reason
    half = gpufsa.TensorInfo((2,), gpufsa.DataType.F16)
    assert "float16" in gpufsa.LayerSupport().is_supported("org.example.tests.Gate", [half]).reason


@pytest.mark.parametrize(("name", "domain"), [("Relu", ""), ("New", "ai.onnx"), ("QGemm", "com.microsoft")])
def test_built_in_operators_cannot_be_replaced(name, domain):
    with pytest.raises(gpufsa.InputError, match="reserved"):
        gpufsa.register_operator(name, domain=domain)

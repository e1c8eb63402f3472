import numpy as np
import pytest

import gpufsa
from gpufsa import DataType as T
from gpufsa import TensorInfo
from tests.harness import floats
from tests.quantised import assert_within_a_step
from tests.sketches import data_for, real, stored


def convolution():
    sketch = gpufsa.Sketch()
    x, w = sketch.input(TensorInfo((1, 4, 6, 6))), sketch.constant(floats(4, 4, 1, 1))
    return sketch, x, w, sketch.create_op("Conv", [x, w])


def test_a_graph_around_a_convolution_is_one_kernel():
    sketch, x, _, y = convolution()
    gated = sketch.create_op("Mul", [y, sketch.create_op("Sigmoid", [y])])
    sketch.output(sketch.create_op("Add", [gated, x], activation="relu"))
    workload = gpufsa.WorkloadFactory().create(sketch)
    data = floats(1, 4, 6, 6)
    y = np.einsum("nchw,oc->nohw", data, floats(4, 4, 1, 1)[..., 0, 0])
    np.testing.assert_allclose(workload.run(data)[0], np.maximum(y / (1 + np.exp(-y)) + data, 0), 1e-4, 1e-5)
    assert len(workload.kernels) == 1


def test_supported_is_not_the_same_as_fusable():
    sketch, x, w, y = convolution()
    y = sketch.create_op("Relu", [y])
    for op, inputs, reason in [
        ("Conv", [y, w], "already holds a product"),
        ("Conv", [x, w], "already holds a product"),
        ("Softmax", [y], "cannot fuse with the"),
    ]:
        assert gpufsa.LayerSupport().is_supported(op, [t.info for t in inputs]).ok
        assert reason in sketch.validate_op(op, inputs).reason
        with pytest.raises(gpufsa.UnsupportedError, match=reason):
            sketch.create_op(op, inputs)


def test_validating_changes_nothing():
    sketch = gpufsa.Sketch()
    x, w = sketch.input(TensorInfo((1, 4, 6, 6))), sketch.constant(floats(8, 4, 3, 3))
    inputs, pads = [x, w], [1, 1, 1, 1]
    for _ in range(2):  # A second product would be refused.
        assert sketch.validate_op("Conv", inputs, pads=pads).outputs == (TensorInfo((1, 8, 6, 6)),)
    assert (inputs, pads, sketch.outputs) == ([x, w], [1, 1, 1, 1], [])
    assert sketch.create_op("Conv", inputs, TensorInfo((1, 8, 6, 6)), pads=pads).shape == (1, 8, 6, 6)


def test_mistakes_are_named():
    sketch, x, _, _ = convolution()
    assert "not a tensor of this sketch" in gpufsa.Sketch().validate_op("Relu", [x]).reason
    assert "not a tensor of this sketch" in sketch.validate_op("Add", [x, floats(6)]).reason
    assert "constants" in sketch.validate_op("Reshape", [x, sketch.input(TensorInfo((2,), T.S64))]).reason
    for mistake, message in [
        (lambda: sketch.input(TensorInfo(("n", 2))), "fixed shape"),
        (lambda: sketch.input((2, 3)), "TensorInfo is expected"),
        (lambda: sketch.input(TensorInfo((2,), T.QSYMM8_PER_CHANNEL, [1.0])), "a scale for each index"),
        (lambda: sketch.constant(floats(2), TensorInfo((2,), T.QASYMM8, 1)), "stored as uint8"),
        (lambda: sketch.constant(["text"]), "string are not supported"),
        (lambda: gpufsa.Sketch().output(x), "not a tensor of this sketch"),
        (lambda: gpufsa.WorkloadFactory().create(sketch), "no output"),
    ]:
        with pytest.raises(gpufsa.InputError, match=message):
            mistake()


@pytest.mark.parametrize("quantised", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_chain_of_32_operators_is_one_kernel(quantised):
    rng, sketch = np.random.default_rng(0), gpufsa.Sketch()
    info = TensorInfo((8, 8), T.QASYMM8, 1 / 64, 128) if quantised else TensorInfo((8, 8))
    arrays = [data_for(rng, info) for _ in range(33)]
    first, second, *others = (sketch.input(info) for _ in arrays)
    y = sketch.create_op("MatMul", [first, second])
    expected = stored(real(arrays[0], info) @ real(arrays[1], info), info)
    for other, array in zip(others, arrays[2:], strict=True):
        y = sketch.create_op("Sub", [y, other], activation=("leaky_relu", 0.5))
        difference = real(expected, info) - real(array, info)
        expected = stored(np.maximum(difference, difference / 2), info)
    sketch.output(y)
    workload = gpufsa.WorkloadFactory().create(sketch)
    assert len(workload.kernels) == 1
    if quantised:
        assert_within_a_step(workload.run(*arrays)[0], expected)
    else:
        np.testing.assert_allclose(workload.run(*arrays)[0], expected, 1e-4, 1e-4)

"""Exact values, dynamic sizes and refusals of the operators that are maps or contractions."""

import numpy as np
import pytest

import gpufsa
from gpufsa import TensorInfo
from tests.harness import Model, assert_close, floats, launches


def ints(*values):
    return np.int64(values)


def test_a_new_image_size_compiles_nothing():
    model = Model()
    x = model.input(floats(2, 4, 10, 12), ["n", 4, "h", "w"])
    guide = model.input(floats(2, 4, 17, 23), ["m", 4, "gh", "gw"])
    model.add("Resize", x, None, np.float32([1, 1, 2, 2]))
    model.add("Resize", x, None, np.float32([1, 1, 0.7, 1.3]), mode="cubic")
    model.add("Resize", x, None, np.float32([1, 1, 0.5, 0.5]), mode="linear", antialias=1)
    for mode in ("nearest", "linear"):
        model.add("Resize", x, None, None, model.add("Shape", guide), mode=mode)
    model.add("ConvTranspose", x, floats(4, 4, 4, 3), floats(4), strides=[2, 2], pads=[1, 0, 1, 0])
    model.add("Pad", x, ints(0, 0, 1, 2, 0, 0, 3, 1), mode="reflect")
    model.add("InstanceNormalization", x, floats(4), floats(4))
    model.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
    model.add("Einsum", x, x, equation="nchw,ndhw->ncd")
    model.add("DFT", model.add("Unsqueeze", x, ints(4)))
    other = {x: floats(3, 4, 14, 16), guide: floats(3, 4, 19, 29)}
    session = model.check(other, atol=1e-4)
    assert launches(session, model.feeds) == launches(session, other)


def test_nearest_sees_ties_through_an_inexact_scale():
    model = Model()
    x = model.input(np.arange(14, dtype=np.float32))
    for mode in ("round_prefer_floor", "round_prefer_ceil"):
        model.add("Resize", x, None, None, ints(19), nearest_mode=mode)
    # Output 9 lies at 9.5 * 14 / 19 - 0.5 = 6.5.
    assert [y[9] for y in model.session().run(None, model.feeds)] == [6, 7]


def test_conv_transpose_takes_its_activation_into_one_product(device):
    model = Model()
    x = model.input(floats(1, 16, 20))
    model.add("Relu", model.add("ConvTranspose", x, floats(16, 8, 8), floats(8), strides=[4]))
    model.check(device=device)
    (kernel,) = gpufsa.profile(model.proto(), model.feeds, device, runs=1).kernels
    # 21 blocks of 4 phases each read 2 inputs: inserting zeros would take 4 times the work.
    assert kernel.flops == 2 * (21 * 4) * 8 * (2 * 16)


def test_conv_transpose_shapes():
    model = Model()
    x, w = model.input(floats(1, 2, 4, 5)), floats(2, 3, 3, 2)
    model.add("ConvTranspose", x, w, floats(3), strides=[2, 3], output_shape=[8, 11])
    model.add("ConvTranspose", x, w, floats(3), strides=[2, 3], output_shape=[10, 15])
    model.add("ConvTranspose", x, w, strides=[2, 3], dilations=[4, 2])
    model.check()


def test_old_opsets_keep_their_meaning():
    model = Model(7)
    x = model.input(floats(2, 3, 4))
    statistics = [floats(3, 4, seed=k) for k in range(3)]
    model.add("BatchNormalization", x, *statistics, abs(floats(3, 4)), spatial=0)
    model.add("Hardmax", x)
    model.add("Upsample", x, scales=[1.0, 2.0, 1.5])
    model.check()
    model = Model(10)
    x = model.input(floats(1, 2, 7, 9))
    model.add("Resize", x, np.float32([1, 1, 0.6, 1.7]))
    model.add("RoiAlign", x, np.float32([[1, 2, 5, 6]]), ints(0), output_height=2, output_width=2)
    model.check()


def test_group_norm_18_has_a_scale_per_group():
    model, x, scale = Model(18), floats(2, 6, 5), np.float32([2, 3])
    model.add("GroupNormalization", model.input(x), scale, scale, num_groups=2)
    groups = x.reshape(2, 2, 15)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    assert_close(model.session().run(None, model.feeds), [((standard + 1) * scale[:, None]).reshape(x.shape)])


def test_integer_inputs_with_fractional_attributes():
    model = Model()
    a = model.input(np.int32([[1, 2], [3, -4]]))
    model.add("Gemm", a, a, a, alpha=0.5, beta=0.5)
    model.add("Gemm", a, a, alpha=-2.0)
    model.add("Shrink", model.input(np.uint8([0, 1, 2, 200])), lambd=1.5, bias=0.5)
    model.add("Resize", model.input(np.uint8([0, 0, 255, 255])), None, None, ints(8), mode="cubic")
    wanted = [np.int32([[4, -2], [-3, 9]]), np.int32([[-14, 12], [18, -44]]), np.uint8([0, 0, 1, 199])]
    assert_close(
        model.session().run(None, model.feeds), [*wanted, np.uint8([0, 0, 0, 58, 197, 255, 255, 255])]
    )


@pytest.mark.parametrize("length", [2 * 3 * 5 * 7 * 11, 1031])
def test_long_transforms(length):
    model, x = Model(), floats(2, length - 3, 1)
    spectrum = model.output(model.add("DFT", model.input(x), np.int64(length), onesided=1))
    model.add("DFT", spectrum, np.int64(length), onesided=1, inverse=1)
    y, back = model.session().run(None, model.feeds)
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(x[..., 0], length), atol=1e-3)
    assert_close(back, np.pad(x, [(0, 0), (0, 3), (0, 0)]), atol=1e-4)


def test_transforms_of_a_dynamic_length(device):
    model = Model()
    model.add("DFT", model.input(floats(3, 1025, 2), [3, "length", 2]))
    session = model.session(device=device)
    for length in (1025, 1058, 1500, 37, 1024, 512, 520, 2000, 496):
        x = floats(3, length, 2)
        (y,) = session.run(None, {"x0": x})
        np.testing.assert_allclose(y @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=3e-4)


@pytest.mark.parametrize("declared", [528, "length"])
def test_one_sided_inverse_and_padded_transforms_that_split(declared):
    model, signal = Model(), floats(2, 528, 1)
    x = model.input(signal, [2, declared, 1])
    model.add("DFT", x, onesided=1)
    model.add("DFT", x, inverse=1)
    model.add("DFT", x, np.int64(640))
    real = signal[..., 0]
    wanted = np.fft.rfft(real), np.fft.ifft(real), np.fft.fft(real, 640)
    for result, spectrum in zip(model.session().run(None, model.feeds), wanted, strict=True):
        np.testing.assert_allclose(result @ [1, 1j], spectrum, atol=1e-4)


def test_losses_keep_small_probabilities():
    model = Model()
    scores = model.input(np.float32([[0, -20, -20], [3, 3, -np.inf]]))
    model.add("LogSoftmax", scores)
    model.add("SoftmaxCrossEntropyLoss", scores, model.input(ints(0, 1)), reduction="none")
    tiny, half = 2 * np.exp(-20), np.log(2)
    wanted = [np.float32([[-tiny, -20, -20], [-half, -half, -np.inf]]), np.float32([tiny, half])]
    assert_close(model.session().run(None, model.feeds), wanted, atol=0)


def test_gemm_29_takes_any_rank():
    model, a, b = Model(29), floats(2, 5, 3), floats(4, 5)
    model.add("Gemm", model.input(a), b, floats(4), transA=1, transB=1)
    assert_close(model.session().run(None, model.feeds), [a.swapaxes(1, 2) @ b.T + floats(4)])


def test_fed_sizes_may_be_zero_or_one():
    model = Model()
    x = model.input(floats(0, 3))
    model.add("Reshape", x, model.input(ints(3, 0)), allowzero=1)
    model.add("Split", x, model.input(ints(0, 0)), outputs=2)
    model.add("Reshape", model.input(floats(3)), model.input(ints(1, 3)))
    assert [y.shape for y in model.session().run(None, model.feeds)] == [(3, 0), (0, 3), (0, 3), (1, 3)]


def test_mel_filters_and_circular_caches():
    model = Model(24)
    model.add("MelWeightMatrix", *ints(20, 256, 16000), model.input(np.float32(60)), np.float32(7600))
    cache, update = model.input(floats(2, 5, 3)), model.input(floats(2, 2, 3))
    model.add("TensorScatter", cache, update, model.input(ints(4, 11)), mode="circular")
    model.check(oracle="reference")


def test_wild_coordinates_read_nothing_outside_the_image():
    model = Model()
    x = model.input(np.ones((1, 1, 3, 3), np.float32))
    grid = model.input(np.float32([[[[1e30, 0], [-3e9, 3e9], [np.nan, np.inf]]]]))
    for padding in ("zeros", "border", "reflection"):
        model.add("GridSample", x, grid, padding_mode=padding, mode="nearest")
    assert [y.ravel().tolist() for y in model.session().run(None, model.feeds)] == [[0] * 3, [1] * 3, [1] * 3]


def test_bad_data_is_an_error_that_names_the_layer():
    model = Model(24)
    x = model.input(floats(2, 2, 4, 4))
    lengths, starts, samples = (model.input(ints(1, 0)) for _ in range(3))
    boxes = model.input(np.float32([[0, 0, 2, 2]] * 2))
    model.add("ReverseSequence", x, lengths)
    model.add("TensorScatter", x, floats(2, 2, 3, 4), starts)
    model.add("RoiAlign", x, boxes, samples)
    session = model.session()
    for name, bad, problem in (
        (lengths, ints(3, 0), "ReverseSequence.*longer"),
        (starts, ints(2, 0), "TensorScatter.*outside the cache"),
        (samples, ints(0, 2), "RoiAlign.*out of range"),
        (boxes, np.float32([[0, 0, 1e9, 1e9]] * 2), "RoiAlign.*far larger"),
    ):
        with pytest.raises(gpufsa.InputError, match=problem):
            session.run(None, model.feeds | {name: bad})


IMAGE, MATRIX = TensorInfo((1, 4, 6, 6)), TensorInfo((2, 3))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("Pad", [MATRIX, ints(1, 1)], {}, "2 pads for 2 axes"),
        ("Pad", [MATRIX, ints(0, 0, 0, 1)], {"mode": "mirror"}, "'mirror' is not one of"),
        ("Pad", [MATRIX, ints(0, -3, 0, 1)], {"mode": "edge"}, "no elements to repeat"),
        ("Resize", [IMAGE], {}, "needs scales or sizes"),
        ("Resize", [MATRIX, None, np.float32([1, 0])], {}, "must be positive"),
        ("Resize", [MATRIX, None, np.float32([1, 2]), ints(2, 6)], {}, "both scales and sizes"),
        ("ConvTranspose", [IMAGE, TensorInfo((3, 4, 2, 2))], {}, "3 input channels"),
        ("InstanceNormalization", [IMAGE, floats(3), floats(3)], {}, "4 channels"),
        ("GroupNormalization", [IMAGE, floats(4), floats(4)], {"num_groups": 3}, "3 groups"),
        ("Einsum", [MATRIX, MATRIX], {"equation": "ab,bc"}, "do not broadcast"),
        ("Einsum", [MATRIX], {"equation": "ab->ac"}, "no input"),
        ("Einsum", [MATRIX], {"equation": "abc"}, "does not name the axes"),
        ("DepthToSpace", [IMAGE], {"blocksize": 3}, "blocks of 3x3"),
        ("Gemm", [TensorInfo((1, 2)), MATRIX, MATRIX], {}, "does not broadcast"),
        ("BitCast", [MATRIX], {"to": 7}, "differ in width"),
        ("Cast", [MATRIX], {"to": 8}, "string"),
        ("DFT", [MATRIX], {}, "real or complex"),
        ("GridSample", [IMAGE, TensorInfo((1, 2, 2, 3))], {}, "does not fit"),
    ],
)
def test_refusals_give_the_cause(op, inputs, attributes, reason):
    status = gpufsa.LayerSupport().is_supported(op, inputs, **attributes)
    assert not status.ok
    assert reason in status.reason

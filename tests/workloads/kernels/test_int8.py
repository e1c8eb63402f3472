"""Products of bytes: exact sums, on the schedules of CPUs and of GPUs."""

from dataclasses import replace

import numpy as np
import pytest

from gpufsa.core.profiles.nvidia import NVIDIA
from gpufsa.opencl.device import Device
from gpufsa.opencl.discovery import open_device
from tests.harness import Model, as_gpu, launches
from tests.quantised import check_quantised, constant_bytes, raw, scales

BYTES = (np.uint8, np.int8)


def assert_all_integer(session, model, count):
    names = [kernel.name for kernel in launches(session, model.feeds)]
    assert sum(name.startswith("int8_") for name in names) == count
    assert not any(name.startswith("matmul_") for name in names)


def random_products(model, rng, count):
    """Matrix products and convolutions of any signedness, with zero points of every kind."""
    for case in range(count):
        a_type, b_type = (BYTES[i] for i in rng.integers(2, size=2))
        give = model.input if rng.integers(2) else model.constant
        a_zero = model.input(raw(rng, a_type)) if rng.integers(4) else None
        n = int(rng.choice([4, 7, 24, 70]))
        b_zero = [None, give(raw(rng, b_type)), give(raw(rng, b_type, n))][rng.integers(3)]
        if case % 2:
            m, k = int(rng.choice([1, 5, 33, 130])), int(rng.choice([3, 20, 64, 81, 800]))
            batch = [(), (2,)][rng.integers(2)]
            a, b = model.input(raw(rng, a_type, 2, m, k)), give(raw(rng, b_type, *batch, k, n))
            model.add("MatMulInteger", a, b, a_zero, b_zero)
        else:
            channels, group = int(rng.choice([3, 4, 16])), 1 + (n == 24)
            # Channels-last data, which is what convolutions hand to each other, is read in words.
            x = model.input(raw(rng, a_type, 2, 7, 6, channels * group))
            x = model.add("Transpose", x, perm=[0, 3, 1, 2])
            w = give(raw(rng, b_type, n, channels, 3, 2))
            pads, strides = rng.integers(3, size=4).tolist(), rng.integers(1, 3, size=2).tolist()
            model.add("ConvInteger", x, w, a_zero, b_zero, group=group, pads=pads, strides=strides)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 8))])
def test_sums_are_exact(device, seed):
    model = Model()
    random_products(model, np.random.default_rng(seed), 8)
    assert_all_integer(check_quantised(model, "reference", device=device), model, 8)


def test_sums_are_exact_with_vectors_of_eight():
    if open_device().target.kind != "cpu":
        pytest.skip("needs a CPU device")
    model, device = Model(), as_gpu(kind="cpu", vector_width=8)
    random_products(model, np.random.default_rng(8), 8)
    assert_all_integer(check_quantised(model, "reference", device=device), model, 8)


@pytest.mark.parametrize("family", ["int8_vnni", "int8_cpu"])
def test_constant_weights_with_vnni_and_without(family):
    real, model, rng = open_device(), Model(), np.random.default_rng(4)
    if real.target.kind != "cpu" or (family == "int8_vnni" and not real.probed.vnni):
        pytest.skip("needs such a CPU")
    for a_type, b_type, depth in [(*BYTES, 1601), (*BYTES[::-1], 1568), (np.uint8, np.uint8, 7)]:
        a, zeros = model.input(raw(rng, a_type, 29, depth)), (raw(rng, a_type), raw(rng, b_type, 37))
        model.add("MatMulInteger", a, raw(rng, b_type, depth, 37), model.input(zeros[0]), zeros[1])
    x, filters = model.input(raw(rng, np.int8, 1, 3, 9, 8)), raw(rng, np.uint8, 16, 3, 5, 5)
    model.add("ConvInteger", x, filters, raw(rng, np.int8), raw(rng, np.uint8), pads=[2] * 4)
    device = Device(real.cl, replace(real.target, avoided=("int8_vnni",) * (family == "int8_cpu")))
    session = check_quantised(model, "reference", device=device)
    assert sum(kernel.schedule.startswith(family) for kernel in launches(session, model.feeds)) == 4


def test_sums_beyond_float32_with_any_number_of_rows(device):
    model = Model()
    a = model.input(np.full((3, 2049), 255, np.uint8), ["rows", 2049])
    model.add("MatMulInteger", a, np.full((2049, 8), -127, np.int8))
    session = model.session(device=device)
    for rows in (3, 140):
        (y,) = session.run(None, {a: np.full((rows, 2049), 255, np.uint8)})
        np.testing.assert_array_equal(y, np.full((rows, 8), 255 * -127 * 2049, np.int32), strict=True)


def test_dequantise_operate_quantise_is_one_kernel_on_bytes(device):
    rng, model = np.random.default_rng(0), Model()

    def conv(x, x_scale, filters, *shape, **attributes):
        w_scale = scales(rng, filters, near=0.002)
        w = model.add("DequantizeLinear", raw(rng, np.int8, filters, *shape), w_scale, axis=0)
        bias = rng.integers(-999, 999, filters, np.int32)
        return model.add(
            "Conv", x, w, model.add("DequantizeLinear", bias, w_scale * x_scale, axis=0), **attributes
        )

    step, zero = np.float32(0.02), np.uint8(99)
    x = model.input(raw(rng, np.uint8, 2, 9, 9, 32))
    x = model.add("Transpose", model.add("DequantizeLinear", x, step, zero), perm=[0, 3, 1, 2])
    y = model.add("Add", conv(x, step, 32, 32, 3, 3, pads=[1, 1, 1, 1]), x)
    model.add("QuantizeLinear", model.add("Relu", y), np.float32(0.07), np.int8(-128))
    session = check_quantised(model, device=device)
    (kernel,) = launches(session, model.feeds)
    assert kernel.name.startswith("int8_")
    # The filters, and one table of their sums, scales and biases.
    assert kernel.header.count("// weights") == 2
    assert constant_bytes(session) < 0.32 * 4 * 32 * 32 * 9


def test_scales_that_vary_in_the_sum_stay_in_floats_and_weights_stay_bytes(device):
    rng, model = np.random.default_rng(0), Model()
    a = model.add("DequantizeLinear", model.input(raw(rng, np.int8, 5, 64)), scales(rng), np.int8(3))
    # Two products of one input, which would be merged if their weights were floats.
    weights = [
        model.add("DequantizeLinear", raw(rng, np.int8, 64, 48), scales(rng, 64), axis=0) for _ in "ab"
    ]
    model.add("Softmax", model.add("Concat", *(model.add("MatMul", a, w) for w in weights), axis=0))
    assert constant_bytes(check_quantised(model, device=device)) < 0.3 * 4 * 64 * 96


@pytest.mark.long
@pytest.mark.parametrize("tile", NVIDIA.tiling.int8_tiles)
def test_every_gpu_tile(tile, monkeypatch):
    profile = as_gpu().target.profile
    only = replace(profile, tiling=replace(profile.tiling, int8_tiles=(tile,)))
    monkeypatch.setitem(vars(as_gpu().probed), "profile", only)
    model = Model()
    random_products(model, np.random.default_rng(tile), 2)
    assert_all_integer(check_quantised(model, "reference", device=as_gpu()), model, 2)


def test_every_size_may_be_dynamic_and_each_row_may_have_a_zero_point(device):
    rng, model = np.random.default_rng(0), Model()
    shapes = [["m", "k"], ["k", "n"], ["m"], ["n"]]
    model.add("MatMulInteger", *(model.input(np.uint8(0), shape) for shape in shapes))
    session = model.session(device=device)
    for sizes in ({"m": 9, "k": 32, "n": 16}, {"m": 3, "k": 601, "n": 21}):
        a, b, a_zero, b_zero = arrays = [raw(rng, np.uint8, *map(sizes.get, shape)) for shape in shapes]
        (y,) = session.run(None, dict(zip(model.feeds, arrays, strict=True)))
        np.testing.assert_array_equal(y, (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero))


@pytest.mark.parametrize("options", [{}, pytest.param({"fusion": False}, marks=pytest.mark.long)])
def test_attention_on_dequantised_heads(device, options):
    rng, model = np.random.default_rng(0), Model()

    def heads(order):
        x = model.add(
            "DequantizeLinear", model.input(raw(rng, np.uint8, 2, 7, 32)), scales(rng), np.uint8(131)
        )
        return model.add("Transpose", model.add("Reshape", x, np.int64([2, 7, 2, 16])), perm=order)

    scores = model.add("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    model.add("MatMul", model.add("Softmax", scores), heads([0, 2, 1, 3]))
    model.add("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    model.check(device=device, atol=1e-4, **options)

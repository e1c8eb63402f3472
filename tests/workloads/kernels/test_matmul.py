"""Every schedule of convolutions and matrix products, at sizes that no tile divides."""

import numpy as np
import pytest

from gpufsa.opencl.discovery import open_device
from tests.harness import Model, as_gpu, check_every_schedule, floats, launches, launches_of

TOLERANCES = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 2e-2}


def awkward():
    model = Model()
    x = model.add(
        "Conv", model.input(floats(2, 3, 19, 17)), floats(40, 3, 3, 3), floats(40), pads=[1, 0, 1, 2]
    )
    y = model.add("Conv", model.add("Relu", x), floats(40, 40, 3, 3) / 19, pads=[1] * 4)
    y = model.add("Conv", model.add("Add", x, y), floats(70, 40, 1, 1), strides=[2, 1])
    model.add("Conv", y, floats(10, 35, 2, 1), group=2)
    model.add("MatMul", model.input(floats(2, 37, 300)), model.input(floats(2, 300, 21)))
    model.add("Gemm", model.input(floats(72, 20)), model.input(floats(33, 72)), transA=1, transB=1)
    return model


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_devices_own_schedules(precision):
    # On a CPU the narrow precisions have no schedules of their own.
    ranks = slice(None) if precision == "fp32" else slice(1 if open_device().target.kind == "cpu" else 28)
    assert check_every_schedule(awkward(), precision=precision, tolerance=TOLERANCES[precision], ranks=ranks)


@pytest.mark.parametrize(
    "ranks", [slice(0, None, 6), pytest.param(slice(None), marks=pytest.mark.long)], ids=str
)
def test_portable_gpu_schedules(ranks):
    templates = check_every_schedule(awkward(), device=as_gpu(), ranks=ranks)
    assert {"matmul_gpu", "matmul_direct"} <= templates


def down_to_few_channels():
    model = Model()
    x = model.add("Conv", model.input(floats(2, 3, 9, 11), ["n", 3, "h", 11]), floats(32, 3, 1, 1))
    for channels in (1, 3):
        y = model.add("Conv", x, floats(channels, 32, 3, 3) / 17, floats(channels), pads=[1] * 4)
        model.add("Tanh", model.add("Mul", y, floats(channels, 1, 1)))
    model.add("Conv", model.input(floats(1, 5, 141)), model.input(floats(1, 5, 7)))
    return model


@pytest.mark.parametrize("precision", TOLERANCES)
def test_convolutions_down_to_few_channels_are_products(device, precision):
    ranks = slice(0, None, 6) if precision == "fp32" else slice(1)
    options = {"device": device, "precision": precision, "tolerance": TOLERANCES[precision], "ranks": ranks}
    assert not {"reduction", "elementwise"} & check_every_schedule(down_to_few_channels(), **options)


def test_integer_convolutions_down_to_few_channels(device):
    model, random = Model(), np.random.default_rng(0)
    x = model.input(random.integers(0, 256, (1, 8, 12, 13), np.uint8))
    for channels in (1, 2):
        weights = random.integers(0, 256, (channels, 8, 3, 3), np.uint8)
        model.add("ConvInteger", x, weights, np.uint8(7), np.uint8(130), pads=[1] * 4)
    model.check(device=device)


def test_shared_local_memory_is_not_used():
    model = awkward()
    kernels = launches(
        model.check(device=as_gpu(name="a GPU", dedicated_local=False), atol=1e-3), model.feeds
    )
    assert {kernel.template for kernel in kernels if "matmul" in kernel.template} == {"matmul_direct"}


def test_fp16_halves_the_memory_but_not_a_masks_range():
    model = Model()
    x, mask = (
        model.input(floats(64, 64)),
        model.add("Mul", model.input(np.ones(64, np.float32)), np.float32(-1e30)),
    )
    hidden = model.add("Relu", model.add("MatMul", x, floats(64, 64, seed=1) / 8))
    model.add("Max", model.add("MatMul", hidden, floats(64, 64, seed=2) / 8), mask)
    model.add("Add", x, mask)
    sessions = [model.check(), model.check(precision="fp16", rtol=2e-2, atol=2e-2)]
    wide, narrow = (max(slot.size for slot in s._factory.workspace.slots) for s in sessions)
    assert (wide, narrow) == (64 * 64 * 4, 64 * 64 * 2)


def test_siblings_are_one_product_unless_one_is_an_output(device):
    def siblings(keep):
        model = Model()
        x = model.input(floats(2, 9, 24), ["n", 9, 24])
        q, k, v = (
            model.add("Add", model.add("MatMul", x, floats(24, n, seed=i)), floats(n, seed=i))
            for i, n in enumerate((16, 16, 5))
        )
        if keep:
            model.output(k)
        for part in (q, k, v):
            model.add("Softmax", part)
        kernels = launches(model.check(device=device, atol=1e-4), model.feeds)
        return sum(kernel.name.startswith("matmul") for kernel in kernels)

    assert (siblings(keep=False), siblings(keep=True)) == (1, 2)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("columns", [192, 37])
def test_weights_pack_from_any_order_with_padding_or_without(device, precision, columns):
    model = Model()
    x, image = model.input(floats(9, 128)), model.input(floats(1, 16, 5, 6))
    model.add("Gemm", x, floats(128, columns))
    model.add("Gemm", model.add("Neg", x), floats(columns, 128), transB=1)
    model.add("MatMul", model.add("Abs", x), model.add("Transpose", floats(2, columns, 128), perm=[0, 2, 1]))
    model.add("Conv", image, floats(columns, 16, 2, 4))
    options = {"device": device, "precision": precision, "tolerance": TOLERANCES[precision]}
    assert check_every_schedule(model, ranks=slice(1), **options)


def test_cpu_products_of_one_tile_share_their_inner_loop():
    model = Model()
    for columns in (64, 128, 192):
        model.add("MatMul", model.input(floats(12, 600)), floats(600, columns))
    session = model.check(device=as_gpu(kind="cpu", vector_width=8, compute_units=1), atol=1e-3)
    kernels = [kernel for launch in launches_of(session) for kernel in launch.kernels]
    assert len({kernel.name for kernel in kernels}) == 3
    assert len({name for launch in launches_of(session) for name in launch.helpers if "shared" in name}) == 1

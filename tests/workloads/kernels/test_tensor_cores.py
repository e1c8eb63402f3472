"""The families for NVIDIA's GPUs. Without one, their kernels are only planned and written."""

import dataclasses
import random

import numpy as np
import pytest

from gpufsa.backend.onnx.loader import load
from gpufsa.core.errors import BuildError
from gpufsa.core.target import Target
from gpufsa.layer_support.analysis import Analysis
from gpufsa.opencl import hopper
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.kernels.families import FAMILIES
from gpufsa.workloads.kernels.family import Candidate
from gpufsa.workloads.options import Options
from gpufsa.workloads.planning.emit import listings_with_helpers
from gpufsa.workloads.planning.plan import make_plan
from tests.harness import Model, floats, launches
from tests.quantised import raw

HOPPER = Target("NVIDIA H100", compute_units=132, max_work_group=1024, ptx=90, warp_groups=True)
OWN = [f for f in FAMILIES if "mma" in f.name or f.name.endswith("_warps")]


def stored(model, *shape, seed=0):
    """An intermediate, which fp16 keeps as halves if a product reads it."""
    return model.add("Tanh", model.input(floats(*shape, seed=seed)))


def products():
    model = Model()
    image = model.add("Transpose", stored(model, 2, 13, 15, 64), perm=[0, 3, 1, 2])
    for channels in (4, 8, 16):
        model.add("Conv", image, floats(64, channels, 3, 3), floats(64), group=64 // channels, pads=[1] * 4)
    y = model.add("Conv", image, floats(200, 64, 3, 3) / 24, floats(200), pads=[1] * 4)
    model.add("Gelu", model.add("Add", y, model.input(floats(2, 200, 13, 15))))
    model.add("Conv", model.input(floats(2, 3, 33, 31)), floats(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4)
    x = stored(model, 203, 1000)
    ends = (model.add("Slice", x, np.array([a]), np.array([b])) for a, b in ((70, 203), (0, 70)))
    model.add("MatMul", model.add("Concat", *ends, axis=0), floats(1000, 100))
    model.add("MatMul", stored(model, 3, 37, 72), stored(model, 3, 72, 300))
    return model


def bytes_():
    model, rng = Model(), np.random.default_rng(0)
    for a, b in ((np.uint8, np.int8), (np.int8, np.uint8)):
        image = model.add("Transpose", model.input(raw(rng, a, 2, 9, 11, 48)), perm=[0, 3, 1, 2])
        model.add("ConvInteger", image, raw(rng, b, 70, 48, 3, 3), raw(rng, a), raw(rng, b), pads=[1] * 4)
        left, right = model.input(raw(rng, a, 150, 208)), model.input(raw(rng, b, 40, 208))
        model.add("MatMulInteger", left, model.add("Transpose", right), model.input(raw(rng, a)), raw(rng, b))
    model.add(
        "MatMulInteger", model.input(raw(rng, np.uint8, 49, 2400)), raw(rng, np.int8, 2400, 70), np.uint8(9)
    )
    return model


def attention():
    model = Model(23)
    for size, queries, keys in ((32, 49, 49), (64, 200, 333), (80, 70, 130), (128, 130, 130), (64, 1, 700)):
        shapes = (2, 4, queries, size), (2, 2, keys, size), (2, 2, keys, size)
        parts = (stored(model, *shape, seed=seed) for seed, shape in enumerate(shapes))
        model.add("Attention", *parts, is_causal=int(queries == keys))
    for heads, size in ((3, 128), (4, 96), (7, 256)):
        shapes = (1, 2 * heads, 1, size), (1, 2, 300, size), (1, 2, 300, size)
        model.add("Attention", *(stored(model, *shape, seed=seed) for seed, shape in enumerate(shapes)))
    return model


# Each model with its oracle, and the relative error that it may have in fp16.
MODELS = {products: ("onnxruntime", 3e-3), bytes_: ("reference", 0), attention: ("onnxruntime", 3e-3)}


def drawing(seed, drawn):
    """A chooser that takes any schedule of NVIDIA's own families."""
    rng = random.Random(seed)

    def draw(work, offered):
        spaces = {f: list(space) for f in OWN if f.kind == work.kind and (space := f.space(work))}
        if not spaces:
            return 0
        family = min(spaces, key=lambda f: (drawn.count(f), rng.random()))
        drawn.append(family)
        return Candidate(family, rng.choice(spaces[family]))

    return draw


def plan_for_hopper(model, precision="fp16", chooser=None):
    graph, analysis = load(model.proto()).graph, Analysis(HOPPER)
    analysis.graph(graph)
    return make_plan(analysis.stored(graph), HOPPER, Options(precision, chooser=chooser))


def sources_for_hopper(seed, drawn):
    plans = (plan_for_hopper(build(), chooser=drawing(seed, drawn)) for build in MODELS)
    return {name: text for plan in plans for name, text in listings_with_helpers(plan).items()}


def test_every_family_is_written_and_only_those_of_teams_need_hoppers_compiler():
    drawn = []
    sources = sources_for_hopper(0, drawn)
    assert set(drawn) == set(OWN)
    assert all(hopper.is_needed(text) == ("wgmma" in name) for name, text in sources.items())


def test_groups_are_merged_only_where_precision_is_given_up():
    def merged(precision):
        return sum(
            c.family.name == "matmul_mma_groups"
            for c in plan_for_hopper(products(), precision).kernels.values()
        )

    assert [merged(precision) for precision in ("fp32", "tf32", "fp16")] == [0, 3, 3]


def test_bytes_are_sliced_along_the_depth_unless_their_sums_are_needed():
    kernels = [k for k in plan_for_hopper(bytes_()).kernels if k.template == "int8_mma"]
    assert [k.schedule.slices > 1 for k in kernels] == [not (k.row_sums or k.column_sums) for k in kernels]
    assert any(k.schedule.slices > 1 for k in kernels)


def test_up_to_four_heads_read_their_keys_once_if_they_fit():
    kernels = [k for k in plan_for_hopper(attention()).kernels if k.template == "attention_few_warps"]
    assert {k.sharing: k.blocks for k in kernels} == {2: 1, 3: 1, 4: 1, 7: 4}


def test_a_missing_compiler_library_is_a_refusal():
    with pytest.raises(BuildError, match="libmissing"):
        hopper.ptx(hopper.PROBE, ["-cl-std=CL1.2"], library="libmissing.so")


@pytest.mark.parametrize("seed", [None, *range(4)])
@pytest.mark.parametrize("build", MODELS)
def test_the_default_schedules_and_random_ones_are_right(build, seed):
    if open_device().probed.ptx < 80:
        pytest.skip("needs tensor cores")
    model, (oracle, tolerance) = build(), MODELS[build]
    session = model.session(precision="fp16", chains=False)
    if seed is not None:
        session.factory.options = dataclasses.replace(session.factory.options, chooser=drawing(seed, []))
    for ours, theirs in zip(session.run(None, model.feeds), model.expected(oracle=oracle), strict=True):
        assert np.linalg.norm(ours - theirs.astype(float)) <= tolerance * np.linalg.norm(theirs.astype(float))
    assert any("mma" in kernel.template for kernel in launches(session, model.feeds))

"""Kernels that differ only in their tensors share one text. Any other difference must keep them apart."""

import numpy as np
import onnx.compose
import pytest

from gpufsa import InputError
from gpufsa.workloads.kernels.chains.chain import Chain
from gpufsa.workloads.kernels.codegen.writer import KernelWriter
from tests.decoders import FORMS, Decoder, Stepper
from tests.graphs import RandomGraph
from tests.harness import Model, assert_close, floats, launches


@pytest.fixture
def renderings(monkeypatch):
    """The templates that have been rendered, but for those of chains."""
    templates, render = [], KernelWriter.render

    def counted(self, **values):
        if not isinstance(self.kernel, Chain):
            templates.append(self.kernel.template)
        return render(self, **values)

    monkeypatch.setattr(KernelWriter, "render", counted)
    return templates


@pytest.mark.parametrize("form", FORMS)
def test_more_layers_take_no_more_rendering(form, device, renderings):
    counts = []
    for layers in (3, 6):
        renderings.clear()
        model = Decoder(form, layers)
        stream, oracle = model.session(device=device).stream(), Stepper(model)
        for feeds in model.steps(5, 1):
            assert_close(stream.run(None, feeds), oracle.run(feeds), 1e-3, 1e-3)
        counts.append(len(renderings))
    assert 0 < counts[0] == counts[1]


def test_a_twin_reports_its_own_layer(device, renderings):
    model = Model()
    for seed in range(3):
        model.add("Gather", floats(9, 8, seed=seed), model.input(np.int64([seed, 8])))
    session = model.check(device=device)
    assert len(renderings) == 1
    for position in range(3):
        with pytest.raises(InputError, match=f"Gather{position}"):
            session.run(None, model.feeds | {f"x{position}": np.int64([0, 9])})


def test_near_twins_keep_their_own_results(device):
    model = Model()
    a, b = (model.input(floats(8, 8, seed=seed)) for seed in range(2))
    for x, y in ((a, b), (b, a), (a, a)):
        model.add("Sub", x, model.add("Transpose", y))
        model.add("Sub", model.add("Transpose", x), y)
    for number in np.float32([0.0, -0.0, 2, 3]):
        model.add("Reciprocal", model.add("Mul", a, number))
    for start in range(3):
        model.add("Slice", b, np.int64([start]), np.int64([start + 4]))
    for operand in (floats(8), floats(8, 1), model.input(floats(8)), model.input(floats(8, 1))):
        model.add("Max", a, operand)
    model.check(device=device)


def test_zero_points_that_are_zero_in_one_layer_only(device):
    model, random = Model(), np.random.default_rng(0)
    for zero_points in (np.zeros(16), np.arange(16), np.zeros(16), -np.arange(16)):
        x = model.input(random.integers(-128, 128, (12, 32), np.int8))
        model.add(
            "MatMulInteger", x, random.integers(-128, 128, (32, 16), np.int8), None, np.int8(zero_points)
        )
    model.check(device=device)


class Doubled(RandomGraph):
    """A random graph beside a copy of it whose weights and feeds of floats are halved."""

    def __init__(self, seed):
        super().__init__(seed, layers=12)
        for feeds in (self.feeds, *self.more_feeds):
            feeds |= {f"twin/{name}": _halved(data) for name, data in feeds.items()}

    def proto(self):
        model = super().proto()
        twin = onnx.compose.add_prefix_graph(model.graph, "twin/")
        for tensor in twin.initializer:
            if len(tensor.dims) > 1:
                halved = _halved(onnx.numpy_helper.to_array(tensor))
                tensor.CopyFrom(onnx.numpy_helper.from_array(halved, tensor.name))
        model.graph.MergeFrom(twin)
        return model


def _halved(data):
    return np.asarray(data / 2) if data.dtype == np.float32 else data


@pytest.mark.parametrize("seed", range(4))
def test_doubled_random_graphs(seed, device, renderings):
    model = Doubled(seed)
    session = model.check(model.more_feeds[0], device=device, rtol=1e-3, atol=1e-3)
    assert len(renderings) < len(launches(session, model.feeds))

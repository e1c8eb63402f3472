"""Random layers, fused and unfused, against an oracle."""

import pytest

from tests import random_layers as layers

# The kinds of fault that inference backends are prone to, and how many layers each gets in one model.
FAULTS = {
    layers.conv: 4,
    layers.conv_transpose: 4,
    layers.pooling: 4,
    layers.broadcasting: 3,
    layers.empty_tensors: 3,
    layers.negative_axes: 3,
    layers.slices: 5,
    layers.resize: 4,
    layers.opset_9: 2,
    layers.large_integers: 2,
    layers.integer_division: 2,
    layers.half_norms: 3,
    layers.large_activations: 2,
    layers.wide_concat: 1,
}
OTHERS = {
    layers.resize_filters: 2,
    layers.pad: 4,
    layers.cropping: 3,
    layers.norms: 5,
    layers.einsum: 5,
    layers.grid_sample: 3,
    layers.regions: 3,
    layers.deform_conv: 1,
    layers.fourier: 3,
    layers.rearranging: 9,
}


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


def check(kind, seed, **options):
    draw = layers.Draw(seed, kind.opset)
    for _ in range((FAULTS | OTHERS)[kind]):
        kind(draw)
    draw.model.check(**kind.options, **options)


@each(FAULTS | OTHERS)
def test_fused(kind):
    check(kind, 0)


@each(FAULTS)
def test_unfused(kind):
    check(kind, 0, fusion=False)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
@each(FAULTS | OTHERS)
def test_more_layers_on_both_kinds_of_device(kind, seed, device):
    check(kind, seed, device=device)
    check(kind, seed, device=device, fusion=False)

import numpy as np
import onnx
import pytest

from gpufsa.layer_support.operators.gguf import FORMATS
from tests.harness import Model

needs_new_onnx = pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the oracle lacks it")


def packed(codes, radix, size, word):
    """One row, by Python's own long integers."""
    width, bits = (radix**size - 1).bit_length(), 8 * word().itemsize
    stream = sum(int(code) * radix ** (i % size) << i // size * width for i, code in enumerate(codes))
    words = -(-(-(-len(codes) // size) * width) // bits)
    return np.array([stream >> w * bits & 2**bits - 1 for w in range(words)], word)


def test_pack_and_unpack():
    rng, model, expected = np.random.default_rng(0), Model(), []
    cases = [(8, 1, np.uint8), (32, 1, np.uint32), (3, 5, np.uint32), (255, 7, np.uint8), (6, 12, np.uint32)]
    for radix, size, word in cases:
        codes = rng.integers(radix, size=(37, 2), dtype=np.uint8)
        words = np.stack([packed(column, radix, size, word) for column in codes.T], 1)
        form = {"bits": radix.bit_length() - 1} if size == 1 else {"radix": radix, "group_size": size}
        model.add("Pack", model.input(codes), axis=0, output_type=2 if word is np.uint8 else 12, **form)
        model.add("Unpack", model.input(words), np.int64(37), axis=0, **form)
        expected += [words, codes]
    for actual, wanted in zip(model.session().run(None, model.feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@needs_new_onnx
@pytest.mark.parametrize(
    "formats", [["gguf:q4_0", "gguf:q4_k", "gguf:iq2_xs"], pytest.param(FORMATS, marks=pytest.mark.long)]
)
def test_block_formats_on_random_bytes(formats):
    rng, model = np.random.default_rng(0), Model(opset=29)
    for name in formats:
        elements, nbytes, _ = FORMATS[name]
        data = model.input(rng.integers(256, size=6 * nbytes, dtype=np.uint8))
        model.add("DequantizePacked", data, format=name, shape=[3, 2 * elements])
    with np.errstate(all="ignore"):
        model.check(oracle="reference", rtol=1e-5, atol=1e-30)

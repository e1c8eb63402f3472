import functools

import numpy as np
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats


def contributed():
    model = Model(opset=17)
    return model, functools.partial(model.add, domain="com.microsoft")


def without(model, *positions):
    """Leave out some optional outputs of the last node."""
    for position in positions:
        model.nodes[-1].output[position] = ""


def check(model):
    proto = model.proto

    def named_only():
        result = proto()
        kept = [output for output in result.graph.output if output.name]
        del result.graph.output[:]
        result.graph.output.extend(kept)
        return result

    model.proto = named_only
    model.check(atol=1e-4)


def test_activations_and_norms():
    model, add = contributed()
    x, skip = model.input(floats(2, 3, 8) * 3), model.input(floats(1, 3, 8))
    gamma, beta, bias = (floats(8, seed=seed) for seed in range(3))
    add("Gelu", x)
    add("BiasGelu", x, bias)
    add("FastGelu", x, bias)
    add("QuickGelu", x, alpha=1.3)
    add("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=4, epsilon=0.01)
    without(model, 1, 2)
    add("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=4, epsilon=0.01)
    without(model, 1, 2)
    model.add("SimplifiedLayerNormalization", x, floats(3, 8), axis=1, epsilon=0.01)
    ids = [
        model.input(np.int32(rows)) for rows in ([[5, 0, 2], [1, 1, 6]], [[1, 1, 1], [1, 0, 0]], [[3, 0, 1]])
    ]
    words, places, segments = floats(7, 8), floats(4, 8), floats(2, 8)
    add("EmbedLayerNormalization", *ids[:2], words, places, segments, gamma, beta, ids[1], outputs=3)
    add("EmbedLayerNormalization", ids[0], None, words, places, None, gamma, beta, None, ids[2], outputs=2)
    check(model)


def test_fused_matmul():
    model, add = contributed()
    a, b = model.input(floats(3, 2, 5, 4)), model.input(floats(2, 5, 6, 4))
    add("FusedMatMul", a, b, transBatchA=1, transB=1, alpha=0.5)
    add("FusedMatMul", b, model.input(floats(6, 2, 5, 3)), transA=1, transBatchB=1)
    add("FusedMatMul", model.input(floats(4)), a, transA=1, transB=1)
    check(model)


MASKS = [np.int32([5, 2]), np.int32([5, 4, 1, 2]), np.int32([[1, 1, 0, 1, 1], [1, 0, 0, 0, 0]])]


def test_attention():
    model, add = contributed()
    x, weights, bias = model.input(floats(2, 5, 8)), floats(8, 24) / 3, floats(24)
    for mask in (*MASKS, np.int32(floats(2, 5, 5) > 0) | np.eye(5, dtype=np.int32)):
        add("Attention", x, weights, bias, model.input(mask), num_heads=2)
    extra, past = model.input(floats(1, 2, 5, 5)), model.input(floats(2, 2, 2, 3, 4))
    add("Attention", x, weights, bias, None, None, extra, num_heads=2, qkv_hidden_sizes=[4, 4, 16], scale=0.7)
    add("Attention", x, weights, bias, None, past, num_heads=2, unidirectional=1, outputs=2)
    check(model)


def test_multi_head_attention():
    model, add = contributed()
    q, k, v = (model.input(floats(2, n, 8, seed=seed)) for seed, n in enumerate((3, 5, 5)))
    past = [model.input(floats(2, 2, 4, 4, seed=seed)) for seed in (0, 1)]
    extra = model.input(floats(2, 1, 3, 5))
    add("MultiHeadAttention", q, k, v, floats(24), model.input(MASKS[2]), extra, num_heads=2)
    add("MultiHeadAttention", q, *past, floats(24), num_heads=2, scale=0.2)
    add("MultiHeadAttention", v, k, v, None, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    check(model)


def test_packed_inputs_of_multi_head_attention():
    """onnxruntime's CPU provider takes only the unpacked form, so that is the oracle."""
    q, k, v = (floats(2, 5, 2, 4, seed=seed) for seed in range(3))
    plain, add = contributed()
    add("MultiHeadAttention", *(plain.input(x.reshape(2, 5, 8)) for x in (q, k, v)), num_heads=2)
    model, add = contributed()
    add("MultiHeadAttention", model.input(np.stack([q, k, v], 3)), num_heads=2)
    add("MultiHeadAttention", model.input(q.reshape(2, 5, 8)), model.input(np.stack([k, v], 3)), num_heads=2)
    assert_close(model.session().run(None, model.feeds), plain.expected() * 2)


def test_what_is_not_handled_is_refused():
    model, add = contributed()
    add("Attention", model.input(floats(2, 5, 8)), floats(8, 24), num_heads=2, do_rotary=1)
    with pytest.raises(gpufsa.UnsupportedError, match="do_rotary"):
        model.session()

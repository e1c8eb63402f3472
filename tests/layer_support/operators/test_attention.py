import numpy as np
import onnx
import pytest

import gpufsa
from tests.harness import Model, assert_close, floats


def random_attention(model, rng):
    """One Attention node with a random choice of its features."""
    batch, kv_heads, group, queries, fresh = (int(n) for n in rng.integers(1, (3, 3, 3, 7, 9)))
    packed, cache = rng.random() < 0.5, rng.choice(["none", "past", "lengths"])
    past = int(rng.integers(0, 4)) if cache == "past" else 0
    attributes = {"is_causal": int(rng.integers(2)), "softcap": float(rng.choice([0, 2]))}
    attributes["qk_matmul_output_mode"] = int(rng.integers(1, 4))
    attributes["left_window_size"] = int(rng.integers(-1, 3))
    if packed:
        attributes |= {"q_num_heads": kv_heads * group, "kv_num_heads": kv_heads, "scale": 0.3}

    def heads(count, length, size, flat=packed):
        shape = (batch, length, count * size) if flat else (batch, count, length, size)
        return model.input(rng.standard_normal(shape, np.float32))

    inputs = [heads(kv_heads * group, queries, 8), heads(kv_heads, fresh, 8), heads(kv_heads, fresh, 6)]
    seen = rng.random((batch, 1, queries, max(past + fresh - rng.integers(2), 1))[rng.integers(3) :]) < 0.6
    masks = [None, seen, np.where(seen, rng.random(seen.shape), -np.inf).astype(np.float32)]
    mask = masks[rng.integers(3)]
    inputs.append(None if mask is None else model.input(mask))
    if cache == "past":
        inputs += [heads(kv_heads, past, 8, flat=False), heads(kv_heads, past, 6, flat=False)]
    if cache == "lengths":
        inputs += [None, None, model.input(rng.integers(0, fresh + 1, batch))]
    model.add("Attention", *inputs, outputs=int(rng.choice([1, 4])), **attributes)


@pytest.mark.skipif(onnx.defs.get_schema("Attention").since_version < 25, reason="the oracle has no windows")
@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.long) for s in range(1, 6))])
def test_random_attention(seed):
    model, rng = Model(opset=25), np.random.default_rng(seed)
    for _ in range(6):
        random_attention(model, rng)
    model.check(oracle="reference")


@pytest.mark.parametrize("fusion", [True, False])
def test_rows_that_start_with_a_long_masked_run(device, fusion):
    """As one operator, and as exporters spell it out. Scores are far below any finite start of a max."""
    rng = np.random.default_rng(0)
    q, k, v = floats(1, 2, 5, 16), floats(1, 2, 300, 16), floats(1, 2, 300, 16, seed=1)
    first = np.array([0, 299, *rng.integers(64, 299, 3)])[:, None]
    bias = np.where(np.arange(300) >= first, -200, -np.inf).astype(np.float32)
    model = Model(opset=23)
    names = [model.input(x) for x in (q, k, v)]
    model.add("Attention", *names, model.input(bias), scale=1.0)
    scores = model.add("MatMul", names[0], model.add("Transpose", names[1], perm=[0, 1, 3, 2]))
    masked = model.add("Where", model.input(np.isinf(bias)), np.float32(-np.inf), scores)
    model.add("MatMul", model.add("Softmax", masked), names[2])
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3) + bias)
    expected = (weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)
    results = model.session(device=device, fusion=fusion).run(None, model.feeds)
    assert_close(results, [expected, expected], atol=1e-4)


def test_float16_scores_may_exceed_its_range():
    q = np.full((1, 1, 2, 16), 200, np.float16)
    v = floats(1, 1, 2, 16, dtype=np.float16)
    model = Model(opset=23)
    model.add("Attention", model.input(q), model.input(q), model.input(v))
    expected = np.broadcast_to(v.mean(2, keepdims=True), v.shape)
    assert_close(model.session().run(None, model.feeds), [expected], 1e-2, 1e-2)


def test_a_mask_may_not_enlarge_the_scores():
    model = Model(opset=23)
    x = model.input(floats(1, 2, 3, 4))
    model.add("Attention", x, x, x, model.input(floats(5, 2, 3, 3)))
    with pytest.raises(gpufsa.ModelError, match="does not broadcast to the scores"):
        model.session()


def test_rotary_embedding():
    model = Model(opset=23)
    positions = model.input(np.array([[4, 0, 9], [1, 2, 3]]), ["batch", "length"])
    heads = model.input(floats(2, 4, 3, 8), ["batch", 4, "length", 8])
    packed = model.input(floats(2, 3, 32), ["batch", "length", 32])
    for interleaved in (0, 1):
        tables = floats(10, 4), floats(10, 4, seed=1)
        model.add("RotaryEmbedding", heads, *tables, positions, interleaved=interleaved)
        angles = [model.input(floats(2, 3, 2, seed=seed)) for seed in (0, 1)]
        model.add(
            "RotaryEmbedding", packed, *angles, interleaved=interleaved, num_heads=4, rotary_embedding_dim=4
        )
    model.check(oracle="reference")

"""Attention and rotary position embeddings, on tensors laid out as (batch, heads, length, size)."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require, same
from gpufsa.core.tensor import Map, Tensor, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.operators.gathers import gather
from gpufsa.layer_support.operators.normalisation import softmax
from gpufsa.layer_support.operators.products import matmul
from gpufsa.layer_support.operators.views import concat
from gpufsa.layer_support.registry import FLOATS, operator
from gpufsa.layer_support.tools import astype, equal, one_of, permuted, reduced, reshaped, tanh, widened


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, length, heads * size) as (batch, heads, length, size)."""
    require(x.rank == 3 and heads > 0, f"{x.info} cannot be split into {heads} heads")
    batch, length, hidden = x.shape
    require(hidden % heads == 0, f"{heads} heads do not divide the hidden size {hidden}")
    return permuted(reshaped(x, (batch, length, heads, hidden // heads)), (0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return reshaped(permuted(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _shared(x: Tensor, heads: Size) -> Tensor:
    """Keys or values, with each head repeated for the query heads that share it."""
    require(heads % x.shape[1] == 0, f"{x.shape[1]} key heads do not divide {heads} query heads")
    group = heads // x.shape[1]
    if same(group, 1):
        return x
    return Map((x.shape[0], heads, *x.shape[2:]), lambda i: x[i[0], i[1] // group, i[2], i[3]])


def scores_of(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """Scaled products of queries and keys, in float32 at least: they overflow float16."""
    keys = permuted(_shared(key, query.shape[1]), (0, 1, 3, 2))
    products = matmul(widened(query), widened(keys))
    scaled: Tensor = products * (1 / math.sqrt(int(query.shape[3]) or 1) if scale is None else scale)
    return scaled


def mixed(weights: Tensor, value: Tensor) -> Tensor:
    """Each query's weighted sum of the values."""
    return matmul(weights, astype(_shared(value, weights.shape[1]), weights.dtype))


def biased(scores: Tensor, bias: Tensor) -> Tensor:
    problem = f"the mask {bias.info} does not broadcast to the scores {scores.info}"
    require(bias.rank <= 4, problem)
    for have, need in zip(reversed(bias.shape), reversed(scores.shape), strict=False):
        require(same(have, 1) or have == need, problem)
    total: Tensor = scores + astype(bias, scores.dtype)
    return total


def bias_where(shape: Shape, allowed: Callable[[Shape], object], blocked: float = -math.inf) -> Tensor:
    """Zero where a query may see a key, else `blocked`."""
    return Map(shape, lambda i: expr.where(allowed(i), 0.0, blocked))


def _mask_bias(mask: Tensor, keys: Size) -> Tensor:
    """A mask as numbers to add. Keys beyond its end are hidden."""
    require(mask.rank > 0 and mask.shape[-1] <= keys, f"the mask {mask.info} does not fit {keys} keys")
    if mask.dtype is DataType.BOOL:
        mask = bias_where(mask.shape, mask.__getitem__)
    mask = widened(mask) if mask.dtype.is_float else astype(mask, DataType.F32)
    if mask.shape[-1] == keys:
        return mask
    return Map((*mask.shape[:-1], keys), lambda i: expr.select(i[-1] < mask.shape[-1], mask[i], -math.inf))


def _window_bias(shape: Shape, past: Size, lengths: Tensor | None, left: int, right: int) -> Tensor:
    """Hides the keys that are padding, or too far before or after a query. -1 is no limit."""
    batch, _, queries, keys = shape

    def allowed(i: Shape) -> Expr:
        count = None if lengths is None else expr.cast(lengths[i[0]], DataType.S64)
        ahead = i[3] - i[2] - past if count is None else (i[3] - i[2] + queries) - count
        return expr.all_of(
            count is None or count > i[3], left < 0 or ahead >= -left, right < 0 or ahead <= right
        )

    return bias_where((1 if lengths is None else batch, 1, queries, keys), allowed)


@operator("Attention", since=23, types=FLOATS)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    packed = query.rank == 3
    if packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    require(query.rank == key.rank == value.rank == 4, "query, key and value must all have rank 3 or 4")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(past_key is None or lengths is None, "nonpad_kv_seqlen cannot be combined with past_key")
    require(min(left_window_size, right_window_size) >= -1, "a window size is below -1")
    require(lengths is None or lengths.size == query.shape[0], "nonpad_kv_seqlen does not fit the batch")
    if past_key is not None and past_value is not None:
        key, value = concat(past_key, key, axis=2), concat(past_value, value, axis=2)

    raw = scores_of(query, key, scale)
    scores = capped = softcap * tanh(raw / softcap) if softcap > 0 else raw
    bias = None if mask is None else astype(_mask_bias(mask, key.shape[2]), raw.dtype)
    right = 0 if is_causal else right_window_size
    if lengths is not None or max(left_window_size, right) >= 0:
        past = 0 if past_key is None else past_key.shape[2]
        window = astype(_window_bias(raw.shape, past, lengths, left_window_size, right), raw.dtype)
        bias = window if bias is None else bias + window
    if bias is not None:
        scores = biased(capped, bias)
    precision = raw.dtype if softmax_precision is None else DataType.from_onnx(softmax_precision)
    weights = astype(softmax(astype(scores, precision), 3), raw.dtype)
    y = mixed(weights, value)
    if bias is not None and (mask is not None or lengths is not None or left_window_size >= 0):
        # A query that may see no key yields zeros. Deciding that last keeps the chain of
        # product, softmax and product whole.
        blind = equal(reduced("max", bias, [bias.rank - 1]), -math.inf)
        y, weights = (pointwise(lambda b, v: expr.where(b, 0, v), blind, x) for x in (y, weights))
    shown = (raw, capped, scores, weights)[one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))]
    return astype(merge_heads(y) if packed else y, query.dtype), key, value, astype(shown, query.dtype)


@operator("RotaryEmbedding", since=23, types=FLOATS)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    batch, _, length, size = heads.shape
    turned = rotary_embedding_dim or size
    require(0 <= turned <= size and turned % 2 == 0, f"it cannot rotate {turned} of {size} channels")
    if positions is not None:
        cos, sin = gather(cos, positions), gather(sin, positions)
    half = turned // 2
    for table in (cos, sin):
        problem = f"the angles {table.info} do not fit {half} pairs of channels of {x.info}"
        require(table.rank == 3 and table.shape[2] == half, problem)
        for have, need in zip(table.shape[:2], (batch, length), strict=True):
            require(same(have, 1) or have == need, problem)

    def element(i: Shape) -> Expr:
        channel = i[3]
        pair, second = (channel // 2, channel % 2) if interleaved else (channel % half, channel // half)
        partner = channel + (1 - 2 * second) * (1 if interleaved else half)
        c, s = (table[i[0], i[2], pair] for table in (cos, sin))
        rotated = heads[i] * c + heads[(*i[:3], partner)] * expr.where(second == 0, -s, s)
        return expr.select(channel < turned, rotated, heads[i])

    y = Map(heads.shape, element)
    return y if x.rank == 4 else merge_heads(y)

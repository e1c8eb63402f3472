"""Softmax and the normalisations. Statistics are taken in float32 at least."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpufsa.core import expr
from gpufsa.core.errors import UnsupportedError
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require, same
from gpufsa.core.tensor import Map, Softmax, Tensor, pointwise
from gpufsa.core.types import DataType
from gpufsa.layer_support.operators.reductions import arg_extreme
from gpufsa.layer_support.operators.views import flatten
from gpufsa.layer_support.registry import FLOATS, Context, operator
from gpufsa.layer_support.tools import (
    Reshaped,
    along,
    astype,
    axes_of,
    axis_of,
    equal,
    exp,
    mean,
    one_of,
    power,
    reduced,
    replaced,
    reshaped,
    sqrt,
    widened,
)


def softmax(x: Tensor, axis: int) -> Tensor:
    weights = exp(widened(x) - reduced("max", widened(x), [axis]))
    y = astype(weights * (1 / reduced("sum", weights, [axis])), x.dtype)
    return Softmax(x, axis, y.__getitem__)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = widened(x) - reduced("max", widened(x), [axis])
    # The 1 that a maximum adds to the sum is left to log1p, or it would swallow small terms.
    smaller = reduced("sum", pointwise(lambda v: expr.where(equal(v, 0), 0, exp(v)), shifted), [axis])
    maxima = reduced("sum", astype(equal(shifted, 0), shifted.dtype), [axis])
    return astype(shifted - Tensor.apply("log1p", smaller + (maxima - 1)), x.dtype)


def hardmax(x: Tensor, axis: int) -> Tensor:
    if x.empty:
        return x
    first = arg_extreme("max", x, axis)
    return Map(x.shape, lambda i: expr.cast(equal(first[i], i[axis]), x.dtype))


def define_along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    """Before opset 13 these operators treat all axes from `axis` on as one."""

    @operator(name, since=13, types=FLOATS)
    def one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis_of(axis, x.rank))

    @operator(name, types=FLOATS)
    def trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        if axis_of(axis, x.rank) == x.rank - 1:
            return function(x, x.rank - 1)
        return reshaped(function(flatten(x, axis=axis), 1), x.shape)


define_along_axis("Softmax", softmax)
define_along_axis("LogSoftmax", log_softmax)
define_along_axis("Hardmax", hardmax)


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    centre = mean(widened(x), axes)
    centred = widened(x) - centre
    inverse = 1 / sqrt(mean(centred * centred, axes) + epsilon)
    return centred * inverse, centre, inverse


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """The input in a type at least as wide as the one that statistics are asked to have."""
    stash = DataType.from_onnx(stash_type)
    if not stash.is_float:
        raise UnsupportedError(f"stash_type={stash} is not a float type")
    return astype(x, stash) if stash is DataType.F64 else widened(x)


@operator("LayerNormalization", types=FLOATS)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, centre, inverse = standardised(_stashed(x, stash_type), range(axis_of(axis, x.rank), x.rank), epsilon)
    y = y * astype(scale, y.dtype)
    y = y if bias is None else y + astype(bias, y.dtype)
    stash = DataType.from_onnx(stash_type)
    return astype(y, x.dtype), astype(centre, stash), astype(inverse, stash)


@operator("RMSNormalization", types=FLOATS)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide = _stashed(x, stash_type)
    y = wide * (1 / sqrt(mean(wide * wide, range(axis_of(axis, x.rank), x.rank)) + epsilon))
    return astype(y * astype(scale, y.dtype), scale.dtype)


def _group_size(x: Tensor, groups: Size) -> Size:
    return 1 if same(x.shape[1], 0) else x.shape[1] // groups


def _per_channel(vector: Tensor, x: Tensor, groups: Size | None = None) -> Tensor:
    """A vector with an entry for each channel of x, or each of some groups, shaped to broadcast."""
    require(x.rank >= 2, f"the input {x.info} has no channel axis")
    count = x.shape[1] if groups is None else groups
    require(vector.size == count, f"{vector.info} has no entry for each of {count} channels")
    entries = astype(vector, x.dtype)
    if same(count, x.shape[1]):
        return along(entries, 1, x.rank)
    return along(Map([x.shape[1]], lambda i: entries[i[0] // _group_size(x, count)]), 1, x.rank)


def _standardised_in_groups(x: Tensor, groups: Size, epsilon: float) -> Tensor:
    """Standardise groups of channels. Each channel is summed first, which suits any layout."""
    size = _group_size(x, groups)

    def group_mean(values: Tensor) -> Tensor:
        means = mean(values, range(2, x.rank))

        def total(i: Shape) -> Expr:
            return expr.reduce("sum", [size], lambda k: means[replaced(i, 1, i[1] // size * size + k[0])])

        result: Tensor = Map(means.shape, total) / size
        return result

    centred = x - group_mean(x)
    result: Tensor = centred * (1 / sqrt(group_mean(centred * centred) + epsilon))
    return result


def _before_grouping(x: Tensor) -> Tensor | None:
    """PyTorch writes a group norm as an instance norm of a reshape. This is what was reshaped."""
    if not isinstance(x, Reshaped) or x.empty or min(x.rank, x.original.rank) < 3:
        return None
    (batch, groups), (before, channels) = x.shape[:2], x.original.shape[:2]
    fixed = isinstance(groups, int) and isinstance(channels, int)
    return x.original if fixed and same(batch, before) and same(channels % groups, 0) else None


@operator("InstanceNormalization", since=6, types=FLOATS)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if (whole := _before_grouping(x)) is None:
        y, groups = standardised(x, range(2, x.rank), epsilon)[0], None
    else:
        y, groups = _standardised_in_groups(widened(whole), x.shape[1], epsilon), x.shape[1]
    y = y * _per_channel(scale, y, groups) + _per_channel(bias, y, groups)
    return reshaped(astype(y, x.dtype), x.shape)


@operator("GroupNormalization", types=FLOATS)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Tensor:
    require(x.rank >= 2, f"the input {x.info} has no channel axis")
    channels = x.shape[1]
    require(
        num_groups >= 1 and channels % num_groups == 0, f"{channels} channels do not form {num_groups} groups"
    )
    y = _standardised_in_groups(_stashed(x, stash_type), num_groups, epsilon)
    # Before opset 21 a scale and a bias belong to a whole group.
    groups = None if context.since(21) else num_groups
    return astype(y * _per_channel(scale, y, groups) + _per_channel(bias, y, groups), x.dtype)


@operator("BatchNormalization", since=7, types=FLOATS)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    context: Context,
) -> tuple[Tensor, ...]:
    # Without `spatial`, every position of a sample has statistics of its own.
    wide = widened(x if spatial and x.rank > 1 else flatten(x))
    given = (reshaped(t, [t.size]) for t in (scale, bias, centre, variance))
    gain, shift, old_centre, old_variance = (_per_channel(t, wide) for t in given)
    used, statistics = [old_centre, old_variance], []
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or (not context.since(14) and any(context.layer.outputs[1:])):
        others = [0, *range(2, wide.rank)]
        centred = wide - (batch_centre := mean(wide, others))
        used = [batch_centre, mean(centred * centred, others)]
        running = (
            old_centre * momentum + used[0] * (1 - momentum),
            old_variance * momentum + used[1] * (1 - momentum),
        )
        statistics = [astype(reshaped(t, centre.shape), centre.dtype) for t in (*running, *used)]
    gain = gain / sqrt(used[1] + epsilon)
    y = wide * gain + (shift - used[0] * gain)
    return astype(reshaped(y, x.shape), x.dtype), *statistics


@operator("MeanVarianceNormalization", types=FLOATS)
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    chosen = axes_of(axes or range(x.rank), x.rank)
    centred = widened(x) - mean(widened(x), chosen)
    return astype(centred / (sqrt(mean(centred * centred, chosen)) + epsilon), x.dtype)


@operator("LpNormalization", types=FLOATS)
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    axes = [axis_of(axis, x.rank)]
    # Dividing by the largest magnitude first keeps the squares in range.
    top = reduced("max", abs(widened(x)), axes)
    y = pointwise(lambda v, t: v / expr.where((t > 0) & ~expr.apply("isinf", t), t, 1), widened(x), top)
    norm = reduced("sum", abs(y), axes) if one_of("p", p, (1, 2)) == 1 else sqrt(reduced("sum", y * y, axes))
    return astype(pointwise(lambda v, n: v / expr.where(equal(n, 0), 1, n), y, norm), x.dtype)


@operator("LRN", types=FLOATS)
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank >= 2, f"the input {x.info} has no channel axis")
    require(size >= 1, f"size is {size}, but must be positive")
    wide = widened(x)

    def element(i: Shape) -> Expr:
        def square(k: Shape) -> Expr:
            channel = i[1] + k[0] - (size - 1) // 2
            v = wide[replaced(i, 1, channel)]
            return expr.select(expr.inside([channel], x.shape[1:2]), v * v, 0)

        return wide[i] / power(bias + alpha / size * expr.reduce("sum", [size], square), beta)

    return astype(Map(x.shape, element), x.dtype)

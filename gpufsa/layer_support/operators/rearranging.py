"""Operators that move blocks of elements, or choose elements by their position."""

from __future__ import annotations

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.host import size_from
from gpufsa.core.sizes import Shape, require
from gpufsa.core.tensor import Map, Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import NUMBERS, Context, operator
from gpufsa.layer_support.tools import axis_of, equal, one_of, permuted, replaced, reshaped, scalar, single


def _depth_first(x: Tensor, blocksize: int, mode: str) -> bool:
    """Whether the place in a block, rather than the channel, varies slowest along the depth."""
    require(x.rank == 4, f"the input {x.info} is not a batch of images")
    require(blocksize >= 1, f"blocksize is {blocksize}, but must be positive")
    return one_of("mode", mode, ("DCR", "CRD")) == "DCR"


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    depth_first, b = _depth_first(x, blocksize, mode), blocksize
    n, depth, h, w = x.shape
    require(depth % (b * b) == 0, f"{depth} channels do not form blocks of {b}x{b}")
    c = depth // (b * b)
    split = reshaped(x, (n, b, b, c, h, w) if depth_first else (n, c, b, b, h, w))
    blocks = permuted(split, (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3))
    return reshaped(blocks, (n, c, h * b, w * b))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    depth_first, b = _depth_first(x, blocksize, mode), blocksize
    n, c, h, w = x.shape
    for size in (h, w):
        require(size % b == 0, f"the input {x.info} does not form blocks of {b}x{b}")
    split = Map((n, c, h // b, b, w // b, b), lambda i: x[i[0], i[1], i[2] * b + i[3], i[4] * b + i[5]])
    blocks = permuted(split, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4))
    return reshaped(blocks, (n, c * b * b, h // b, w // b))


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"the input {x.info} is not a matrix")
    diagonal = 0 if k is None else scalar("k", k)

    def element(i: Shape) -> Expr:
        offset = i[-1] - i[-2] if k is None else expr.as_expr(i[-1] - i[-2], k.dtype)
        return expr.select(offset >= diagonal if upper else offset <= diagonal, x[i], 0)

    return Map(x.shape, element)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, f"the input {x.info} is not a matrix")
    wanted = x.dtype if dtype is None else DataType.from_onnx(dtype)
    return Map(x.shape, lambda i: expr.cast(equal(expr.as_expr(i[1] - i[0]), k), wanted))


@operator("OneHot", types=NUMBERS)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, context: Context) -> Tensor:
    axis = axis_of(axis, indices.rank + 1)
    require(values.rank == 1 and values.size == 2, f"values is {values.info}, not an off and an on value")
    if depth.dtype.is_integer:
        classes = single("depth", context.host.sizes(depth))
    else:
        classes = size_from(single("depth", context.host.expressions(depth)))

    def element(i: Shape) -> Expr:
        hot = expr.cast(indices[replaced(i, axis)], DataType.S64)
        if context.since(11):
            hot = expr.where(hot < 0, hot + classes, hot)
        return expr.where(equal(hot, i[axis]), values[1], values[0])

    return Map((*indices.shape[:axis], classes, *indices.shape[axis:]), element)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "batch and time must be the first two axes")
    batch, steps = x.shape[batch_axis], x.shape[time_axis]
    require(
        lengths.rank == 1 and lengths.size == batch, f"lengths {lengths.info} do not fit a batch of {batch}"
    )

    def element(i: Shape) -> Expr:
        given, step = expr.cast(lengths[i[batch_axis]], DataType.S64), expr.as_expr(i[time_axis])
        valid = (given >= 0) & (given <= steps)
        source = expr.where(valid & (step < given), given - 1 - step, step)
        value = x[replaced(i, time_axis, expr.as_index(source, steps))]
        return expr.check(valid, value, "a length is negative or longer than the sequence")

    return Map(x.shape, element)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    circular = one_of("mode", mode, ("linear", "circular")) == "circular"
    axis = axis_of(axis, cache.rank)
    require(axis != 0, "the sequence axis may not be the batch axis")
    problem = f"the update {update.info} does not fit the cache {cache.info}"
    require(update.rank == cache.rank, problem)
    room, length = cache.shape[axis], update.shape[axis]
    require(length <= room, problem)
    for a, b in zip(replaced(cache.shape, axis), replaced(update.shape, axis), strict=True):
        require(a == b, problem)
    require(starts is None or starts.size == cache.shape[0], "it needs one write index for each sample")

    def element(i: Shape) -> Expr:
        start = expr.as_expr(0) if starts is None else expr.cast(starts[i[0]], DataType.S64)
        step = expr.as_expr(i[axis]) - (expr.apply("rem", start, room) if circular else start)
        if circular:
            step = expr.apply("rem", step + room, room)
        written = (step >= 0) & (step < length)
        value = expr.select(written, update[replaced(i, axis, expr.as_index(step))], cache[i])
        fits = circular or (start >= 0) & (start <= room - length)
        return expr.check(fits, value, "a write index puts the update outside the cache")

    return Map(cache.shape, element)

"""NonMaxSuppression: a sort by score, then a greedy pass over each class's boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpufsa.core import expr
from gpufsa.core.division import smaller
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, require
from gpufsa.core.tensor import MAX_ELEMENTS, Map, Tensor, routine
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import Later, Sizes, operator
from gpufsa.layer_support.routines import compacted, sorted_values
from gpufsa.layer_support.tools import equal, maximum, minimum, scalar, single

F32, S32, S64 = DataType.F32, DataType.S32, DataType.S64


def _pick(position: Size, choices: Sequence[Expr]) -> Expr:
    result = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        result = expr.where(position == number, choice, result)
    return result


def _outlines(boxes: Tensor, centred: bool) -> Tensor:
    """Each box as its two low edges, its two high edges and its area."""

    def element(i: Shape) -> Expr:
        a, b, c, d = (boxes[i[0], i[1], k] for k in range(4))
        if centred:
            edges = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
        else:
            edges = [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]
        return _pick(i[2], [*edges, (edges[2] - edges[0]) * (edges[3] - edges[1])])

    return Map((*boxes.shape[:2], 5), element)


def _overlap(a: Sequence[Expr], b: Sequence[Expr], threshold: Expr) -> Expr:
    def shared(axis: int) -> Expr:
        low, high = (
            expr.where(a[axis] > b[axis], a[axis], b[axis]),
            expr.where(a[axis + 2] < b[axis + 2], a[axis + 2], b[axis + 2]),
        )
        return maximum(high - low, 0)

    # The maximum also keeps the product from being fused into the union, which would move ties.
    common = maximum(shared(0) * shared(1), 0)
    return common / (a[4] + b[4] - common) > threshold


@operator("NonMaxSuppression", types=[F32])
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Sizes | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor | Later:
    problem = f"boxes {boxes.info} and scores {scores.info} are not float32 BxNx4 and BxCxN"
    require(boxes.rank == scores.rank == 3 and scores.dtype is F32, problem)
    batch, classes, length = scores.shape
    for have, need in zip(boxes.shape, (batch, length, 4), strict=True):
        require(have == need, problem)
    most = single("max_output_boxes_per_class", max_output_boxes_per_class or [0])
    if scores.empty or most <= 0:
        return Map((0, 3), lambda _: 0)
    rows = batch * classes
    limit = length if isinstance(most, int) and most >= MAX_ELEMENTS else smaller(most, length)

    def score(row: Size, box: Size) -> Expr:
        value = scores[row // classes, row % classes, box]
        return expr.where(equal(value, value), value, -math.inf)

    def eligible(i: Shape) -> Expr:
        if score_threshold is None:
            return expr.as_expr(length, S32)
        floor = scalar("score_threshold", score_threshold)
        return expr.reduce("sum", [length], lambda k: expr.cast(score(i[0], k[0]) > floor, S32))

    def checked_threshold(_: Shape) -> Expr:
        value = expr.const(0, F32) if iou_threshold is None else scalar("iou_threshold", iou_threshold)
        return expr.check((value >= 0) & (value <= 1), value, "iou_threshold must be from 0 to 1")

    candidates, threshold = Map([rows], eligible), Map((), checked_threshold)
    order = sorted_values(score, (rows, length), candidates, descending=True)
    outlines = _outlines(boxes, bool(center_point_box))
    chosen, counts = routine(
        "suppression",
        [outlines, order, candidates, threshold],
        [((rows, limit), S32), ((rows,), S32)],
        image=lambda row: row // classes,
        overlap=lambda a, b: _overlap(a, b, threshold[()]),
    )

    def finish(chosen: Tensor, places: Tensor, count: Sizes) -> Tensor:
        def element(i: Shape) -> Expr:
            place = expr.as_index(places[i[0]], rows * limit)
            row = place // limit
            box = expr.cast(chosen[row, place % limit], S64)
            return _pick(i[1], [expr.as_expr(row // classes), expr.as_expr(row % classes), box])

        return Map((count[0], 3), element)

    return Later(
        finish, chosen, *compacted(Map([rows * limit], lambda i: counts[i[0] // limit] > i[0] % limit))
    )

"""Reading between the elements of a tensor: what resizing and sampling share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, same
from gpufsa.core.types import DataType
from gpufsa.layer_support.tools import floor, maximum, minimum

# Coordinates are held within this, so that they and their neighbours fit an int.
FAR = 2**30


class Tap(NamedTuple):
    """A position on one axis, and its weight."""

    position: Size
    weight: Expr


def whole(coordinate: Expr) -> Expr:
    """A whole-numbered float as an int32. Whatever the data, NaN included, it is within FAR."""
    bounded = expr.where(coordinate > -FAR, minimum(coordinate, FAR), -FAR)
    return expr.cast(bounded, DataType.S32)


def clamped(position: Expr, size: Size) -> Size:
    """The nearest index that lies on an axis."""
    if same(size, 1):
        return 0
    return expr.as_index(minimum(maximum(position, 0), size - 1), size)


def tent(distance: Expr) -> Expr:
    """The weight of linear interpolation."""
    return maximum(1 - abs(distance), 0)


def cubic(distance: Expr, a: float = -0.75) -> Expr:
    """The weight of Keys' cubic convolution."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return expr.where(d <= 1, near, expr.where(d < 2, far, 0))


def neighbours(coordinate: Expr, mode: str) -> list[tuple[Expr, Expr]]:
    """The positions around a coordinate, which may lie off the axis, and their weights."""
    if mode == "nearest":
        return [(whole(expr.apply("round", coordinate)), expr.const(1, coordinate.dtype))]
    below = floor(coordinate)
    first, fraction = whole(below), coordinate - below
    if mode == "linear":
        return [(first, 1 - fraction), (first + 1, fraction)]
    return [(first + step, cubic(fraction - step)) for step in (-1, 0, 1, 2)]


def corners(taps: Sequence[Sequence[Tap]], read: Callable[[Shape], Expr]) -> list[Expr]:
    """The weighted value at each combination of one tap per axis."""
    values = []
    for corner in itertools.product(*taps):
        weight = functools.reduce(Expr.__mul__, (tap.weight for tap in corner))
        values.append(weight * read(tuple(tap.position for tap in corner)))
    return values


def interpolated(taps: Sequence[Sequence[Tap]], read: Callable[[Shape], Expr]) -> Expr:
    return functools.reduce(Expr.__add__, corners(taps, read))

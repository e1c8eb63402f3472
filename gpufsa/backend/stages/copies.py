"""Cutting and joining tensors by copies within the device. No count or shape needs a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import pyopencl as cl

from gpufsa.backend.stages.values import RunValue, on_device
from gpufsa.core.sizes import require
from gpufsa.core.types import show_shape
from gpufsa.layer_support.tools import axis_of, replaced
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.queue import Queue


def _copy(
    queue: Queue, target: TensorHandle, to: int, source: TensorHandle, start: int, axis: int, length: int
) -> None:
    """Copy `length` positions along an axis, between tensors that are alike on the other axes."""
    step = math.prod(source.shape[axis + 1 :]) * source.dtype.itemsize
    rows = math.prod(source.shape[:axis])
    if rows * length * step:
        cl.enqueue_copy(
            queue.cl,
            target.buffer,
            source.buffer,
            src_origin=(start * step, 0),
            dst_origin=(to * step, 0),
            region=(length * step, rows),
            src_pitches=(source.shape[axis] * step,),
            dst_pitches=(target.shape[axis] * step,),
        )


def cut(queue: Queue, x: TensorHandle, axis: int, start: int, length: int) -> TensorHandle:
    piece = queue.empty(replaced(x.shape, axis, length), x.dtype)
    _copy(queue, piece, 0, x, start, axis, length)
    return piece


def slice_at(queue: Queue, x: TensorHandle, axis: int, position: int) -> TensorHandle:
    """One position of an axis, without that axis."""
    return replace(cut(queue, x, axis, position, 1), shape=replaced(x.shape, axis))


def join(queue: Queue, values: Sequence[RunValue], axis: int) -> TensorHandle:
    require(values, "the sequence is empty")
    pieces = [on_device(queue, value) for value in values]
    first = pieces[0]
    axis = axis_of(axis, len(first.shape))
    for piece in pieces:
        alike = len(piece.shape) == len(first.shape) and piece.dtype is first.dtype
        require(
            alike and replaced(piece.shape, axis) == replaced(first.shape, axis),
            f"{first.dtype} {show_shape(first.shape)} and {piece.dtype} {show_shape(piece.shape)}"
            f" cannot be joined along axis {axis}",
        )
    whole = queue.empty(replaced(first.shape, axis, sum(piece.shape[axis] for piece in pieces)), first.dtype)
    start = 0
    for piece in pieces:
        _copy(queue, whole, start, piece, 0, axis, piece.shape[axis])
        start += piece.shape[axis]
    return whole


def stack(queue: Queue, values: Sequence[RunValue], axis: int) -> TensorHandle:
    """Join along a new axis."""
    pieces = []
    for value in values:
        piece = on_device(queue, value)
        at = axis_of(axis, len(piece.shape) + 1)
        pieces.append(replace(piece, shape=(*piece.shape[:at], 1, *piece.shape[at:])))
    return join(queue, pieces, axis)

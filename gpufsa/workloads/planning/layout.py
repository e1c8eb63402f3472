"""Choosing how each stored tensor lies in memory: the order of its axes, and its element type."""

from __future__ import annotations

from collections.abc import Collection

from gpufsa.core.rewrite import loads
from gpufsa.core.sizes import Atom, Index, hint
from gpufsa.core.target import Precision
from gpufsa.core.tensor import Contraction, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.groups import Group, Matmul, variables
from gpufsa.workloads.kernels.storage import Storage


def axis_order(group: Group, storage: Storage) -> tuple[int, ...]:
    """The axes of a group's root, slowest first, in the order in which its kernel best writes them."""
    loops = _matmul_order(group.matmul) if group.matmul else _reading_order(group, storage)

    def place(axis: int) -> int:
        position = group.index[axis]
        return max(map(loops.index, position.free)) if isinstance(position, Index) else -1

    return tuple(sorted(range(group.root.rank), key=place))


def _matmul_order(matmul: Matmul) -> list[Atom]:
    """Columns last, which makes a convolution's result channels-last."""
    if len(matmul.k) > 1 or (matmul.b.op == "load" and matmul.b.attr.constant):
        return [*matmul.m, *matmul.batch, *matmul.n]
    return [*matmul.batch, *matmul.m, *matmul.n]


def _reading_order(group: Group, storage: Storage) -> list[Atom]:
    """The order of the largest input that has all the axes."""
    axes: list[Atom] = list(variables(group.index))
    read = [load for load in loads(group.body) if not load.attr.constant]
    for load in sorted(read, key=lambda load: -hint(load.attr.size)):
        strides = {axis: storage.stride(load, axis) or 0 for axis in axes}
        if all(strides.values()):
            return sorted(axes, key=lambda axis: -strides[axis])
    return axes


def order_depth(matmul: Matmul, storage: Storage) -> None:
    """Reorder a matmul's summed axes so that it sums in the order in which `a` lies in memory."""
    for load in loads(matmul.a)[:1]:
        strides = {axis: storage.stride(load, axis) or 0 for axis in matmul.k}
        matmul.k.sort(key=lambda axis: -strides[axis])


def stored_type(
    group: Group, storage: Storage, precision: Precision, operands: Collection[Tensor]
) -> DataType:
    """With fp16, activations are stored as halves. Masks and statistics keep their range.

    `operands` are the tensors that matmuls read.
    """
    root = group.root
    if precision != "fp16" or root.dtype is not DataType.F32:
        return root.dtype
    halves = [s for s in group.sources if storage[s].dtype is DataType.F16]
    follows = any(hint(s.size) <= hint(root.size) for s in halves)
    convolves = bool(halves) and any(isinstance(member, Contraction) for member in group.members)
    return DataType.F16 if group.matmul or root in operands or follows or convolves else root.dtype

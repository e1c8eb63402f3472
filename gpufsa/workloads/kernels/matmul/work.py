"""A matmul as its kernel families see it: load and store hooks, and the packing of constant weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpufsa.core import expr
from gpufsa.core.division import rejoin
from gpufsa.core.evaluate import evaluate
from gpufsa.core.expr import Expr
from gpufsa.core.rewrite import Rewriter, loads, substitute, walk
from gpufsa.core.sizes import Index, Size, ceil_div, hint, round_up, terms_of
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.fusion.folding import fingerprint, is_packable, tabulate, tabulate_constants
from gpufsa.workloads.fusion.groups import Group, Matmul
from gpufsa.workloads.kernels.codegen.lanes import holds_throughout
from gpufsa.workloads.kernels.family import Context, Kernel, Store, Work, var


class MatmulWork(Work):
    """A batch of matrix products at flat positions. Past the matrices' edges, operands read as zero."""

    kind = "matmul"

    def __init__(self, group: Group, context: Context) -> None:
        super().__init__(group, context)
        assert group.matmul is not None
        self.matmul = group.matmul
        self.batches, self.rows, self.columns, self.depth = self.matmul.sizes
        self.constant_b = is_packable(self.matmul.b) and all(
            isinstance(n, int) for n in (self.batches, self.columns, self.depth)
        )

    @cached_property
    def _epilogue(self) -> Expr:
        return tabulate_constants(self.group.body, self.matmul.n[-1] if self.matmul.n else None)

    @property
    def hints(self) -> list[int]:
        """Batches, rows, columns and depth in the run that is being planned."""
        return [hint(size) for size in (self.batches, self.rows, self.columns, self.depth)]

    @property
    def flops(self) -> Size:
        return 2 * self.batches * self.rows * self.columns * self.depth

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, self.hints))
        return f"product {sizes} taps {len(self.matmul.k)} {self.matmul.a.dtype} {self.context.precision}"

    def runs_along(self, operand: str, axes: str) -> bool:
        """Whether operand "a" or "b" is contiguous in memory along "m", "n" or "k"."""
        last = getattr(self.matmul, axes)[-1:]
        return bool(last) and self.storage.is_contiguous(getattr(self.matmul, operand), last[0])

    @property
    def has_adjacent_groups(self) -> bool:
        """Whether this is a grouped convolution in whose input each pixel's channels lie side by side."""
        matmul = self.matmul
        if not (self.constant_b and matmul.batch and len(matmul.n) == 1 and self.runs_along("a", "k")):
            return False
        reads = (load for load in loads(matmul.a) if not load.attr.constant)
        return all(self.storage.stride(load, matmul.batch[-1]) == hint(matmul.k[-1].extent) for load in reads)

    def run_length(self, operand: str, axes: str, most: int) -> int:
        """The widest vector, up to `most`, that an operand can be read in along some axes."""
        if not self.runs_along(operand, axes):
            return 1
        *outer, last = getattr(self.matmul, axes)
        if not outer and self.profile.partial_vectors:
            return most
        return math.gcd(most, *(coefficient for _, coefficient in terms_of(last.extent)))

    def prefers_depth(self, operand: str) -> bool:
        """Whether neighbouring work-items had better fetch along the depth than across it."""
        matmul, storage = self.matmul, self.storage
        outer = matmul.m if operand == "a" else matmul.n
        read = loads(getattr(matmul, operand))
        if not (read and outer and matmul.k) or self.run_length(operand, "k", 4) == 4:
            return True
        across, along = (storage.stride(read[0], axes[-1]) or 0 for axes in (outer, matmul.k))
        return across > max(along, 4)

    @cached_property
    def has_light_epilogue(self) -> bool:
        """Whether the store hook is short enough to be written out many times."""
        nodes = [e.op for e in walk(self._epilogue)]
        return len(nodes) <= 14 and not {"exp", "erf", "tanh", "log1p", "pow", "select"} & set(nodes)

    def interior(self, batch: Size, m: Size) -> Expr | None:
        """Whether a row of `a` meets no padding. None if that cannot be told, or never varies."""
        a = self.matmul.a
        test = holds_throughout(a.args[0], self.matmul.k) if a.op == "select" else None
        return None if test is None else self.matmul.at(test, batch=batch, m=m)

    def row_of_a(self, batch: Size, m: Size) -> tuple[Tensor, Size] | None:
        """The tensor and offset of a row of `a` that lies in memory as a run of floats."""
        a, k, storage = self.matmul.a, self.matmul.k, self.storage
        if a.op != "load" or len(k) != 1 or storage[a.attr].dtype is not DataType.F32:
            return None
        start = storage.offset(a.attr, a.args) - Index.of(k[0])
        moves = isinstance(start, Index) and k[0] in start.free
        return None if moves else (a.attr, rejoin(self.matmul.at(start, batch=batch, m=m), final=True))

    def a(self, batch: Size, m: Size, k: Size, interior: bool = False) -> Expr:
        value = self.matmul.at(self.matmul.a.args[1] if interior else self.matmul.a, batch=batch, m=m, k=k)
        return expr.select(expr.all_of(m < self.rows, k < self.depth), value, 0)

    def b(self, batch: Size, n: Size, k: Size) -> Expr:
        value = self.matmul.at(self.matmul.b, batch=batch, n=n, k=k)
        return expr.select(expr.all_of(n < self.columns, k < self.depth), value, 0)

    def store(self, batch: Size, m: Size, n: Size) -> Store:
        """The store of the epilogue's result, for the sum in the C variable `total`."""
        dtype = self.matmul.total.dtype
        body = substitute(self._epilogue, {self.matmul.total: expr.named("total", dtype, n)})
        value, *index = self.matmul.at((body, *self.group.index), batch=batch, m=m, n=n)
        return Store(self.group.root, index, value, expr.all_of(m < self.rows, n < self.columns))

    def packed(
        self,
        columns: int,
        depth: int,
        arrange: Callable[[Any], Any],
        name: str,
        dtype: DataType | None = None,
        shape: tuple[int, ...] = (),
    ) -> Constant:
        """The constant b as `arrange` lays it out, under a `name` for that arrangement.

        `arrange` gets an array of (batches, depth, columns), padded with zeros to multiples
        of `depth` and `columns`. Give the result's `shape` if it does more than rearrange.
        """
        matmul = self.matmul
        table = tabulate(matmul.b, [*matmul.batch, *matmul.k, *matmul.n])
        stored = dtype or (DataType.F16 if self.context.precision == "fp16" else table.dtype)
        batches, k, n = hint(self.batches), hint(self.depth), hint(self.columns)
        padded = (batches, round_up(k, depth), round_up(n, columns))

        def read() -> Any:
            values = evaluate(table)
            if padded == (batches, k, n) and values.squeeze().ndim <= 2:
                return arrange(values.reshape(padded).astype(stored.numpy, copy=False))
            # Transposing a whole matrix misses the cache, so that is left to `arrange`'s narrow panels.
            data = np.zeros(padded, stored.numpy)
            if values.strides[-1:] != (values.itemsize,):
                data = data.reshape(batches, padded[2], padded[1]).swapaxes(1, 2)
            # Splitting axes always gives a view, whereas joining those of `values` would copy them.
            data[:, :k, :n].reshape(values.shape)[...] = values
            return arrange(data)

        shape = shape or arrange(np.broadcast_to(np.False_, padded)).shape
        return Constant(shape, stored, read, (fingerprint(table), padded, name))


def has_fast_local(work: MatmulWork) -> bool:
    return work.profile.tiling is not None and work.profile.tiling.fast_local


class Rearranged(MatmulWork):
    """Some work as another matmul with the same results. Reports still describe the original."""

    def __init__(self, original: MatmulWork, matmul: Matmul, to_new_axes: Rewriter) -> None:
        self._original, group = original, original.group
        index, body = tuple(map(to_new_axes, group.index)), to_new_axes(group.body)
        super().__init__(replace(group, index=index, body=body, matmul=matmul), original.context)

    @property
    def name(self) -> str:
        return self._original.name

    @property
    def flops(self) -> Size:
        return self._original.flops


class MatmulKernel(Kernel):
    """A kernel whose work-groups each compute one block of the result.

    Its template has the sizes M, N, K, ROW_BLOCKS and COLUMN_BLOCKS, and defines the C variable `batch`.
    """

    work: MatmulWork

    def __init__(self, work: MatmulWork, schedule: Any) -> None:
        super().__init__(work, schedule)
        self.batch, self.m = var("batch", work.batches), var("m", work.rows)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of a work-group's block."""
        return self.schedule.rows, self.schedule.columns

    @cached_property
    def weights(self) -> Constant | None:
        """A constant `b`, laid out for this kernel."""
        return self.pack() if self.work.constant_b else None

    def pack(self) -> Constant | None:
        return None

    @property
    def row_blocks(self) -> Size:
        return ceil_div(self.work.rows, self.block[0])

    @property
    def column_blocks(self) -> Size:
        return ceil_div(self.work.columns, self.block[1])

    @property
    def grid(self) -> tuple[Size, ...]:
        return (self.row_blocks * self.column_blocks * self.work.batches,)

    @property
    def sizes(self) -> dict[str, Size]:
        matrix = {"M": self.work.rows, "N": self.work.columns, "K": self.work.depth}
        return matrix | {"ROW_BLOCKS": self.row_blocks, "COLUMN_BLOCKS": self.column_blocks}

    @property
    def flops(self) -> Size:
        return self.work.flops

    @cached_property
    def reads(self) -> list[Tensor]:
        if self.weights is None:
            return self.work.group.sources
        replaced = self.work.matmul.b.tensors
        return [*(t for t in self.work.group.sources if t not in replaced), self.weights]

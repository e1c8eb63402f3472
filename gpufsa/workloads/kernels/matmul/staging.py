"""What the kernels on NVIDIA's tensor cores share: operands reach local memory in chunks of 16 bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gpufsa.core import expr
from gpufsa.core.division import smaller
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Size, ceil_div
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen.block import Block
from gpufsa.workloads.kernels.codegen.lanes import is_multiple, lane, lane_of, run_start, same_in_all_lanes
from gpufsa.workloads.kernels.family import LocalArray, Store, var
from gpufsa.workloads.kernels.matmul.work import MatmulKernel, MatmulWork
from gpufsa.workloads.kernels.storage import Storage

CHUNK_BYTES = 16


def operand_type(work: MatmulWork) -> DataType | None:
    """What tensor cores would take float operands as (F32 meaning tf32), if they may be used."""
    if not work.target.has_tensor_cores:
        return None
    if work.context.precision == "fp16" or work.matmul.b.dtype is DataType.F16:
        return DataType.F16
    return DataType.F32 if work.context.precision == "tf32" else None


def packed(work: MatmulWork, dtype: DataType | None = None) -> Constant:
    """Constant weights as (batches, columns, depth), rounded to what tensor cores take."""

    def by_column(b: Any) -> Any:
        if b.dtype == np.float32:
            b = ((b.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        return b.swapaxes(1, 2)

    depth = 64 if dtype is DataType.S8 else 128
    return work.packed(1, depth, by_column, "columns", dtype or operand_type(work))


class Copy(NamedTuple):
    """A chunk that can be copied as it lies in memory. Where the guard fails, each word is the `filler`."""

    tensor: Tensor
    offset: Size | Expr
    guard: Expr
    filler: Expr | None = None


def copy_of(e: Expr, storage: Storage, dtype: DataType) -> Copy | None:
    """A chunk of floats as a copy, if they lie side by side in that type, and any padding is zeros."""
    if e.op == "cast" and (e.args[0].dtype, e.dtype) == (DataType.F16, DataType.F32):
        return copy_of(e.args[0], storage, dtype)
    if e.op == "select":
        test, first = same_in_all_lanes(e.args[0]), copy_of(e.args[1], storage, dtype)
        if first is None or lane_of(test):
            return None
        if e.args[2] is expr.const(0, e.dtype):
            return first._replace(guard=test & first.guard)
        # A roll joins two slices of one tensor.
        other = copy_of(e.args[2], storage, dtype)
        if other is None or other.tensor is not first.tensor:
            return None
        offset = expr.select(test, *(expr.as_expr(copy.offset, DataType.S32) for copy in (first, other)))
        return Copy(first.tensor, offset, (test & first.guard) | (~test & other.guard))
    if e.op != "load" or storage[e.attr].dtype is not dtype or not lane_of(e):
        return None
    start = run_start(storage.offset(e.attr, e.args))
    if start is None or not is_multiple(start, CHUNK_BYTES // dtype.itemsize):
        return None
    return Copy(e.attr, start, expr.all_of())


def narrowed(value: Expr, dtype: DataType, block: Block) -> str:
    """A chunk of floats as a uint4. Tensor cores truncate to tf32, so half a step is added."""
    if dtype is DataType.F16:
        return f"{block.kernel.helper('pack_halves', 8)}({block.value(value, 8)})"
    return f"as_uint4({block.value(value, 4)}) + 0x1000"


# A chunk is either copied, or else computed as a uint4 by the statements that a function adds to a block.
Chunk = Copy | Callable[[Block], str]


def has_few_steps(work: MatmulWork) -> bool:
    """Whether the depth is as short as that of a network's first convolution."""
    return isinstance(work.depth, int) and work.depth <= 256


class Operand(NamedTuple):
    """How the work-items fetch a tile of a or b, of `lines` rows or columns."""

    name: str
    lines: int
    chunk: Chunk
    # Whether neighbouring work-items take neighbouring chunks of a line, or else neighbouring lines.
    along_depth: bool
    # The C that makes an instruction's operand of what was copied, such as "+= 1". It may be empty.
    correction: str


class StagedMatmul(MatmulKernel):
    """Local memory holds STAGES tiles of both operands, whose lines are CHUNKS chunks deep.

    Its schedule has `chunks` and `stages`. Its template counts tiles in `step`, and their chunks in `chunk`.
    """

    on_tensor_cores = True
    # The stages that are in use while the next is fetched.
    busy_stages = 1
    alignment = 128

    def __init__(self, work: MatmulWork, schedule: Any, dtype: DataType | None = None) -> None:
        super().__init__(work, schedule)
        self.dtype = dtype or operand_type(work) or DataType.F32
        # The elements of a chunk. One instruction spans two.
        self.width = CHUNK_BYTES // self.dtype.itemsize
        self.steps = ceil_div(work.depth, schedule.chunks * self.width)
        # Any number of steps may come if the depth is dynamic.
        self._most_steps = self.steps if isinstance(self.steps, int) else schedule.stages
        # The tiles that are on their way while one is multiplied.
        self.ahead = min(schedule.stages - self.busy_stages, self._most_steps)
        self.fetches_in_loop = self._most_steps > self.ahead
        self.first = (var("step", self.steps) * schedule.chunks + var("chunk", schedule.chunks)) * self.width

    @property
    def threads(self) -> int:
        return self.schedule.threads

    @property
    def is_unrolled(self) -> bool:
        """With few steps, operands that are gathered have their indices worked out by the compiler."""
        return has_few_steps(self.work) and not all(isinstance(o.chunk, Copy) for o in self.operands)

    def pack(self) -> Constant:
        return packed(self.work, self.dtype)

    @property
    def panel(self) -> int:
        """The chunks of a line that lie together. The next ones come after those of all other lines."""
        return self.schedule.chunks

    @property
    def sizes(self) -> dict[str, Size]:
        s = self.schedule
        tile = {"BM": s.rows, "BN": s.columns, "CHUNKS": s.chunks, "THREADS": s.threads, "STEPS": self.steps}
        stages = {"AHEAD": self.ahead, "STAGES": self._stages, "STAGE": self._stage}
        return super().sizes | tile | stages

    @property
    def _stages(self) -> int:
        return min(self.schedule.stages, self._most_steps)

    @property
    def _stage(self) -> int:
        return (self.schedule.rows + self.schedule.columns) * self.schedule.chunks

    @property
    def local_arrays(self) -> list[LocalArray]:
        return [LocalArray("uint4", "tiles", (self._stages * self._stage,), self.alignment)]

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        def operand(name: str, lines: int, i: Size) -> Operand:
            if name == "b" and self.weights is not None:
                start = self.work.storage.offset(self.weights, (self.batch, i, self.first))
                inside = expr.all_of(i < self.work.columns, self.first < self.weights.shape[2])
                return Operand(name, lines, Copy(self.weights, start, inside), True, "")
            chunk = self.chunk(name, i if name == "a" else smaller(i, self.work.columns - 1))
            if isinstance(chunk, Copy):
                return Operand(name, lines, chunk, True, self.correction(name))
            return Operand(name, lines, chunk, self.work.prefers_depth(name), "")

        s = self.schedule
        n = var("n", self.column_blocks * s.columns)
        return operand("a", s.rows, self.m), operand("b", s.columns, n)

    def chunk(self, name: str, i: Size) -> Chunk:
        """The chunk from `first` on, of row or column i of an operand."""
        value = getattr(self.work, name)(self.batch, i, self.first + lane(self.width))
        return copy_of(value, self.work.storage, self.dtype) or partial(narrowed, value, self.dtype)

    def correction(self, name: str) -> str:
        """Float32 that is copied has yet to be rounded to tf32."""
        return "+= 0x1000" if self.dtype is DataType.F32 else ""

    @property
    def result(self) -> Store:
        n = var("nv", self.column_blocks * self.schedule.columns // 8) * 8 + lane(8)
        return self.work.store(self.batch, self.m, n)

"""Matmuls of bytes on NVIDIA's tensor cores. They share the template and the tiles of float ones."""

from __future__ import annotations

from functools import partial

from gpufsa.core import expr
from gpufsa.core.sizes import Size
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen.block import Block
from gpufsa.workloads.kernels.family import Family, single
from gpufsa.workloads.kernels.int8.chunks import CHUNK, aligned_run, read_chunk
from gpufsa.workloads.kernels.int8.work import Int8Operands, Int8Work
from gpufsa.workloads.kernels.matmul import matmul_mma
from gpufsa.workloads.kernels.matmul.staging import Chunk, Copy


class Int8Mma(matmul_mma.MatmulMma):
    template = "int8_mma"
    work: Int8Operands

    def __init__(self, work: Int8Work, schedule: matmul_mma.Schedule) -> None:
        super().__init__(Int8Operands(work, centred=False), schedule, DataType.S8)
        self.row_sums, self.column_sums = self.work.row_sums, self.work.column_sums

    def chunk(self, name: str, i: Size) -> Chunk:
        run = aligned_run(self.work, name, self.batch, i, self.first, CHUNK)
        if run is None:
            return partial(self._computed, name, i)
        # Bytes are copied as they are stored, and so is what stands for the padding and for nothing.
        byte = expr.select(run.in_depth, run.zero, 0) + self.work.factors[name].shift
        word = (expr.cast(byte, DataType.U32) & 255) * 0x01010101
        is_zero = word.op == "const" and not word.value
        return Copy(run.tensor, run.start, run.inside & run.in_depth, None if is_zero else word)

    def _computed(self, name: str, i: Size, block: Block) -> str:
        return f"as_uint4({read_chunk(self.work, name, self.batch, i, self.first, block)})"

    def correction(self, name: str) -> str:
        """The instruction takes signed bytes."""
        return "^= 0x80808080" if self.work.factors[name].shift else ""


FAMILY = Family(
    "int8_mma",
    "int8",
    partial(matmul_mma.schedules, dtype=DataType.S8),
    single(Int8Mma),
    chains=("groups",),
    space=partial(matmul_mma.space, dtype=DataType.S8),
)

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
from gpufsa.workloads.kernels.space import Space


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


def _can_be_sliced(work: Int8Work) -> bool:
    """The sums of the operands' bytes are not gathered from slices."""
    if not work.target.has_tensor_cores:
        return False
    operands = Int8Operands(work, centred=False)
    return not (operands.row_sums or operands.column_sums)


def schedules(work: Int8Work) -> list[matmul_mma.Schedule]:
    return matmul_mma.schedules(work, DataType.S8, _can_be_sliced(work))


def space(work: Int8Work) -> Space | None:
    return matmul_mma.space(work, DataType.S8, _can_be_sliced(work))


FAMILY = Family("int8_mma", "int8", schedules, single(Int8Mma), chains=("groups",), space=space)

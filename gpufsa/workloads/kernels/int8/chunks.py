"""What the int8 kernels for GPUs share: reading operands as chunks of signed bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Size
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.codegen.block import Block
from gpufsa.workloads.kernels.codegen.lanes import is_multiple, lane, lane_of, run_start, same_in_all_lanes
from gpufsa.workloads.kernels.family import var
from gpufsa.workloads.kernels.int8.work import Int8Operands, Int8Work
from gpufsa.workloads.kernels.matmul.work import MatmulKernel

# The bytes that are loaded together.
CHUNK = 16


class ChunkKernel(MatmulKernel):
    """Its template counts the chunks along the depth in the C variable `kc`."""

    work: Int8Operands

    def __init__(self, work: Int8Work, schedule: Any) -> None:
        super().__init__(Int8Operands(work, centred=False), schedule)
        self.dot_form = "ptx" if work.target.has_dp4a else "c"

    @property
    def chunks(self) -> Size:
        """How far `kc` counts."""
        raise NotImplementedError

    def pack(self) -> Constant:
        return self.work.packed(
            1,
            4 * CHUNK,
            lambda b: b.reshape(len(b), -1, CHUNK, b.shape[2]).swapaxes(2, 3),
            "chunks",
            DataType.S8,
        )

    def chunk(self, name: str, i: Size, block: Block) -> str:
        return read_chunk(self.work, name, self.batch, i, var("kc", self.chunks) * CHUNK, block)


class Run(NamedTuple):
    """Aligned bytes of a tensor from `start`.

    Unless they are `in_depth` they count as nothing, and unless `inside` as the signed byte `zero`.
    """

    tensor: Tensor
    start: Size
    in_depth: Expr
    inside: Expr
    zero: Expr


def aligned_run(work: Int8Operands, name: str, batch: Size, i: Size, k: Size, width: int) -> Run | None:
    """So many bytes of row or column i of an operand, if they lie side by side and are aligned."""
    factor, k = work.factors[name], k + lane(width)
    parts = factor.byte, factor.inside, factor.signed(factor.zero)
    load, inside, zero = (work.at(name, e, batch, i, k) for e in parts)
    if load.op != "load" or not lane_of(load):
        return None
    start = run_start(work.storage.offset(load.attr, load.args))
    inside, in_depth = same_in_all_lanes(inside), same_in_all_lanes(expr.as_expr(k < work.depth))
    if start is None or not is_multiple(start, width) or lane_of(inside, in_depth):
        return None
    return Run(load.attr, start, in_depth, inside, zero)


def read_chunk(work: Int8Operands, name: str, batch: Size, i: Size, first: Size, block: Block) -> str:
    """A chunk of row or column i as an int4 of signed bytes, in the widest loads that there are."""
    factor = work.factors[name]
    for width in (CHUNK, 4):
        runs = [aligned_run(work, name, batch, i, first + start, width) for start in range(0, CHUNK, width)]
        if all(runs):
            return f"(int4)({', '.join(_read(run, width, factor.shift, block) for run in runs if run)})"
    values = []
    for k in (first + j for j in range(CHUNK)):
        byte = work.at(name, factor.signed(factor.padded), batch, i, k)
        values.append(f"(char){block.value(expr.select(k < work.depth, byte, 0))}")
    return f"as_int4((char16)({', '.join(values)}))"


def _read(run: Run, width: int, shift: int, block: Block) -> str:
    ctype, result = "int4" if width == CHUNK else "int", block.kernel.fresh("words")
    block.lines.append(f"{ctype} {result} = 0;")
    with block.scope(f"if ({block.value(run.in_depth)})"):
        with block.scope(f"if ({block.value(run.inside)})"):
            pointer = (
                f"(global const {ctype} *)({block.kernel.buffer(run.tensor)} + ({block.index(run.start)}))"
            )
            block.lines.append(f"{result} = *{pointer}{' ^ (int)0x80808080' if shift else ''};")
        if run.inside.op != "const" or not run.inside.value:
            with block.scope("else"):
                block.lines.append(f"{result} = as_int(({block.value(run.zero)} & 255) * 0x01010101u);")
    return result

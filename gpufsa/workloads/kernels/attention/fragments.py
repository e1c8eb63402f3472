"""What the attention kernels on NVIDIA's tensor cores share. A warp has sixteen queries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Size, ceil_div, hint, round_up, same
from gpufsa.core.types import DataType
from gpufsa.workloads.kernels.attention.work import AttentionKernel, AttentionWork, Schedule
from gpufsa.workloads.kernels.codegen.lanes import lane
from gpufsa.workloads.kernels.family import LocalArray, Store, var
from gpufsa.workloads.kernels.matmul import staging
from gpufsa.workloads.kernels.matmul.staging import CHUNK_BYTES, Chunk


def operand_type(work: AttentionWork) -> DataType | None:
    """Attention widens a model's halves only to sum their products in float32, as tensor cores do."""
    operands = work.attention.query, work.attention.key, work.matmul.b
    widened = all(e.op == "cast" and e.args[0].dtype is DataType.F16 for e in operands)
    # A head shorter than one instruction gains nothing for the rounding of its weights.
    if widened and work.target.has_tensor_cores and work.head >= 16:
        return DataType.F16
    return staging.operand_type(work)


class Tile(NamedTuple):
    """`lines` queries, keys or values of `chunks` each. The one of line `at` is a `chunk`."""

    lines: int
    chunks: int
    chunk: Chunk


class FragmentAttention(AttentionKernel):
    """Local memory holds the queries, and then two stages of keys and values: one fills while one is used.

    A line is a `multiple` of chunks of 16 bytes, and takes the room of `padding` more.
    """

    on_tensor_cores = True
    alignment = 16

    def __init__(self, work: AttentionWork, schedule: Schedule, multiple: int, padding: int) -> None:
        super().__init__(work, schedule)
        self.dtype = operand_type(work) or DataType.F32
        self.half, self.width = self.dtype is DataType.F16, CHUNK_BYTES // self.dtype.itemsize
        self.key_chunks = round_up(ceil_div(work.head, self.width), multiple)
        self.value_chunks = round_up(round_up(hint(work.columns), 16) // self.width, multiple)
        self._key_pitch, self._value_pitch = self.key_chunks + padding, self.value_chunks + padding
        self._stage = schedule.keys * (self._key_pitch + self._value_pitch)
        # The fragments of a warp's sums and of its scores, which are eight columns wide.
        self.sums, self.scores = range(self.value_chunks * self.width // 8), range(schedule.keys // 8)
        self.has_one_step = same(self.steps, 1)
        self.has_partial_tile = not same(work.depth % schedule.keys, 0)

    @property
    def sizes(self) -> dict[str, Size]:
        pitches = {"KEY_PITCH": self._key_pitch, "VALUE_PITCH": self._value_pitch}
        return super().sizes | pitches | {"STEPS": self.steps, "STAGE": self._stage}

    @property
    def local_arrays(self) -> list[LocalArray]:
        chunks = self.schedule.queries * self._key_pitch + self._stage * (2 - self.has_one_step)
        return [LocalArray("uint4", "tiles", (chunks,), self.alignment)]

    @property
    def is_legal(self) -> bool:
        """Whether its tiles fit local memory, and it has a warp for every sixteen queries."""
        fits = self.local_bytes <= self.work.target.static_local_bytes
        return fits and self.schedule.threads == 2 * self.schedule.queries

    def _tile(self, hook: Callable[..., Expr], extent: Size, lines: int, chunks: int) -> Tile:
        value = hook(self.batch, var("at", extent), var("chunk", chunks) * self.width + lane(self.width))
        # Float32 passes through registers, where it is rounded to tf32.
        copy = staging.copy_of(value, self.work.storage, self.dtype) if self.half else None
        return Tile(lines, chunks, copy or partial(staging.narrowed, value, self.dtype))

    @property
    def queries(self) -> Tile:
        return self._tile(self.work.query, self.work.rows, self.schedule.queries, self.key_chunks)

    @property
    def keys(self) -> Tile:
        return self._tile(self.work.key, self.work.depth, self.schedule.keys, self.key_chunks)

    @property
    def values(self) -> Tile:
        return self._tile(self.work.value, self.work.depth, self.schedule.keys, self.value_chunks)

    def result(self, fragment: int) -> Store:
        return self.work.store(self.batch, self.m, fragment * 8 + var("t", 4) * 2 + lane(2))

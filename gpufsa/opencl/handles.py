"""Tensors that are on a device."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gpufsa.core.types import DataType


@dataclass(eq=False, slots=True)
class TensorHandle:
    """A row-major tensor in device memory.

    It may lie on an array. That is its `home` if it is to become a run's result, and its `window` if it is
    only on loan until the run ends.
    """

    buffer: Any
    shape: tuple[int, ...]
    dtype: DataType
    home: Any = None
    window: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

"""Tensors in onnxruntime's memory: row-major, with types narrower than a byte packed."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from gpufsa.core.types import DataType
from gpufsa.layer_support.onnx_types import from_raw_data, raw_length


def array_at(address: int, shape: Sequence[int], dtype: DataType) -> Any:
    """A view of the memory, or for a packed type a copy."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if dtype.bits < 8:
        return from_raw_data(ctypes.string_at(address, raw_length(dtype, shape)), dtype, shape)
    return _array_over(address, tuple(shape), dtype.numpy)


@functools.lru_cache(256)
def _array_over(address: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """Runs tend to use the same addresses. A view holds no data, so an old one is as good as a new one."""
    return np.ndarray(shape, dtype, _view(address, math.prod(shape) * dtype.itemsize, _WRITABLE))


def write_at(address: int, array: Any) -> None:
    dtype = DataType.from_numpy(array.dtype)
    if dtype.bits < 8:
        packed = onnx.numpy_helper.from_array(array).raw_data
        ctypes.memmove(address, packed, len(packed))
    else:
        array_at(address, array.shape, dtype)[...] = array


# A ctypes array would do, but each new length makes a class.
_WRITABLE = 0x200
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

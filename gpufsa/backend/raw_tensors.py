"""Tensors in onnxruntime's memory: row-major, with types narrower than a byte packed."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gpufsa.core.types import DataType


def array_at(address: int, shape: Sequence[int], dtype: DataType) -> Any:
    """A view of the memory, or for a packed type a copy."""
    nbytes = -(-math.prod(shape) * dtype.bits // 8)
    if not nbytes:
        return np.empty(shape, dtype.numpy)
    if dtype.bits < 8:
        data = ctypes.string_at(address, nbytes)
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=dtype.code, dims=shape, raw_data=data))
    return np.ndarray(shape, dtype.numpy, _view(address, nbytes, _WRITABLE))


def write_at(address: int, array: Any) -> None:
    dtype = DataType.from_numpy(array.dtype)
    if dtype.bits < 8:
        packed = ir.Tensor(array).tobytes()
        ctypes.memmove(address, packed, len(packed))
    else:
        array_at(address, array.shape, dtype)[...] = array


# A ctypes array would do, but each new length makes a class.
_WRITABLE = 0x200
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

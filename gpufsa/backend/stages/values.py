"""The values of a run: each is a NumPy array, a tensor on the device, a list of those, or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpufsa.core.types import DataType
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.queue import Queue

RunValue = Any


def dtype_of(value: RunValue) -> DataType:
    return as_data_type(value.dtype)


def as_data_type(dtype: Any) -> DataType:
    """The type of a tensor on the device, or of an array."""
    return dtype if isinstance(dtype, DataType) else DataType.from_numpy(dtype)


def on_host(queue: Queue, value: RunValue) -> Any:
    if isinstance(value, list):
        return [on_host(queue, item) for item in value]
    return queue.download(value) if isinstance(value, TensorHandle) else value


def on_device(queue: Queue, value: RunValue) -> TensorHandle:
    return value if isinstance(value, TensorHandle) else queue.upload(value)


def boxed(maps: Any) -> Any:
    """A map, or a list of them, as it travels between stages: the one element of an array."""
    box = np.empty((), object)
    box[()] = maps
    return box


def unboxed(array: Any) -> Any:
    """What `boxed` was given. Other arrays stay as they are."""
    is_box = array.dtype == object and array.ndim == 0 and isinstance(array.item(), dict | list)
    return array.item() if is_box else array

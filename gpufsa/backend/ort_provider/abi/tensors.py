"""The inputs and outputs of a fused node, as arrays over ONNX Runtime's own memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_int64, c_size_t
from typing import Any

from gpufsa.backend.ort_provider.abi.api import Api
from gpufsa.backend.raw_tensors import array_at
from gpufsa.core.types import DataType


def locate(api: Api, value: int) -> tuple[int, list[int], DataType]:
    """The address, shape and type of an OrtValue's tensor."""
    code, sizes, rank, address = ctypes.c_int(), ctypes.POINTER(c_int64)(), c_size_t(), c_size_t()
    api.GetTensorElementTypeAndShapeDataReference(value, byref(code), byref(sizes), byref(rank))
    api.GetTensorData(value, byref(address))
    return address.value, sizes[: rank.value], DataType.from_onnx(code.value)


class Call:
    """One run of a fused node. What it hands out is valid until the run returns."""

    def __init__(self, api: Api, context: int) -> None:
        self._api, self._context = api, context

    def input(self, position: int) -> Any:
        value = c_size_t()
        self._api.KernelContext_GetInput(self._context, position, byref(value))
        return array_at(*locate(self._api, value.value))

    def output(self, position: int, shape: Sequence[int]) -> int:
        """Have an output allocated, and return its address."""
        value, address, sizes = c_size_t(), c_size_t(), (c_int64 * len(shape))(*shape)
        self._api.KernelContext_GetOutput(self._context, position, sizes, len(shape), byref(value))
        self._api.GetTensorMutableData(value.value, byref(address))
        return address.value

"""The inputs and outputs of a fused node, as arrays over ONNX Runtime's own memory."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int64, c_size_t
from typing import Any

from gpufsa.backend.ort_provider.abi.api import Api
from gpufsa.backend.raw_tensors import array_at
from gpufsa.core.types import DataType

_WORD = ctypes.sizeof(c_size_t)


class Tensors:
    """Finds the memory of OrtValues, for one thread at a time.

    A run leaves the processor's caches cold, so this makes few objects: ONNX Runtime writes its
    answers to the same four words each time.
    """

    def __init__(self, api: Api) -> None:
        self._api, self._words = api, (c_size_t * 4)()
        self._at = [ctypes.addressof(self._words) + i * _WORD for i in range(4)]
        self._code = ctypes.c_int.from_buffer(self._words)
        self._sizes = ctypes.POINTER(c_int64).from_buffer(self._words, _WORD)
        self._shape = functools.lru_cache(64)(lambda shape: (c_int64 * len(shape))(*shape))

    def locate(self, value: int) -> tuple[int, tuple[int, ...], DataType]:
        """The address, shape and type of an OrtValue's tensor."""
        code, sizes, rank, address = self._at
        self._api.GetTensorElementTypeAndShapeDataReference(value, code, sizes, rank)
        self._api.GetTensorData(value, address)
        return self._words[3], tuple(self._sizes[: self._words[2]]), DataType.from_onnx(self._code.value)

    def input(self, context: int, position: int) -> Any:
        """An input of a fused node's run, valid until that run returns."""
        self._api.KernelContext_GetInput(context, position, self._at[3])
        return array_at(*self.locate(self._words[3]))

    def output(self, context: int, position: int, shape: tuple[int, ...]) -> int:
        """Have an output allocated, and return its address."""
        self._api.KernelContext_GetOutput(context, position, self._shape(shape), len(shape), self._at[3])
        self._api.GetTensorMutableData(self._words[3], self._at[3])
        return int(self._words[3])

"""Element types, tensor metadata and the answer to a support query."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gpufsa.core.errors import InputError, UnsupportedError


class DataType(enum.Enum):
    """An element type: its ONNX number, NumPy type, kind and width in bits.

    Kinds are b(ool), i(nteger), u(nsigned), f(loat), q(uantised) and o(ther). Types
    narrower than a byte take one byte per element, as they do in NumPy.
    """

    F32 = (1, np.float32, "f", 32)
    U8 = (2, np.uint8, "u", 8)
    S8 = (3, np.int8, "i", 8)
    U16 = (4, np.uint16, "u", 16)
    S16 = (5, np.int16, "i", 16)
    S32 = (6, np.int32, "i", 32)
    S64 = (7, np.int64, "i", 64)
    STRING = (8, object, "o", 0)
    BOOL = (9, np.bool_, "b", 8)
    F16 = (10, np.float16, "f", 16)
    F64 = (11, np.float64, "f", 64)
    U32 = (12, np.uint32, "u", 32)
    U64 = (13, np.uint64, "u", 64)
    COMPLEX64 = (14, np.complex64, "o", 64)
    COMPLEX128 = (15, np.complex128, "o", 128)
    BF16 = (16, ml_dtypes.bfloat16, "f", 16)
    F8E4M3FN = (17, ml_dtypes.float8_e4m3fn, "f", 8)
    F8E4M3FNUZ = (18, ml_dtypes.float8_e4m3fnuz, "f", 8)
    F8E5M2 = (19, ml_dtypes.float8_e5m2, "f", 8)
    F8E5M2FNUZ = (20, ml_dtypes.float8_e5m2fnuz, "f", 8)
    U4 = (21, ml_dtypes.uint4, "u", 4)
    S4 = (22, ml_dtypes.int4, "i", 4)
    F4E2M1 = (23, ml_dtypes.float4_e2m1fn, "f", 4)
    F8E8M0 = (24, ml_dtypes.float8_e8m0fnu, "f", 8)
    U2 = (25, ml_dtypes.uint2, "u", 2)
    S2 = (26, ml_dtypes.int2, "i", 2)
    F6E2M3 = (27, ml_dtypes.float6_e2m3fn, "f", 6)
    F6E3M2 = (28, ml_dtypes.float6_e3m2fn, "f", 6)
    QASYMM8 = (-1, np.uint8, "q", 8)
    QASYMM8_SIGNED = (-2, np.int8, "q", 8)
    QSYMM8 = (-3, np.int8, "q", 8)
    QSYMM16 = (-4, np.int16, "q", 16)
    QSYMM8_PER_CHANNEL = (-5, np.int8, "q", 8)
    QS8 = (-6, np.int8, "q", 8)
    QS16 = (-7, np.int16, "q", 16)

    def __init__(self, code: int, numpy: Any, kind: str, bits: int) -> None:
        self.code = code
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.kind = kind
        self.bits = bits
        self.itemsize = self.numpy.itemsize
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_quantised = kind == "q"

    def __str__(self) -> str:
        if self.is_quantised:
            return self.name
        return "string" if self is DataType.STRING else self.numpy.name

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    @staticmethod
    def from_onnx(code: int) -> DataType:
        """The type with this number in ONNX's TensorProto."""
        if code not in _BY_CODE:
            raise UnsupportedError(f"ONNX has no element type number {code}")
        return _BY_CODE[code]

    @staticmethod
    def from_numpy(dtype: Any) -> DataType:
        """The plain (not quantised) type that a NumPy type holds."""
        dtype = np.dtype(dtype)
        if dtype.kind in "US":
            return DataType.STRING
        if not dtype.isnative:
            dtype = dtype.newbyteorder()
        if dtype not in _BY_NUMPY:
            raise InputError(f"ONNX has no element type like NumPy's {dtype}")
        return _BY_NUMPY[dtype]

    @property
    def storage(self) -> DataType:
        """The plain type that holds this type's raw values."""
        return _BY_NUMPY[self.numpy]

    @property
    def lowest(self) -> float:
        """The least value: minus infinity for floats."""
        if self.is_float:
            return -np.inf
        return -(1 << self.bits - 1) if self.storage.kind == "i" else 0

    @property
    def highest(self) -> float:
        """The greatest value: infinity for floats."""
        if self.is_float:
            return np.inf
        return 1 if self is DataType.BOOL else self.lowest + (1 << self.bits) - 1


_BY_CODE = {t.code: t for t in DataType if t.code > 0}
_BY_NUMPY = {t.numpy: t for t in _BY_CODE.values()}

Dim = int | str | None


def show_shape(shape: Any) -> str:
    """A shape as errors and reports print it: 1x3x224x224."""
    return "x".join("?" if d is None else str(d) for d in shape) if len(shape) else "scalar"


@dataclass(frozen=True)
class TensorInfo:
    """What is known of a tensor without its data. A dynamic size is a name or None.

    A quantised value is (raw - zero_point) * scale; per-channel types have a scale for
    each index of `axis`.
    """

    shape: tuple[Dim, ...]
    dtype: DataType = DataType.F32
    scale: float | tuple[float, ...] | None = None
    zero_point: int = 0
    axis: int = 0

    def __post_init__(self) -> None:
        dims = tuple(d if d is None or isinstance(d, str) else int(d) for d in self.shape)
        object.__setattr__(self, "shape", dims)
        if np.asarray(self.scale).ndim:
            object.__setattr__(self, "scale", tuple(np.ravel(np.array(self.scale)).tolist()))

    def __str__(self) -> str:
        return f"{self.dtype} {show_shape(self.shape)}"


@dataclass(frozen=True)
class Status:
    """Whether an operator is accepted; if so its outputs, if not the reason."""

    ok: bool
    reason: str = ""
    outputs: tuple[TensorInfo, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

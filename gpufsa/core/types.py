"""Element types, tensor metadata and the answer to a support query."""

from __future__ import annotations

import enum
from collections.abc import Iterable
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

    # Members are equal only to themselves, and Enum's own hash is a call into Python.
    __hash__ = object.__hash__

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
        if known := _BY_NUMPY.get(dtype):
            return known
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


_BYTE = np.dtype(np.uint8)
_BY_CODE = {t.code: t for t in DataType if t.code > 0}
_BY_NUMPY = {t.numpy: t for t in _BY_CODE.values()}

Dim = int | str | None
# Kernels index with 32 bits; the margin is for tiles that overhang an edge.
MAX_ELEMENTS = 2**31 - 2**20


def bytes_of(array: Any) -> Any:
    """An array's bytes in row-major order, with no copy if it lies so."""
    # The buffer protocol does not know the types of ml_dtypes.
    return array.ravel().view(_BYTE)


def show_shape(shape: Any) -> str:
    """A shape as errors and reports print it: 1x3x224x224."""
    return "x".join("?" if d is None else str(d) for d in shape) if len(shape) else "scalar"


def tensor_type(dtype: object, shape: Iterable[object]) -> str:
    """float32[batch, sequence, 768]: named axes would run together in the form 1x3x224x224."""
    return f"{dtype}[{', '.join('?' if size is None else str(size) for size in shape)}]"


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
        text = f"{self.dtype} {show_shape(self.shape)}"
        if isinstance(self.scale, tuple):
            return f"{text} (scales on axis {self.axis})"
        return text if self.scale is None else f"{text} (scale {self.scale}, zero point {self.zero_point})"

    def fixed_shape(self) -> list[int]:
        sizes = [size for size in self.shape if isinstance(size, int)]
        if len(sizes) != len(self.shape):
            raise InputError(f"it needs a fixed shape, not {show_shape(self.shape)}")
        return sizes

    def check(self) -> None:
        """Raise unless the sizes and the quantisation make sense for the type."""
        if not isinstance(self.dtype, DataType):
            raise InputError(f"the type {self.dtype!r} is not a gpufsa.DataType")
        if any(isinstance(size, int) and size < 0 for size in self.shape):
            raise InputError(f"the shape {show_shape(self.shape)} has a negative size")
        if problem := self._zero_point_problem() or self._scale_problem():
            raise InputError(f"{self.dtype} {problem}")

    def _zero_point_problem(self) -> str:
        dtype = self.dtype
        if dtype not in (DataType.QASYMM8, DataType.QASYMM8_SIGNED):
            return "has no zero point" if self.zero_point else ""
        fits = self.zero_point in range(int(dtype.lowest), int(dtype.highest) + 1)
        return "" if fits else f"cannot hold the zero point {self.zero_point}"

    def _scale_problem(self) -> str:
        dtype, scale = self.dtype, self.scale
        if scale is None:
            return "needs a scale" if dtype.is_quantised else ""
        # A bias may state the scale that it has anyway.
        if not (dtype.is_quantised or dtype is DataType.S32):
            return "has no scale"
        limits, scales = np.finfo(np.float32), np.array(scale)
        if scales.dtype.kind not in "iuf" or not np.all((scales >= limits.tiny) & (scales <= limits.max)):
            return "needs scales that are positive and finite in float32"
        if dtype is DataType.QSYMM8_PER_CHANNEL:
            in_range = -len(self.shape) <= self.axis < len(self.shape)
            fits = in_range and isinstance(scale, tuple) and len(scale) == self.shape[self.axis]
            return "" if fits else f"needs a scale for each index of axis {self.axis}"
        if isinstance(scale, tuple):
            return "has a single scale" if dtype.is_quantised else ""
        if dtype in (DataType.QS8, DataType.QS16) and scale not in [2.0**-p for p in range(dtype.bits)]:
            return f"needs the scale 2^-p, for p from 0 to {dtype.bits - 1} fractional bits"
        return ""


@dataclass(frozen=True)
class Status:
    """Whether an operator is accepted; if so its outputs, if not the reason."""

    ok: bool
    reason: str = ""
    outputs: tuple[TensorInfo, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

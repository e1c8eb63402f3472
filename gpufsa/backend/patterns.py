"""Which run-time values a plan serves, and the symbols that they bind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gpufsa.core.sizes import Index, Scope, Size, Symbol, atom_of
from gpufsa.core.tensor import Input, Tensor
from gpufsa.core.types import DataType

# A run-time value is a NumPy array, a TensorHandle, a list of those, or None.
RunValue = Any
Bindings = dict[Symbol, int]


def dtype_of(value: RunValue) -> DataType:
    dtype = value.dtype
    return dtype if isinstance(dtype, DataType) else DataType.from_numpy(dtype)


class Describer:
    """Turns run-time values into input tensors, with symbols for the sizes that may change."""

    def __init__(self, scope: Scope, seen: dict[Hashable, int | None]) -> None:
        self._scope = scope
        # The size that each place has had so far; None once it has had several.
        self._seen = seen
        self._symbols: dict[tuple[Hashable, int], Index] = {}

    def size(self, label: Hashable, value: int) -> Size:
        """A symbol for a value. The same label and value give the same symbol."""
        if not 2 <= value < 2**31 - 1:
            return value
        if (label, value) not in self._symbols:
            name = label if isinstance(label, str) else f"n{len(self._scope.values)}"
            self._symbols[label, value] = self._scope.symbol(name, value)
        return self._symbols[label, value]

    def describe(self, place: Hashable, value: RunValue, declared: Sequence[Any] | None) -> Any:
        """Declared dynamic axes are symbols at once, and others once they are seen to change."""
        if value is None:
            return None
        if isinstance(value, list):
            return [self.describe((place, "item"), item, None) for item in value]
        if declared is None or len(declared) != len(value.shape):
            declared = value.shape
        sizes: list[Size] = []
        for axis, (size, dim) in enumerate(zip(value.shape, declared, strict=True)):
            if self._seen.setdefault((place, axis), size) != size:
                self._seen[place, axis] = None
            fixed = isinstance(dim, int) and self._seen[place, axis] is not None
            sizes.append(size if fixed else self.size(dim if isinstance(dim, str) else (place, axis), size))
        return Input(sizes, dtype_of(value))


def match_sizes(pattern: Sequence[Size], numbers: Sequence[int], bindings: Bindings) -> bool:
    if len(pattern) != len(numbers):
        return False
    for size, number in zip(pattern, numbers, strict=True):
        if isinstance(size, int):
            if size != number:
                return False
        elif not 2 <= number < 2**31 - 1 or bindings.setdefault(atom_of(size), number) != number:  # type: ignore[arg-type]
            return False
    return True


def match(pattern: Any, value: RunValue, bindings: Bindings, data: dict[Tensor, RunValue]) -> bool:
    """Whether a value fits what `describe` made. It binds the symbols, and the tensors' data."""
    if pattern is None or value is None:
        return pattern is value
    if isinstance(pattern, list) or isinstance(value, list):
        if not (isinstance(pattern, list) and isinstance(value, list) and len(pattern) == len(value)):
            return False
        return all(match(p, v, bindings, data) for p, v in zip(pattern, value, strict=True))
    data[pattern] = value
    return pattern.dtype is dtype_of(value) and match_sizes(pattern.shape, value.shape, bindings)


def match_contents(pattern: Any, array: Any, bindings: Bindings) -> bool:
    """Whether data fits the sizes, or equals the array, that a plan was made for."""
    if isinstance(pattern, np.ndarray):
        return bool(pattern.tobytes() == array.tobytes())
    return match_sizes(pattern, array.ravel().tolist(), bindings)

"""Whether a variant serves the values of a run, and the symbols that they bind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpufsa.backend.stages.values import RunValue, as_data_type
from gpufsa.backend.stages.variant import Pattern, Variant
from gpufsa.core.formulas import TESTS, Bindings, Numbers


def is_symbolic(number: int) -> bool:
    """Whether a symbol may stand for a number. Sizes of 0 and 1 change what operators mean."""
    return 2 <= number < 2**31 - 1


def pattern_of(value: RunValue) -> Pattern:
    """A value's own type and shape."""
    if value is None or isinstance(value, list):
        return Pattern("none" if value is None else "sequence")
    return _tensor_pattern(value.dtype, value.shape)


@functools.lru_cache(256)
def _tensor_pattern(dtype: Any, shape: tuple[int, ...]) -> Pattern:
    """A decoder's caches are all alike, and finding a pattern again is quicker than making one."""
    return Pattern("tensor", as_data_type(dtype).code, shape)


def _match(sizes: Sequence[int | str], numbers: Sequence[Any], bindings: Bindings) -> bool:
    if len(sizes) != len(numbers):
        return False
    for size, number in zip(sizes, numbers, strict=True):
        if isinstance(size, str):
            if not is_symbolic(number) or bindings.setdefault(size, number) != number:
                return False
        elif size != number:
            return False
    return True


def bind(
    variant: Variant, arrivals: Sequence[Pattern], read: Callable[[int], Any], earlier: Bindings
) -> Bindings | None:
    """The `earlier` symbols and the variant's own, or None if it does not serve this run.

    `read` gives the contents of a register.
    """
    bindings = dict(earlier)
    # A decoder has many caches that are all alike.
    for wanted, given in set(zip(variant.arrivals, arrivals, strict=True)):
        if wanted[:2] != given[:2] or not _match(wanted.shape, given.shape, bindings):
            return None
    for register, sizes, data in variant.contents:
        array = read(register)
        if not (
            array.tobytes().hex() == data
            if sizes is None
            else _match(sizes, array.ravel().tolist(), bindings)
        ):
            return None
    numbers = Numbers(variant.formulas, bindings)
    passes = all(TESTS[op](numbers[formula], 0) == answer for op, formula, answer in variant.guards)
    return bindings if passes else None

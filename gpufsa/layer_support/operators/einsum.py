"""Einsum, as a chain of contractions of two operands each."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpufsa.core import expr
from gpufsa.core.expr import Expr
from gpufsa.core.sizes import Shape, Size, hint, product, require
from gpufsa.core.tensor import Contraction, Map, Tensor, broadcast_shapes
from gpufsa.layer_support.registry import NUMBERS, operator
from gpufsa.layer_support.tools import astype, widened

# A letter, or for an axis of the ellipsis its place from the end, from -1 down.
Label = str | int
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Operand(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]

    def at(self, places: Mapping[Label, Size]) -> Expr:
        return self.tensor[[places[label] for label in self.labels]]


def _labels(term: str, ellipsis: int) -> list[Label]:
    parts = _TERM.fullmatch(term)
    require(parts, f"{term!r} is not letters around at most one ellipsis")
    assert parts is not None
    return [*parts[1], *range(-ellipsis if parts[2] else 0, 0), *parts[3]]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Operand], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(tensors), f"{equation!r} has {len(terms)} terms for {len(tensors)} inputs")
    operands = []
    for term, tensor in zip(terms, tensors, strict=True):
        operands.append(_Operand(tensor, _labels(term, tensor.rank - len(term.replace("...", "")))))
        require(len(operands[-1].labels) == tensor.rank, f"{term!r} does not name the axes of {tensor.info}")
    known = _union(operands)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, sum(isinstance(label, int) for label in known))
    require(
        len(set(output) & set(known)) == len(output), f"{right!r} repeats an axis, or has one of no input"
    )
    return operands, output


def _union(operands: Iterable[_Operand]) -> list[Label]:
    return list(dict.fromkeys(label for operand in operands for label in operand.labels))


def _combine(operands: Sequence[_Operand], kept: Sequence[Label], sizes: Mapping[Label, Size]) -> _Operand:
    """One operand, or the product of two, summed over the labels that are not kept."""
    summed = [label for label in _union(operands) if label not in kept]
    shape, depth = ([sizes[label] for label in labels] for labels in (kept, summed))

    def factors(i: Shape, k: Shape) -> tuple[Expr, Expr]:
        places = dict(zip((*kept, *summed), (*i, *k), strict=True))
        return operands[0].at(places), operands[-1].at(places)

    if len(operands) == 2:
        return _Operand(Contraction(shape, depth, factors), kept)
    return _Operand(Map(shape, lambda i: expr.reduce("sum", depth, lambda k: factors(i, k)[0])), kept)


@operator("Einsum", types=NUMBERS)
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    operands, output = _parse(equation, [widened(tensor) for tensor in (first, *others)])
    sizes: dict[Label, Size] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])

    def needed(*chosen: int) -> list[Label]:
        """The labels of some operands that the others or the output have too."""
        later = {*output, *_union(o for k, o in enumerate(operands) if k not in chosen)}
        return [label for label in _union(operands[k] for k in chosen) if label in later]

    for k, operand in enumerate(operands):
        if set(operand.labels) != set(needed(k)):
            operands[k] = _combine([operand], needed(k), sizes)
    while len(operands) > 2:
        # The pair with the smallest result goes first.
        pairs = itertools.combinations(range(len(operands)), 2)
        a, b = min(pairs, key=lambda pair: hint(product(sizes[label] for label in needed(*pair))))
        operands[a] = _combine([operands[a], operands[b]], needed(a, b), sizes)
        del operands[b]
    # A constant is packed at load if it comes second.
    operands.sort(key=lambda operand: operand.tensor.constant)
    return astype(_combine(operands, output, sizes).tensor, first.dtype)

"""What a definition tells about a layer that the backend drives from the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gpufsa.core.graph import Graph
from gpufsa.core.sizes import Size, same
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import DataType
from gpufsa.layer_support.registry import Stepwise

# Makes a stand-in tensor, in whose shape None is a size that only a run can tell.
StandIn: TypeAlias = Callable[[Sequence["Size | None"], DataType], Tensor]
# A lowered value of which not even the type or rank is known.
UNKNOWN: Any = object()


@dataclass(frozen=True, eq=False)
class Held:
    """A sequence that a run holds as a list. One plan serves it at every length.

    `like` stands for its items while a model is analysed.
    """

    like: Any = UNKNOWN


@dataclass(frozen=True)
class Outline(Stepwise):
    """Lets an analysis see through a step.

    `arguments` are what `body` gets the first time. `results` takes what the body then
    yields, and gives stand-ins for the layer's outputs.
    """

    results: Callable[[list[Any], StandIn], Sequence[Any]]
    body: Graph | None = None
    arguments: Sequence[Any] = ()


def item_of(sequence: Any) -> Any:
    """Something like an item of a lowered sequence."""
    if isinstance(sequence, Held):
        return sequence.like
    return sequence[0] if isinstance(sequence, list) and sequence else UNKNOWN


def any_size(like: Any, new: StandIn) -> Any:
    """A stand-in that shares only the type and rank."""
    return new([None] * like.rank, like.dtype) if isinstance(like, Tensor) else UNKNOWN


def either(a: Any, b: Any, new: StandIn) -> Any:
    """A stand-in for a value that a run makes like one or the other."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and (a.dtype, a.rank) == (b.dtype, b.rank):
        return new([m if same(m, n) else None for m, n in zip(a.shape, b.shape, strict=True)], a.dtype)
    if isinstance(a, list | Held) and isinstance(b, list | Held):
        return Held(item_of(b) if item_of(a) is UNKNOWN else item_of(a))
    return UNKNOWN

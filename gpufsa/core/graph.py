"""Layers and graphs: a model with no trace of its file format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpufsa.core.types import DataType, Dim

if TYPE_CHECKING:
    from gpufsa.core.tensor import Constant


@dataclass(eq=False)
class Value:
    """An edge of a graph. Type and shape are what the model declares, where it does.

    `container` is "" for a tensor, else such as "seq", "optional" or "optional seq". A graph
    input that also has a `constant` uses it as its default.
    """

    name: str
    dtype: DataType | None = None
    shape: tuple[Dim, ...] | None = None
    container: str = ""
    constant: Constant | None = None


@dataclass(eq=False)
class Layer:
    """One use of an operator. Attributes are Python values, `Constant`s and `Graph`s.

    `version` is the opset of its domain; None means the newest. `parent` is the layer whose
    function body this one comes from. `source` is whatever the loader made it from.
    """

    op: str
    inputs: tuple[Value | None, ...] = ()
    outputs: tuple[Value | None, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    version: int | None = None
    parent: Layer | None = None
    source: Any = None

    def __str__(self) -> str:
        if self.parent:
            return str(self.parent)
        op = self.op if self.op.isidentifier() else repr(self.op)
        return f"{op} {self.name!r}" if self.name else op

    @property
    def origin(self) -> Layer:
        """The layer of the user's model that this one is, or is part of."""
        return self.parent.origin if self.parent else self

    @property
    def subgraphs(self) -> list[Graph]:
        return [a for a in self.attributes.values() if isinstance(a, Graph)]

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        """Its inputs, and what its subgraphs use from outer scopes."""
        outer = (value for graph in self.subgraphs for value in graph.outer)
        return tuple(dict.fromkeys([*filter(None, self.inputs), *outer]))


@dataclass(eq=False)
class Graph:
    """Layers in an order in which they can run."""

    inputs: list[Value]
    outputs: list[Value]
    layers: list[Layer]

    @property
    def outer(self) -> list[Value]:
        """The values that it reads from enclosing graphs."""
        own = {*self.inputs, *(value for layer in self.layers for value in layer.outputs)}
        used = [*(value for layer in self.layers for value in layer.reads), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own]

    def all_layers(self) -> Iterator[Layer]:
        """Its layers and those of its subgraphs."""
        for layer in self.layers:
            yield layer
            for graph in layer.subgraphs:
                yield from graph.all_layers()

"""Lowering on metadata alone: which layers can run, and what they yield."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gpufsa.core import expr
from gpufsa.core.errors import InputError, ModelError, UnsupportedError
from gpufsa.core.expr import Expr
from gpufsa.core.graph import Graph, Layer, Value
from gpufsa.core.host import MAX_ELEMENTS, HostValues, NeedsData
from gpufsa.core.sizes import Scope, Size, Undetermined, hint
from gpufsa.core.target import Target
from gpufsa.core.tensor import Input, Tensor
from gpufsa.core.types import DataType, Dim, Status
from gpufsa.layer_support.lowering import Lowering, check_known, tensors_in

# Stands in for every dynamic size; large enough to survive five halvings.
NOMINAL_SIZE = 64


class _StandIns(HostValues):
    """Gives a new symbol for every integer that only a run can tell."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(self._invent)
        self._scope = scope
        self._invented: dict[Tensor, list[Size]] = {}

    def _invent(self, tensor: Tensor) -> list[Size]:
        if not (tensor.dtype.is_integer and tensor.static and hint(tensor.size) <= MAX_ELEMENTS):
            raise Undetermined
        if tensor not in self._invented:
            names = (f"n{len(self._scope.values)}" for _ in range(hint(tensor.size)))
            self._invented[tensor] = [self._scope.symbol(name, NOMINAL_SIZE) for name in names]
        return self._invented[tensor]

    def expressions(self, tensor: Tensor) -> list[Expr]:
        try:
            return super().expressions(tensor)
        except NeedsData:
            return [expr.as_expr(size, tensor.dtype) for size in self._invent(tensor)]

    @property
    def read_back(self) -> list[Tensor]:
        return [tensor for tensor in self._invented if not isinstance(tensor, Input)]


class Analysis:
    """The status of each layer, found by lowering with symbols for what is not known.

    Where a result cannot be worked out, the model's declared type stands in; `infer` may
    add such declarations. Layers whose inputs stay unknown are judged by operator and
    attributes alone, and fully when they run.
    """

    def __init__(self, target: Target, infer: Callable[[], None] | None = None) -> None:
        self.scope = Scope(nominal=True)
        self._host = _StandIns(self.scope)
        self.lowering = Lowering(target, self._host, {})
        self.statuses: dict[Layer, Status] = {}
        # Layers that no backend could run, as opposed to those that only we cannot.
        self.malformed: set[Layer] = set()
        self._named: dict[str, Size] = {}
        self._infer = infer
        self._opaque: list[Tensor] = []

    def input(self, shape: Sequence[Dim], dtype: DataType) -> Input:
        """A tensor of a declared shape. Equal names are equal sizes."""
        sizes: list[Size] = []
        for dim in shape:
            if not isinstance(dim, int):
                name = dim or f"n{len(self.scope.values)}"
                if name not in self._named:
                    self._named[name] = self.scope.symbol(name, NOMINAL_SIZE)
            sizes.append(dim if isinstance(dim, int) else self._named[name])
        return Input(sizes, dtype)

    def graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            if not self.lowering.has(value):
                self._assume(value)
        for layer in graph.layers:
            self.layer(layer)

    def layer(self, layer: Layer) -> Status:
        try:
            self._lower(layer)
            outputs = tensors_in([self.lowering[value] for value in layer.outputs])
            status = Status(True, outputs=tuple(tensor.info for tensor in outputs))
        except (ModelError, UnsupportedError, InputError) as error:
            status = Status(False, str(error))
            if not isinstance(error, UnsupportedError):
                self.malformed.add(layer)
            self._pass_over(layer)
        self.statuses[layer] = status
        return status

    def stored(self, graph: Graph) -> list[Tensor]:
        """The tensors that a run of the graph hands to the host or to another stage."""
        outputs = tensors_in([self.lowering[value] for value in graph.outputs])
        return list(dict.fromkeys([*outputs, *self._opaque, *self._host.read_back]))

    def _lower(self, layer: Layer) -> None:
        pending = deque([layer])
        while pending:
            current = pending.popleft()
            try:
                if not all(map(self.lowering.has, current.reads)):
                    check_known(current)
                    self._check_declared(current)
                    raise Undetermined
                pending.extendleft(reversed(self.lowering.lower(current)))
            except (NeedsData, Undetermined):
                self._check_subgraphs(current)
                self._pass_over(current)
            except UnsupportedError as error:
                if current.origin is layer.origin and current.op == layer.op:
                    raise
                raise UnsupportedError(f"it contains {current.op}, where {error}") from error

    def _check_declared(self, layer: Layer) -> None:
        for value in filter(None, (*layer.inputs, *layer.outputs)):
            lacking = value.dtype is DataType.F64 and not self.lowering.target.fp64
            if value.dtype and (value.dtype.kind == "o" or lacking):
                raise UnsupportedError(f"tensors of type {value.dtype} are not supported here")

    def _check_subgraphs(self, layer: Layer) -> None:
        for graph in layer.subgraphs:
            self.graph(graph)
            for inner in graph.layers:
                # A branch that is never taken may well not fit the shapes.
                if not self.statuses[inner] and inner not in self.malformed:
                    raise UnsupportedError(f"it contains {inner}, where {self.statuses[inner].reason}")

    def _pass_over(self, layer: Layer) -> None:
        self._opaque += tensors_in([self.lowering[value] for value in layer.reads])
        for value in filter(None, layer.outputs):
            self.lowering.values.pop(value, None)
            self._assume(value, trust_sizes=False)

    def _assume(self, value: Value, trust_sizes: bool = True) -> None:
        if (value.dtype is None or value.shape is None) and self._infer and not trust_sizes:
            infer, self._infer = self._infer, None
            infer()
        if value.dtype and value.shape is not None and not value.container:
            # Exporters leave the example's sizes on intermediates, so only ranks count.
            shape: Any = value.shape if trust_sizes else [1 if d == 1 else None for d in value.shape]
            self.lowering.values[value] = self.input(shape, value.dtype)

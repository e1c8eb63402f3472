"""LayerSupport: whether one operator can run, asked of its definition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufsa.core.errors import Error, InputError
from gpufsa.core.graph import Layer, Value
from gpufsa.core.target import Target
from gpufsa.core.tensor import Constant, Tensor, constant
from gpufsa.core.types import DataType, Dim, Status, TensorInfo
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.calls import Call
from gpufsa.layer_support.onnx_graphs import schema_of
from gpufsa.layer_support.registry import definition_of

OutputInfo = TensorInfo | Sequence[TensorInfo] | None


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the operator API. `raw` holds the values as they are stored."""

    raw: Tensor
    info: TensorInfo

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.info.shape

    @property
    def dtype(self) -> DataType:
        return self.info.dtype


def check_info(info: TensorInfo, target: Target) -> None:
    """Raise unless a tensor like this can be on the device."""
    if not isinstance(info, TensorInfo):
        raise InputError(f"a TensorInfo is expected, not {type(info).__name__}")
    info.check()
    if info.dtype.kind == "o" or (info.dtype is DataType.F64 and not target.fp64):
        raise InputError(f"tensors of type {info.dtype} are not supported on this device")


def constant_operand(data: Any, info: TensorInfo | None, target: Target) -> Operand:
    """A copy of some data. With an info, it holds the raw values of that type."""
    tensor = constant(np.array(data))
    info = info or tensor.info
    check_info(info, target)
    if tensor.info != TensorInfo(info.shape, info.dtype.storage):
        raise InputError(f"the data is {tensor.info}, but {info} is stored as {info.dtype.storage}")
    return Operand(tensor, info)


def lower_call(
    analysis: Analysis,
    op: str,
    inputs: Sequence[Operand | None],
    output: OutputInfo,
    attributes: Mapping[str, Any],
) -> tuple[Status, list[Operand | None]]:
    """Lower one operator, named "Op" or "domain.Op", and check it against the outputs given.

    An output is None if only a run can tell what it is.
    """
    wanted = [] if output is None else list(output) if isinstance(output, Sequence) else [output]
    try:
        for info in wanted:
            check_info(info, analysis.lowering.target)
        layer, call = _layer(op, inputs, wanted, {k: _attribute(v) for k, v in attributes.items()})
    except Error as error:
        return Status(False, f"{op}: {error}."), []
    analysis.lowering.values.update((v, x.raw) for v, x in zip(layer.inputs, inputs, strict=True) if v and x)
    status = analysis.layer(layer)
    if not status:
        return Status(False, f"{layer}: {status.reason}."), []
    infos = status.outputs
    if call and call.like:
        infos = tuple(replace(call.like, shape=info.shape) for info in infos)
    for given, inferred in zip(wanted, infos, strict=False):
        if not _agree(given, inferred):
            return Status(False, f"{layer}: the output would be {inferred}, not {given}."), []
    raws = [analysis.lowering[value] for value in layer.outputs]
    known = len(infos) == len(raws) and all(isinstance(raw, Tensor) for raw in raws)
    return Status(True, outputs=infos), list(map(Operand, raws, infos)) if known else [None]


def _agree(given: TensorInfo, inferred: TensorInfo) -> bool:
    """An unnamed dynamic size stands for any."""
    sizes = tuple(b if a is None else a for a, b in zip(given.shape, inferred.shape, strict=False))
    return len(given.shape) == len(inferred.shape) and replace(given, shape=sizes) == inferred


def _layer(
    op: str, inputs: Sequence[Operand | None], wanted: Sequence[TensorInfo], attributes: dict[str, Any]
) -> tuple[Layer, Call | None]:
    domain, _, name = op.rpartition(".")
    values = tuple(Value(f"input {i}") if x else None for i, x in enumerate(inputs))
    layer = Layer(name, values, domain=domain, attributes=attributes)
    schema = schema_of(layer)
    count = len(wanted) or attributes.get("num_outputs") or len(attributes.get("split", ()))
    count = count or max(schema.min_output if schema else 1, 1)
    layer.outputs = tuple(Value(f"output {i}") for i in range(count))
    infos = [x.info if x else None for x in inputs]
    definition = definition_of(layer)
    if definition is None:
        if scaled := [info for info in infos if info and info.scale is not None]:
            raise InputError(f"inputs of type {scaled[0].dtype} are not supported")
        return layer, None
    plain = not any(info and info.dtype.is_quantised for info in [*infos, *wanted])
    if plain and wanted and "output_dtype" in definition.attributes:
        attributes.setdefault("output_dtype", wanted[0].dtype.code)
    activation = None if "activation" in definition.attributes else attributes.pop("activation", None)
    call = Call(definition, infos, wanted[0] if wanted else None, activation)
    layer.source = call.definition
    return layer, call


def _attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return constant(value.copy())
    if isinstance(value, DataType):
        return value.code
    return list(value) if isinstance(value, tuple) else value


class LayerSupport:
    """Answers from metadata alone: nothing is allocated or compiled."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def is_supported(
        self, op: str, inputs: Sequence[Any], output: OutputInfo = None, **attributes: Any
    ) -> Status:
        """Whether an operator is legal on these inputs.

        An input is a TensorInfo, None for one left out, or an array where its values matter,
        as for Reshape's shape. Outputs are inferred; those given are checked.
        """
        analysis = Analysis(self.target)
        try:
            operands = [self._operand(analysis, item) for item in inputs]
            if op == "Constant" and not attributes and isinstance(output, TensorInfo):
                attributes = {"value": self._any_data(output)}
        except Error as error:
            return Status(False, f"{op}: {error}.")
        return lower_call(analysis, op, operands, output, attributes)[0]

    def _operand(self, analysis: Analysis, item: Any) -> Operand | None:
        if isinstance(item, TensorInfo):
            check_info(item, self.target)
            return Operand(analysis.input(item.shape, item.dtype.storage), item)
        return None if item is None else constant_operand(item, None, self.target)

    def _any_data(self, info: TensorInfo) -> Constant:
        check_info(info, self.target)
        shape, dtype = info.fixed_shape(), info.dtype.storage
        return Constant(shape, dtype, lambda: np.zeros(shape, dtype.numpy))

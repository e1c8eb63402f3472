"""LayerSupport: whether one operator can run, asked of its definition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpufsa.core.errors import Error
from gpufsa.core.graph import Layer, Value
from gpufsa.core.target import Target
from gpufsa.core.tensor import Tensor, constant
from gpufsa.core.types import Status, TensorInfo
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.onnx_graphs import schema_of

OutputInfo = TensorInfo | Sequence[TensorInfo] | None


def lower_call(
    analysis: Analysis,
    op: str,
    inputs: Sequence[Tensor | None],
    output: OutputInfo,
    attributes: Mapping[str, Any],
) -> tuple[Status, list[Tensor]]:
    """Lower one operator, named "Op" or "domain.Op", and check it against the outputs given."""
    domain, _, name = op.rpartition(".")
    wanted = [] if output is None else [output] if isinstance(output, TensorInfo) else list(output)
    values = tuple(None if t is None else Value(f"input {i}") for i, t in enumerate(inputs))
    analysis.lowering.values.update((v, t) for v, t in zip(values, inputs, strict=True) if v)
    layer = Layer(name, values, domain=domain, attributes={k: _attribute(v) for k, v in attributes.items()})
    schema = schema_of(layer)
    count = len(wanted) or attributes.get("num_outputs") or len(attributes.get("split", ()))
    layer.outputs = tuple(
        Value(f"output {i}") for i in range(count or max(schema.min_output if schema else 1, 1))
    )
    status = analysis.layer(layer)
    if not status:
        return Status(False, f"{layer}: {status.reason}."), []
    for given, inferred in zip(wanted, status.outputs, strict=False):
        if given != inferred:
            return Status(False, f"{layer}: the output would be {inferred}, not {given}."), []
    return status, [analysis.lowering[value] for value in layer.outputs]


def _attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return constant(value)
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
            tensors = [_tensor(analysis, item) for item in inputs]
        except Error as error:
            return Status(False, f"{op}: {error}.")
        return lower_call(analysis, op, tensors, output, attributes)[0]


def _tensor(analysis: Analysis, item: Any) -> Tensor | None:
    if isinstance(item, TensorInfo):
        return analysis.input(item.shape, item.dtype)
    return None if item is None else constant(item)

"""The `onnx.backend` interface: `prepare`, `run_model`, `run_node` and `supports_device`.

The device "CPU", which is that interface's default, stands for gpufsa's default device, and
"CUDA" for a GPU. Other devices, and keyword options, are those of `InferenceSession`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from gpufsa.backend.session import InferenceSession
from gpufsa.core.errors import DeviceError, InputError
from gpufsa.opencl.discovery import open_device

__all__ = ["PreparedModel", "prepare", "run_model", "run_node", "supports_device"]


def _selector(device: Any) -> Any:
    return {"CPU": None, "CUDA": "gpu"}.get(device, device) if isinstance(device, str) else device


def _named(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(inputs) != len(names):
        raise InputError(f"The model has {len(names)} inputs, {list(names)}, but got {len(inputs)}.")
    return dict(zip(names, inputs, strict=True))


class PreparedModel(base.BackendRep):
    """A model that is ready to run, and its `session`."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Run on a list of inputs, a dict of them or a single array. Outputs index by place or name."""
        feeds = _named([argument.name for argument in self.session.get_inputs()], inputs)
        outputs = base.namedtupledict("Outputs", [argument.name for argument in self.session.get_outputs()])
        return outputs(*self.session.run(None, feeds, **options))


def supports_device(device: Any) -> bool:
    try:
        open_device(_selector(device))
    except (DeviceError, InputError):
        return False
    return True


def prepare(model: onnx.ModelProto, device: Any = "CPU", **options: Any) -> PreparedModel:
    # onnx's test runner passes its tolerances along with the options.
    options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
    return PreparedModel(InferenceSession(model, _selector(device), **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: Any = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: Any = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on an array per named input. Outputs are inferred, so `outputs_info` is not needed."""
    named = _named(list(filter(None, node.input)), inputs)
    feeds = {name: np.asarray(array) for name, array in named.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    version = opset_version or (1 if node.domain else onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
    return run_model(model, feeds, device, **options)

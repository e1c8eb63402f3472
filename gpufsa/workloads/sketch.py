"""Sketch: operators gathered by hand, to be fused and built as one workload."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpufsa.core.errors import InputError, UnsupportedError
from gpufsa.core.target import Target
from gpufsa.core.tensor import Input, Tensor, ancestors, constant
from gpufsa.core.types import Status, TensorInfo
from gpufsa.layer_support import support
from gpufsa.layer_support.analysis import Analysis
from gpufsa.layer_support.support import OutputInfo, lower_call
from gpufsa.opencl.discovery import open_device
from gpufsa.workloads.fusion import Fusion


def target_for(device: Any) -> Target:
    """The limits of a device choice; a Target stands for itself."""
    return device if isinstance(device, Target) else open_device(device).target


class LayerSupport(support.LayerSupport):
    """Says whether an operator can run on a device, and if not, why."""

    def __init__(self, device: Any = None) -> None:
        super().__init__(target_for(device))


class Sketch:
    """A small graph of operators that runs as a single kernel."""

    def __init__(self, device: Any = None) -> None:
        self.target = target_for(device)
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self._known: set[Tensor] = set()

    def input(self, info: TensorInfo) -> Tensor:
        sizes = [size for size in info.shape if isinstance(size, int)]
        if len(sizes) != len(info.shape):
            raise InputError(f"A sketch's input needs a fixed shape, not {info}.")
        self.inputs.append(Input(sizes, info.dtype))
        self._known.add(self.inputs[-1])
        return self.inputs[-1]

    def constant(self, data: Any) -> Tensor:
        tensor = constant(np.array(data))
        self._known.add(tensor)
        return tensor

    def validate_op(
        self, op: str, inputs: Sequence[Tensor | None], output: OutputInfo = None, **attributes: Any
    ) -> Status:
        """Whether an operator is supported and can join this sketch's kernel. It changes nothing."""
        return self._lower(op, inputs, output, attributes)[0]

    def create_op(
        self, op: str, inputs: Sequence[Tensor | None], output: OutputInfo = None, **attributes: Any
    ) -> Any:
        """Append an operator that `validate_op` accepts. Returns its output, or a tuple of several."""
        status, results = self._lower(op, inputs, output, attributes)
        if not status:
            raise UnsupportedError(status.reason)
        self._known.update(results)
        return results[0] if len(results) == 1 else tuple(results)

    def output(self, tensor: Tensor) -> None:
        if tensor not in self._known:
            raise InputError("The output is not a tensor of this sketch.")
        self.outputs.append(tensor)

    def _lower(
        self, op: str, inputs: Sequence[Tensor | None], output: OutputInfo, attributes: dict[str, Any]
    ) -> tuple[Status, list[Tensor]]:
        if not all(t is None or (isinstance(t, Tensor) and t in self._known) for t in inputs):
            return Status(False, f"{op}: an input is not a tensor of this sketch."), []
        status, results = lower_call(Analysis(self.target), op, inputs, output, attributes)
        if not status:
            return status, []
        own = set(self.inputs)
        if not all(results) or not all(
            t.static and (t in own or not isinstance(t, Input)) for t in ancestors(results)
        ):
            return Status(
                False, f"{op}: its output's shape depends on data; make those inputs constants."
            ), []
        fusion = Fusion(results, self.target)
        # One operator may need several kernels. What fails to fuse is an earlier one.
        earlier = set(ancestors(filter(None, inputs)))
        for tensor, reason in fusion.reasons.items():
            if (
                tensor in earlier
                and tensor not in results
                and (tensor in self._known or len(fusion.groups) > self._kernels(inputs))
            ):
                return Status(False, f"{op} cannot fuse with the {tensor.layer} before it: {reason}."), []
        return status, results

    def _kernels(self, inputs: Sequence[Tensor | None]) -> int:
        return len(Fusion(list(filter(None, inputs)), self.target).groups)

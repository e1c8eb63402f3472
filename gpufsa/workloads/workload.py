"""Workload: a sketch that has been built for a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl.array

from gpufsa.core.errors import InputError
from gpufsa.core.evaluate import evaluate
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import show_shape
from gpufsa.opencl.handles import TensorHandle
from gpufsa.workloads.planning.emit import Emitted
from gpufsa.workloads.planning.plan import computed_by_kernels
from gpufsa.workloads.runtime.executable import Executable
from gpufsa.workloads.sketch import FUSION_BUDGET, Sketch

if TYPE_CHECKING:
    from gpufsa.workloads.factory import WorkloadFactory


class Workload:
    """A sketch, built. It keeps no tensors, so it runs on any that fit its inputs.

    Inputs are NumPy arrays, or pyopencl arrays on `queue`. Quantised tensors are their raw values.
    """

    def __init__(self, factory: WorkloadFactory, sketch: Sketch) -> None:
        self._factory = factory
        self._inputs, self._outputs = [x.raw for x in sketch.inputs], [y.raw for y in sketch.outputs]
        self._computed = computed_by_kernels(self._outputs)
        self._constants: dict[Tensor, TensorHandle] = {}
        self._compiler = factory.compiler(self._outputs, {}, FUSION_BUDGET)
        self._latest: tuple[Emitted, Executable] | None = None
        self._compiler.attempt(self._built)
        self.queue = factory.queue.cl

    @property
    def kernels(self) -> list[str]:
        """The OpenCL source of each kernel."""
        return self._compiler.attempt(Emitted.listings)

    def run(self, *arrays: Any) -> list[Any]:
        """Run on one array per input, and return a NumPy array per output."""
        return self._factory.exclusively(self._run, arrays, self._factory.queue.download_later)

    def enqueue(self, *arrays: Any) -> list[Any]:
        """Start a run without waiting for it, and return a pyopencl array per output."""
        results = self._factory.exclusively(self._run, arrays, self._factory.queue.as_array)
        self.queue.flush()
        return results

    def _run(self, arrays: Sequence[Any], deliver: Callable[[TensorHandle], Any]) -> list[Any]:
        if len(arrays) != len(self._inputs):
            raise InputError(f"The workload has {len(self._inputs)} inputs, but got {len(arrays)}.")
        queue = self._factory.queue
        given = {t: self._handle(i, a) for i, (t, a) in enumerate(zip(self._inputs, arrays, strict=True))}
        computed = self._compiler.attempt(lambda emitted: self._launch(emitted, given))
        for tensor in self._outputs:
            if tensor.constant and tensor not in self._constants:
                self._constants[tensor] = queue.upload(evaluate(tensor))
        given |= self._constants
        results = []
        for tensor in self._outputs:
            # The caller may write to an output, so none shares its memory with anything.
            given[tensor] = computed.pop(tensor) if tensor in computed else queue.copy(given[tensor])
            results.append(deliver(given[tensor]))
        return results

    def _built(self, emitted: Emitted) -> Executable:
        if self._latest is None or self._latest[0] is not emitted:
            workspace = self._factory.workspace
            self._latest = emitted, Executable(emitted.program, workspace, emitted.read, self._compiler)
        return self._latest[1]

    def _launch(self, emitted: Emitted, given: Mapping[Tensor, TensorHandle]) -> dict[Tensor, TensorHandle]:
        executable = self._built(emitted)
        outputs = executable.run({}, [given[tensor] for tensor in emitted.inputs])
        executable.verify()
        return dict(zip(self._computed, outputs, strict=True))

    def _handle(self, position: int, array: Any) -> TensorHandle:
        tensor = self._inputs[position]
        handle = self._factory.queue.adopt(
            array if isinstance(array, pyopencl.array.Array) else np.asarray(array)
        )
        if handle.shape != tensor.shape or handle.dtype is not tensor.dtype:
            raise InputError(
                f"Input {position} is {handle.dtype} {show_shape(handle.shape)}, not {tensor.info}."
            )
        return handle

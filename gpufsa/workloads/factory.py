"""WorkloadFactory: makes runnable workloads for one device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl
import pyopencl.array

from gpufsa.core.errors import DeviceError, InputError
from gpufsa.core.evaluate import evaluate
from gpufsa.core.target import PRECISIONS, Precision
from gpufsa.core.tensor import Tensor
from gpufsa.core.types import show_shape
from gpufsa.opencl.access import claim_driver, failure
from gpufsa.opencl.discovery import working_device
from gpufsa.opencl.queue import Queue, TensorHandle
from gpufsa.workloads.executable import Executable, Workspace
from gpufsa.workloads.plan import Options
from gpufsa.workloads.refusals import Planner
from gpufsa.workloads.sketch import Sketch

Result = TypeVar("Result")


class WorkloadFactory:
    """Turns sketches into workloads, which share its queue, constants and scratch memory."""

    def __init__(
        self,
        device: Any = None,
        precision: Precision = "fp32",
        fusion: bool = True,
        *,
        profiling: bool = False,
    ) -> None:
        if precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}.")
        self.device = working_device(device)
        self.target = self.device.target
        self.options = Options(precision, fusion)
        self.queue = Queue(self.device, profiling)
        self.workspace = Workspace(self.queue)
        self.lock = threading.RLock()
        self._closed = False

    def executable(self, outputs: Sequence[Tensor]) -> Executable:
        """Plan some tensors and build their kernels."""
        planner = Planner(outputs, self.device.probed, self.options)
        return Executable(planner.plan(), self.workspace, planner)

    def exclusively(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function that uses the queue, with no other thread doing so."""
        claim_driver()
        try:
            with self.lock:
                if self._closed:
                    raise InputError("The session is closed.")
                return work(*arguments)
        except cl.Error as error:
            raise failure(self.target.name, error) from error
        except MemoryError as error:
            raise DeviceError(f"The host is out of memory. {error}") from error

    def close(self) -> None:
        """Wait for the work under way, and give the device memory back."""
        claim_driver()
        with self.lock:
            if not self._closed:
                self._closed = True
                self.workspace.release()
                self.queue.close()

    def create(self, sketch: Sketch) -> Workload:
        if not sketch.outputs:
            raise InputError("The sketch has no output: call sketch.output() first.")
        return self.exclusively(Workload, self, sketch)


class Workload:
    """A sketch, built. It keeps no tensors, so it runs on any that fit its inputs."""

    def __init__(self, factory: WorkloadFactory, sketch: Sketch) -> None:
        self._factory = factory
        self._inputs, self._outputs = list(sketch.inputs), list(sketch.outputs)
        self._executable = factory.executable(self._outputs)

    @property
    def kernels(self) -> list[str]:
        """The OpenCL source of each launch."""
        return [kernel.listing for kernel in self._executable.plan.kernels]

    def run(self, *arrays: Any) -> list[Any]:
        """Run on one array per input, and return one per output."""
        if len(arrays) != len(self._inputs):
            raise InputError(f"The workload has {len(self._inputs)} inputs, but got {len(arrays)}.")
        return self._factory.exclusively(self._run, arrays)

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        queue = self._factory.queue
        data = {t: self._handle(i, a) for i, (t, a) in enumerate(zip(self._inputs, arrays, strict=True))}
        data |= self._executable.run({}, data)
        return [np.array(evaluate(t)) if t.constant else queue.download(data[t]) for t in self._outputs]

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

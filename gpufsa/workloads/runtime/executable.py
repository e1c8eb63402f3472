"""A program on a device: launches whose arguments are set once and then replayed."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from gpufsa.core.errors import DeviceError, InputError
from gpufsa.core.formulas import Bindings, Numbers
from gpufsa.core.types import MAX_ELEMENTS, DataType
from gpufsa.opencl.handles import TensorHandle
from gpufsa.opencl.images import ImageParameter
from gpufsa.opencl.queue import BoundKernel
from gpufsa.workloads.runtime import late_chains
from gpufsa.workloads.runtime.build import WITHOUT_CHAINS, Rejected, build_kernels
from gpufsa.workloads.runtime.late_chains import LateChains
from gpufsa.workloads.runtime.launches import Launches
from gpufsa.workloads.runtime.program import COUNTERS, Program
from gpufsa.workloads.runtime.workspace import ConstantBuffer, ReadWeights, Workspace

_SET_IN_EACH_RUN = ("input", "output", "random", "status")


class Executable:
    """Runs a program. Only one thread at a time may use the executables of a workspace.

    Executables with the same `owner` share the random streams of equal names.
    """

    def __init__(
        self, program: Program, workspace: Workspace, read: ReadWeights, owner: object = None
    ) -> None:
        self.workspace, self._owner = workspace, owner
        with workspace.phases("build"):
            kernels = build_kernels(program, workspace.queue.device)
        for rejection in program.rejections:
            workspace.report(rejection)
        # The weights go to the device at the first run.
        self._read: ReadWeights | None = read
        self._weights: list[ConstantBuffer] = []
        # The distinct types and shapes of the outputs: a decoder has many caches, all alike.
        self._forms = {(output.dtype, output.shape) for output in program.outputs}
        self._outputs: list[tuple[tuple[int, ...], DataType, int | None]] = []
        self._chains = LateChains(program, workspace.queue.device) if program.chained else None
        # What to go back to, until a run has tried those chains.
        self._unchained: tuple[Program, list[BoundKernel]] | None = None
        self._latest: Bindings = {}
        self._take(program, kernels)
        workspace.executables[self] = None

    def _take(self, program: Program, kernels: list[BoundKernel]) -> None:
        """Have later runs launch these kernels."""
        self.program, self.kernels, queue = program, kernels, self.workspace.queue
        # For each kind of argument and each of its numbers, the kernel objects and positions that take it.
        self._uses: dict[str, dict[int, list[tuple[Any, int]]]] = defaultdict(lambda: defaultdict(list))
        self._images: list[ImageParameter] = []
        texels = queue.device.target.image_texels
        for launch, bound in zip(program.launches, kernels, strict=True):
            images = {at: ImageParameter(bound.kernel, element, texels) for at, element in launch.images}
            self._images += images.values()
            bound.is_steady = all(argument.kind not in _SET_IN_EACH_RUN for argument in launch.arguments)
            for position, (kind, number) in enumerate(launch.arguments):
                self._uses[kind][number].append((images.get(position, bound.kernel), position))
        # The highest code stays in the status word, so the first layer at fault is the one named.
        self._set("check", map(np.int32, range(len(program.checks), 0, -1)))
        self._counters = self._zeros("counters", COUNTERS)
        self._status: TensorHandle | None = None
        self._status_is_clear = False
        self._slots_are_bound = False
        self._bound: Bindings | None = None
        self._launches = Launches(program, kernels, queue)

    def take_chains(self, wait: bool = False) -> None:
        """Change over to the program's late chains if they are built, and else see that they will be."""
        if self._chains and self._chains.is_done(wait):
            try:
                kernels = self._chains.kernels()
            except Exception as error:
                self._chains = None
                if not isinstance(error, Rejected):
                    raise
                self._report_unchained(error)
            else:
                self._unchained = self._unchained or (self.program, self.kernels)
                self._take(self._chains.program, kernels)
                self._chains = None

    def _report_unchained(self, error: Rejected) -> None:
        self.workspace.report(error.notice(self.workspace.queue.device.target.name, *WITHOUT_CHAINS))

    def unbind(self) -> None:
        """Have the next run take the workspace's slots anew. Until then, nothing here keeps them alive."""
        self._bound, self._slots_are_bound = None, False
        self._launches.forget_arguments()
        for parameter in self._images:
            parameter.image = None

    def run(
        self, sizes: Bindings, inputs: Sequence[TensorHandle], for_host: Container[int] = ()
    ) -> list[TensorHandle]:
        """Enqueue the launches and return the outputs. Call `verify` before trusting them.

        Those at the positions in `for_host` will be downloaded, and not kept on the device.
        """
        # A process that wants only one answer never builds late chains.
        if self._chains and self._read is None:
            self.take_chains()
        draw, upload = self.workspace.random_keys.draw, self.workspace.queue.upload
        # Their buffers return to the pool only once the launches are enqueued.
        keys = [upload(draw((self._owner, name), seed)) for name, seed in self.program.random]
        if self._unchained:
            with self.workspace.untraced():
                self._keep_the_faster(functools.partial(self._enqueue, sizes, inputs, keys))
        outputs = self._enqueue(sizes, inputs, keys, for_host)
        self._bind_ahead(sizes)
        return outputs

    def _bind_ahead(self, sizes: Bindings) -> None:
        """If sizes have grown by one, as with a decoder's token, bind the next while the device works."""
        before, self._latest = self._latest, sizes
        if sizes == before or not all(
            size - before.get(name, size + 1) in (0, 1) for name, size in sizes.items()
        ):
            return
        # If there is something wrong with those sizes, a run that has them will say so.
        with contextlib.suppress(InputError, DeviceError):
            self._bind({name: 2 * size - before[name] for name, size in sizes.items()})

    def _keep_the_faster(self, enqueue: Callable[[], object]) -> None:
        """Go back from new chains, unless the driver accepts them and they win on this host.

        A program's launches give the same results however often they run, so the run at hand can be timed.
        """
        assert self._unchained is not None
        chained, queue = (self.program, self.kernels), self.workspace.queue
        try:
            with_chains = late_chains.seconds(enqueue, queue)
        except Rejected as error:
            self._take(*self._unchained)
            self._report_unchained(error)
        else:
            self._take(*self._unchained)
            if late_chains.wins(with_chains, late_chains.seconds(enqueue, queue)):
                self._take(*chained)
        self._unchained = None

    def _enqueue(
        self,
        sizes: Bindings,
        inputs: Sequence[TensorHandle],
        keys: Sequence[TensorHandle],
        for_host: Container[int] = (),
    ) -> list[TensorHandle]:
        queue = self.workspace.queue
        if sizes != self._bound:
            self._bind(sizes)
        if self.program.checks and not self._status_is_clear:
            self._status = self._zeros("status", 1)
        self._status_is_clear = False
        inputs, outputs = list(inputs), []
        for position, (shape, dtype, extends) in enumerate(self._outputs):
            if extends is None:
                outputs.append((queue.empty_for_host if position in for_host else queue.empty)(shape, dtype))
            else:
                if inputs[extends].window is not None:  # What is on loan cannot become state.
                    inputs[extends] = queue.copy(inputs[extends])
                outputs.append(queue.extended(inputs[extends], shape))
        for kind, handles in (("input", inputs), ("output", outputs), ("random", keys)):
            for number, uses in self._uses[kind].items():
                for kernel, position in uses:
                    kernel.set_arg(position, handles[number].buffer)
        self._launches.enqueue(self.workspace.trace)
        return outputs

    def verify(self) -> None:
        """If the program has checks, wait for the latest run and raise the error of the first that failed."""
        if self._status is not None:
            status = self.workspace.queue.download_later(self._status)
            self.workspace.queue.wait()
            if code := int(status[0]):
                raise InputError(self.program.checks[-code])
            self._status_is_clear = True

    def _set(self, kind: str, values: Iterable[Any]) -> None:
        uses = self._uses[kind]
        for number, value in enumerate(values):
            for kernel, position in uses[number]:
                kernel.set_arg(position, value)

    def _zeros(self, kind: str, words: int) -> TensorHandle | None:
        if not self._uses[kind]:
            return None
        handle = TensorHandle(
            self.workspace.queue.constant(np.zeros(words, np.int32)), (words,), DataType.S32
        )
        self._set(kind, [handle.buffer])
        return handle

    def _bind(self, sizes: Bindings) -> None:
        self._bound = None
        program, workspace = self.program, self.workspace
        numbers = Numbers(program.formulas, dict(sizes))
        for elements, layer in program.extents:
            if numbers[elements] > MAX_ELEMENTS:
                raise DeviceError(f"{layer}: {numbers[elements]:,} elements are more than kernels can index.")
        workspace.queue.trim()
        workspace.reserve([max(numbers[nbytes] for nbytes in slot) for slot in program.slots])
        if self._read is not None:
            with workspace.phases("weights"):
                self._weights = [workspace.constant(weights.key, self._read) for weights in program.weights]
            self._read = None
        if not self._slots_are_bound:
            self._set("weights", (weights.buffer for weights in self._weights))
            self._set("slot", workspace.slots[: len(program.slots)])
            self._slots_are_bound = True
        self._launches.resize(numbers)
        forms = {
            (code, shape): (tuple([numbers[n] for n in shape]), DataType.from_onnx(code))
            for code, shape in self._forms
        }
        self._outputs = [(*forms[code, shape], extends) for code, shape, extends in program.outputs]
        self._bound = dict(sizes)

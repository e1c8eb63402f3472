"""Having the driver build a program's kernels, and finding the one to blame if it will not."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyopencl as cl

from gpufsa.core.errors import BuildError
from gpufsa.core.formulas import Numbers
from gpufsa.core.threads import in_parallel
from gpufsa.opencl import pocl_cache
from gpufsa.opencl.access import is_out_of_memory
from gpufsa.opencl.device import Device
from gpufsa.opencl.idle_launches import Assistants, IdleLaunch
from gpufsa.opencl.queue import BoundKernel
from gpufsa.workloads.runtime.program import Launch, Program

# Less source than this is not worth a build of its own.
MIN_BATCH_CHARACTERS = 20_000
# The most that finish compiling a program together.
MAX_PROCESSES = 4
WITHOUT_CHAINS = "a chain of kernels", "They are launched one by one"
_NUMBERS = {"int": "int32", "long": "int64", "check": "int32"}


class Rejected(BuildError):
    """The driver would not take a kernel that its reported limits allow.

    It is the launch at `position` in the program. If it was `built`, the launch itself was rejected.
    """

    def __init__(self, program: Program, position: int, built: bool, cause: object) -> None:
        launch = program.launches[position]
        layer = next((layer for kernel in launch.kernels for layer in kernel.layers), None)
        super().__init__(f"{f'{layer.op} {layer.name!r}' if layer else launch.name}: {cause}")
        self.position, self.built, self.cause = position, built, str(cause)

    def notice(self, device: str, what: str, remedy: str) -> str:
        """What the user is told, once something else has taken the launch's place."""
        cause = " ".join(self.cause.split())[:600]
        return f"{device} rejected {what}. {remedy}, which may be slower. The cause: {cause}"


class Spilled(Rejected):
    """Launches that must not spill registers do. `scratch` has their bytes, by position."""

    def __init__(self, program: Program, scratch: dict[int, int]) -> None:
        position = min(scratch)
        super().__init__(program, position, False, f"it spills {scratch[position]} bytes from its registers")
        self.scratch = scratch


def build_ahead(program: Program, device: Device) -> None:
    """Have the driver do all the compiling that it can before there are buffers to launch with."""
    if device.target.profile.compiles_at_launch:
        _build_and_launch_idle(program, device)
    else:
        _programs(program, device)


def build_stored(program: Program, device: Device) -> None:
    """Build a program from our cache ahead only if PoCL's lacks it, as when it was planned elsewhere."""
    if pocl_cache.is_shared(device.cl):
        _programs(program, device)  # PoCL unpacks a stored binary into its cache.
        if not all(map(pocl_cache.holds, _chains(program))):
            build_ahead(program, device)


def _chains(program: Program) -> dict[str, int]:
    """The position of each chain among the launches, by its name."""
    return {launch.name: at for at, launch in enumerate(program.launches) if len(launch.kernels) > 1}


def _build_and_launch_idle(program: Program, device: Device) -> None:
    """Only chains can be launched with nothing to do. They are shared out, the longest first."""
    chains = _chains(program)
    sizes = {name: len(program.standalone(program.launches[at])) for name, at in chains.items()}
    launches = [_idle(program, chains[name]) for name in sorted(sizes, key=lambda name: -sizes[name])]
    processes = min(sum(size >= MIN_BATCH_CHARACTERS for size in sizes.values()), MAX_PROCESSES)
    with contextlib.closing(Assistants(device, processes - 1)) as assistants:
        built, queue = _programs(program, device), cl.CommandQueue(device.context)

        def run(launch: IdleLaunch) -> None:
            with _blaming(program, chains[launch.name], "launch a kernel"):
                launch.run(built[launch.name], queue)

        # A program that came as a binary has no source, and nothing left to compile.
        assistants.share([(idle, built[idle.name]) for idle in launches if built[idle.name].source], run)
    # This loads what the others have compiled.
    for launch in launches:
        run(launch)


def _idle(program: Program, position: int) -> IdleLaunch:
    chain = program.launches[position]
    types = [_NUMBERS.get(argument.kind, "") for argument in chain.arguments]
    return IdleLaunch(chain.name, types, Numbers(program.formulas, {})[chain.grid[0]])


@contextlib.contextmanager
def _blaming(program: Program, position: int, attempt: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if is_out_of_memory(error):
            raise
        raise Rejected(program, position, False, f"the driver could not {attempt}: {error}") from error


def _programs(program: Program, device: Device) -> dict[str, Any]:
    """The OpenCL program that holds each kernel. Equal kernels are built once, and the device keeps them."""
    try:
        built = in_parallel(
            [functools.partial(_build, program, b, device) for b in _batches(program, device)]
        )
    except BuildError as error:
        raise Rejected(program, _unbuildable(program, device), False, error) from error
    return {name: found for batch in built for name, found in batch.items()}


def _batches(program: Program, device: Device) -> list[list[Launch]]:
    """The distinct kernels, shared out evenly among the builds that can run at once."""
    distinct = {launch.name: launch for launch in program.launches}
    sizes = {name: len(program.standalone(launch)) for name, launch in distinct.items()}
    worthwhile = sum(sizes.values()) // MIN_BATCH_CHARACTERS
    count = max(min(device.target.profile.parallel_builds, os.cpu_count() or 1, worthwhile, len(sizes)), 1)
    batches: list[list[Launch]] = [[] for _ in range(count)]
    totals = [0] * count
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        lightest = totals.index(min(totals))
        batches[lightest].append(distinct[name])
        totals[lightest] += sizes[name]
    return batches


def build_kernels(program: Program, device: Device) -> list[BoundKernel]:
    """A kernel object for each launch."""
    built = _programs(program, device)
    kernels = []
    for position, launch in enumerate(program.launches):
        local_size = (launch.threads, 1, 1)[: len(launch.grid)]
        # Apple's driver compiles for the GPU only here.
        with _blaming(program, position, "create a kernel"):
            kernels.append(BoundKernel(built[launch.name], launch.name, local_size))
    watched = (position for position, launch in enumerate(program.launches) if launch.must_not_spill)
    if scratch := {at: nbytes for at in watched if (nbytes := device.scratch_bytes(kernels[at].kernel))}:
        raise Spilled(program, scratch)
    return kernels


def _build(program: Program, launches: Sequence[Launch], device: Device) -> dict[str, Any]:
    helpers = {name: program.helpers[name] for launch in launches for name in launch.helpers}
    return device.programs({launch.name: program.sources[launch.name] for launch in launches}, helpers)


def _unbuildable(program: Program, device: Device) -> int:
    """The position of a launch to blame, by bisection."""
    first, last = 0, len(program.launches)
    while last - first > 1:
        middle = (first + last) // 2
        try:
            _build(program, program.launches[first:middle], device)
            first = middle
        except BuildError:
            last = middle
    return first

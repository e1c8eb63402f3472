"""Many small kernels as one launch, for plans that an NVIDIA GPU runs faster than the host can enqueue them.

Each work-group of a chain draws a ticket, which tells it its kernel and its part in that, and waits
until all groups of earlier kernels are done. Those drew their tickets first, so they have started.
NVIDIA's GPUs keep a started group running; OpenCL itself does not promise that.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufsa.core.expr import Check
from gpufsa.core.target import Target
from gpufsa.core.tensor import Constant, Tensor
from gpufsa.core.types import DataType
from gpufsa.workloads.codegen.writer import Kernel, KernelWriter, SizeArgument
from gpufsa.workloads.layout import Storage

MIN_KERNELS = 3
# In a chain, either of these takes a compute unit about as long as a launch takes the host.
FLOPS_PER_LAUNCH, GROUPS_PER_LAUNCH = 900_000, 4
_TENSOR_CORES = {"product_tensor", "attention_tensor"}
# A chain has the registers and local memory of its greediest kernel. With the tiles of
# float32 products in it, it is slower than its launches.
_CHAINABLE = {*_TENSOR_CORES, "elementwise", "reduction"}
_LOCAL_ARRAYS = re.compile(r"^ *local (\w+ \w+\[.*;)\n", re.MULTILINE)
# Tickets drawn and groups done, in different cache lines. Each launch leaves them zero.
_COUNTERS = Constant((64,), DataType.U32, lambda: np.zeros(64, np.uint32))

Slots = Mapping[Tensor, int]


def chained(kernels: Sequence[Kernel], target: Target, storage: Storage, slots: Slots) -> list[Kernel]:
    """The launches that do the work of a plan's kernels."""
    if not is_launch_bound(kernels, target):
        return list(kernels)
    launches = []
    for run in _runs(kernels, target, slots):
        launches += [_chain(run, target, storage, slots)] if len(run) >= MIN_KERNELS else run
    return launches


def is_launch_bound(kernels: Sequence[Kernel], target: Target) -> bool:
    """With dynamic sizes the answer is a guard, so larger ones get a plan without chains."""
    members = [kernel for kernel in kernels if kernel.template in _CHAINABLE]
    if len(members) < MIN_KERNELS or not any(kernel.template in _TENSOR_CORES for kernel in members):
        return False
    work = sum(k.flops + k.groups[0] * (FLOPS_PER_LAUNCH // GROUPS_PER_LAUNCH) for k in members)
    return bool(work <= len(members) * target.compute_units * FLOPS_PER_LAUNCH)


def _runs(kernels: Sequence[Kernel], target: Target, slots: Slots) -> Iterator[list[Kernel]]:
    """The kernels in order, in the longest runs that one launch has arguments for."""
    run: list[Kernel] = []
    taken: set[Any] = set()
    for kernel in kernels:
        own = {slots.get(a, a) if isinstance(a, Tensor) else a for a in kernel.arguments} | {kernel.groups}
        fits = sum(1 + isinstance(a, Check) for a in taken | own) < target.max_parameter_bytes // 8
        if run and not (fits and {run[-1].template, kernel.template} <= _CHAINABLE):
            yield run
            run, taken = [], set()
        run.append(kernel)
        taken |= own
    yield run


@dataclass(frozen=True)
class Function:
    """A kernel as a function that is told its work-group, and is lent its local arrays."""

    name: str
    threads: int
    # The C type of each of the kernel's parameters.
    types: list[str]
    text: str

    @staticmethod
    def of(kernel: Kernel) -> Function:
        name, (threads,) = f"{kernel.name}_part", kernel.local_size
        head, body = kernel.source.partition(f"{kernel.name}(")[2].split(") {", 1)
        arrays = " ".join(_LOCAL_ARRAYS.findall(body))
        body = _LOCAL_ARRAYS.sub("", body)
        for array in re.findall(r"(\w+)\[", arrays):
            body = re.sub(rf"\b{array}\b", f"lent->{array}", body)
        body = body.replace("get_global_id(0)", f"(own_group * {threads} + (uint)get_local_id(0))")
        text = (
            f"typedef struct {{ {arrays or 'int none;'} }} {name}_arrays;\n"
            f"static __attribute__((always_inline)) void {name}(\n"
            f"    const uint own_group, local {name}_arrays *lent,{head}) {{"
            + body.replace("get_group_id(0)", "own_group")
        )
        types = [re.sub(r"(restrict )?\w+$", "", parameter).strip() for parameter in head.split(",")]
        return Function(name, threads, types, text)


def _chain(members: Sequence[Kernel], target: Target, storage: Storage, slots: Slots) -> Kernel:
    layers = tuple(dict.fromkeys(layer for member in members for layer in member.layers))
    writer = KernelWriter(storage, target, layers, restrict=False)
    functions = {member.name: Function.of(member) for member in members}
    # The first tensor in a slot stands for all, since each buffer adds to the cost of a launch.
    first: dict[int, Tensor] = {}

    def passed(argument: Tensor | SizeArgument | Check) -> list[str]:
        if isinstance(argument, SizeArgument):
            return [writer.size(argument.size, argument.wide)]
        if isinstance(argument, Check):
            return writer.check(argument)
        tensor = first.setdefault(slots[argument], argument) if argument in slots else argument
        # What is declared read-only may be read through a cache that misses other groups' writes.
        return [writer.buffer(tensor, write=not tensor.constant)]

    steps = [
        (writer.size(m.groups[0]), functions[m.name], [text for a in m.arguments for text in passed(a)])
        for m in members
    ]
    threads = max(function.threads for function in functions.values())
    chain = writer.render(
        "chain.cl",
        groups=[sum(member.groups[0] for member in members)],
        local_size=[threads],
        counters=writer.buffer(_COUNTERS, write=True),
        functions=list(functions.values()),
        steps=steps,
        threads=threads,
    )
    helpers = {name: text for member in members for name, text in member.helpers.items()}
    helpers |= {function.name: function.text for function in functions.values()}
    return replace(chain, helpers=helpers, members=tuple(members))

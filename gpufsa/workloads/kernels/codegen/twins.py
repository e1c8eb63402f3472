"""Rendering twins once: kernels that differ only in the tensors that they take, as a decoder's layers do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gpufsa.core.expr import Check
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.kernels.codegen.source import Argument, ImageArgument, Source, underlying
from gpufsa.workloads.kernels.codegen.structure import Structure
from gpufsa.workloads.kernels.codegen.writer import KernelWriter
from gpufsa.workloads.kernels.family import Context, Kernel


def rendered(kernels: Collection[Kernel], context: Context) -> list[Source]:
    """The source of each kernel. A twin gets the text of the first with its structure."""
    glances = {kernel: _glance(kernel) for kernel in kernels}
    counts = Counter(glances.values())
    # All are described before any is rendered, since rendering adds to a kernel's attributes.
    structures = {k: Structure(k, context) for k, glance in glances.items() if counts[glance] > 1}
    firsts: dict[object, Source] = {}
    sources = []
    for kernel in kernels:
        structure = structures.get(kernel)
        if structure and (first := firsts.get(structure.key)):
            own = dict(zip(structures[first.kernel].open, structure.open, strict=True))
            parameters = {_exchanged(a, own): parameter for a, parameter in first.parameters.items()}
            sources.append(replace(first, kernel=kernel, parameters=parameters))
        else:
            sources.append(source := KernelWriter(kernel, context).render())
            # A table that is made only while rendering has no counterpart in a twin.
            taken = {a for a in map(underlying, source.parameters) if isinstance(a, Tensor | Check)}
            if structure and taken.issubset(structure.open):
                firsts[structure.key] = source
    return sources


def _glance(kernel: Kernel) -> object:
    """What twins have in common, as far as it is quick to tell."""
    return type(kernel), kernel.schedule, repr([tensor.shape for tensor in kernel.tensors])


def _exchanged(argument: Argument, own: dict[Any, Any]) -> Argument:
    if isinstance(argument, ImageArgument):
        return ImageArgument(own[argument.tensor])
    return own.get(argument, argument)

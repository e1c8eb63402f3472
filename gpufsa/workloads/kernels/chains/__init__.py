"""Many kernels as one launch, on the devices where a launch costs as much as a small kernel.

Whoever is free draws a ticket, which names a kernel and a part of it, and waits until all parts of
earlier kernels are done. Those were drawn first, so they have started. OpenCL does not promise that
what has started keeps running, so each kind of chain is for drivers that are known to see to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpufsa.core.target import CHAINS
from gpufsa.core.tensor import Tensor
from gpufsa.workloads.kernels.chains.chain import Chain, Slots
from gpufsa.workloads.kernels.chains.chain_nvidia import GroupChain
from gpufsa.workloads.kernels.chains.chain_pocl import ThreadChain
from gpufsa.workloads.kernels.codegen.source import Source
from gpufsa.workloads.kernels.family import Context, Family

# Compilers take more than linear time over a long function.
MIN_KERNELS, MAX_KERNELS = 3, 256
# Less code than this compiles too quickly to be worth another launch in every run.
MIN_SHARE_CHARACTERS = 30_000
KINDS: tuple[type[Chain], ...] = (ThreadChain, GroupChain)


def chained(families: Mapping[Source, Family], context: Context, slots: Slots) -> list[Source]:
    """The launches that do the work of a plan's kernels, which are given in order with their families."""
    for kind in () if CHAINS in context.target.avoided else KINDS:
        able = (source for source, family in families.items() if kind.kind in family.chains)
        members = [source for source in able if kind.takes(source.kernel, context)]
        if len(members) >= MIN_KERNELS and kind.pays(members, context.target):
            runs = (
                run
                for share in _shares(list(families), kind.compiled_at_once(context.target))
                for run in _runs(share, set(members), context.target.max_parameters, slots)
            )
            chains = (
                [kind(run, context, slots).source()] if len(run) >= MIN_KERNELS else run for run in runs
            )
            return [source for sources in chains for source in sources]
    return list(families)


def _shares(sources: Sequence[Source], count: int) -> Iterator[Sequence[Source]]:
    """The kernels in order, in up to so many parts with about as much code each.

    Equal kernels stay in one part, where they are compiled once.
    """
    sizes = {source.name: len(source.body) for source in sources}
    last = {source.name: position for position, source in enumerate(sources)}
    total = sum(sizes.values())
    count = max(min(count, total // MIN_SHARE_CHARACTERS), 1)
    start = end = code = parts = 0
    for position, source in enumerate(sources):
        if end < position > start and code + sizes[source.name] / 2 > total * (parts + 1) / count:
            yield sources[start:position]
            start, parts = position, parts + 1
        code += sizes.pop(source.name, 0)
        end = max(end, last[source.name])
    yield sources[start:]


def _runs(sources: Sequence[Source], members: set[Source], most: int, slots: Slots) -> Iterator[list[Source]]:
    """The kernels in order, in the longest runs that take fewer than `most` parameters."""
    run: list[Source] = []
    taken: set[Any] = set()
    for source in sources:
        own = {slots.get(a, a) if isinstance(a, Tensor) else a for a in source.parameters} | {source.grid}
        fits = len(run) < MAX_KERNELS and len(taken | own) < most
        if run and not (fits and run[-1] in members and source in members):
            yield run
            run, taken = [], set()
        run.append(source)
        taken |= own
    yield run

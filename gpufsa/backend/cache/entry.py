"""A model's entry in the cache, for one device: its interface, its variants and their weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpufsa.backend.cache import keys
from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.cache.packs import Packs
from gpufsa.backend.interface import Interface, Port
from gpufsa.backend.stages.variant import Variant
from gpufsa.core.graph import Graph
from gpufsa.core.target import Target
from gpufsa.workloads.runtime.workspace import ReadWeights

# The variants of a stage that are kept.
MAX_VARIANTS = 64


class About(NamedTuple):
    """What `gpufsa cache` lists."""

    model: str
    device: str


class Outline(NamedTuple):
    """What a model's main file says on every device. The contents of its data files lead to its own entry."""

    inputs: tuple[Port, ...]
    data_files: tuple[str, ...]


class Entry:
    """A variant's file is named STAGE.VARIANT.variant, after the keys of both.

    Call `check` before planning a variant. It raises an error if the digests no longer hold.
    """

    def __init__(
        self, cache: Cache, target: Target, digests: Iterable[str], check: Callable[[], None] = lambda: None
    ) -> None:
        self._cache, self._device, self.check = cache, target.name, check
        self.folder = cache.folder / keys.entry_key(target, digests)
        self._packs = Packs(cache, self.folder, target.shared_memory)
        self.read_weights = self._packs.read

    def interface(self) -> Interface | None:
        self._touch()
        return self._cache.read(self.folder / "interface", Interface)

    def save_interface(self, interface: Interface) -> None:
        self._cache.write(self.folder / "interface", interface)

    def outline(self) -> Outline | None:
        self._touch()
        return self._cache.read(self.folder / "outline", Outline)

    def save_outline(self, outline: Outline) -> None:
        self._cache.write(self.folder / "outline", outline)

    def save_about(self, model: str) -> None:
        if not (self.folder / "about").exists():
            self._cache.write(self.folder / "about", About(model, self._device))

    def variants(self, stage: str, known: Collection[str]) -> Iterator[tuple[str, Variant]]:
        """A stage's variants with their keys, the newest first, but for the `known` ones."""
        for path in self._variant_files(stage):
            key = path.name.split(".")[1]
            if key not in known and (variant := self._cache.read(path, Variant)):
                yield key, variant

    def has_weights(self, variant: Variant) -> bool:
        self._touch()
        return self._packs.has([weights.key for weights in variant.program.weights])

    def with_weights(self, variant: Variant, read: ReadWeights) -> tuple[Variant, ReadWeights]:
        """Store a new variant's weights, and have it read from the cache all that are there."""
        known = self._packs.add(variant.program.weights, read)
        weights = tuple(w._replace(key=known.get(w.key, w.key)) for w in variant.program.weights)
        stored = set(known.values())
        variant = variant._replace(program=variant.program._replace(weights=weights))
        return variant, lambda key: self.read_weights(key) if key in stored else read(key)

    def save(self, stage: str, key: str, variant: Variant) -> None:
        """Keep a variant that `with_weights` gave, if all its weights were stored."""
        if self.has_weights(variant):
            self._cache.write(self.folder / f"{stage}.{key}.variant", variant)
            for path in self._variant_files(stage)[MAX_VARIANTS:]:
                self.forget(stage, path.name.split(".")[1])

    def forget(self, stage: str, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f"{stage}.{key}.variant").unlink()

    def _variant_files(self, stage: str) -> list[Path]:
        dated = []
        for path in self.folder.glob(f"{stage}.*.variant"):
            with contextlib.suppress(OSError):
                dated.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(dated, reverse=True)]

    def _touch(self) -> None:
        """Entries are removed in the order of their last use."""
        with contextlib.suppress(OSError):
            os.utime(self.folder)


def graph_entry(cache: Cache | None, graph: Graph, target: Target, model: str) -> Entry | None:
    """The entry for a graph that no file holds as it is. `model` is what the cache's list calls it."""
    if not cache or keys.uses_own_operators(graph):
        return None
    entry = Entry(cache, target, [keys.graph_digest(graph)])
    entry.save_about(model)
    return entry

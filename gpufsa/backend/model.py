"""A session's model. If the cache knows it, it is loaded only once something has to be planned."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpufsa.backend.cache import keys
from gpufsa.backend.cache.entry import Entry, Outline, graph_entry
from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.interface import Interface, Port
from gpufsa.backend.onnx.files import ModelFiles, ModelSource
from gpufsa.core.collector import collector_paused
from gpufsa.core.errors import ModelError
from gpufsa.core.graph import Graph
from gpufsa.core.phases import Phases
from gpufsa.core.target import Target

# The loader is imported only where it is used: a model that the cache knows needs none of it.
if TYPE_CHECKING:
    from gpufsa.backend.onnx.loader import Model
    from gpufsa.layer_support.analysis import Analysis


class Source:
    """A model's files, and what can be known of it before a device has been probed.

    `sess_options` are onnxruntime's, which may replace weights and fix sizes.
    """

    def __init__(self, model: ModelSource, cache: Cache | None, sess_options: Any = None) -> None:
        self.cache, self.phases = cache, Phases()
        self._files, self._sess_options = ModelFiles(model), sess_options
        self.name = str(self._files.path or "a model in memory")
        self._loaded: Model | None = None
        self._is_deferred = False
        # By the device's name and driver.
        self._analysed: dict[tuple[str, str], Analysis] = {}
        # The stamp and the digest of each data file.
        self._hashed: dict[str, tuple[Any, str]] = {}
        with self.phases("cache"):
            self._digest = keys.main_digest(self._files) if cache and sess_options is None else None
            entry = Entry(cache, Target(), [self._digest, "outline"]) if cache and self._digest else None
            outline = entry.outline() if entry else None
            if outline and self._has_files(outline):
                self._is_deferred = self._files.path is not None
            else:
                outline = self._outline()
                if entry:
                    entry.save_outline(outline)
        self.inputs: tuple[Port, ...] = outline.inputs

    def work_ahead(self, likely: Callable[[], Target]) -> Source:
        """Do what need not wait for the probes of the device that will `likely` be used.

        Probes decide how kernels are written, and not which layers can run.
        """
        self.digests()
        if self._loaded is not None:  # The model is new, so it will be planned.
            with self.phases("load"), collector_paused():
                from gpufsa.backend.prepared import analysed, load_planner

                target = likely()
                self._analysed[target.name, target.driver] = analysed(self._loaded, target)
                load_planner()
        return self

    def prepared(self, target: Target, fallback: bool) -> tuple[Graph, Interface]:
        with self.phases("load"), collector_paused():
            from gpufsa.backend.prepared import analysed, prepare

            loaded, ahead = self.loaded(), self._analysed.pop((target.name, target.driver), None)
            return prepare(loaded, ahead or analysed(loaded, target), fallback)

    def digests(self) -> list[str]:
        """Those of the model's files. There are none if the files alone do not decide what the model is."""
        if not self._digest:
            return []
        with self.phases("cache"):
            for location, data in sorted(self._files.data.items()):
                if location not in self._hashed:
                    self._hashed[location] = self._files.stamp(location), keys.data_digest(data)
        return [self._digest, *(digest for _, digest in self._hashed.values())]

    def check_data(self) -> None:
        """Data files are mapped. If one has been written to, its weights must not pass for the old ones."""
        for location, (stamp, digest) in self._hashed.items():
            if (now := self._files.stamp(location)) != stamp:
                if not keys.still_has(self._files.data[location], digest):
                    raise ModelError(
                        f"The data file {location!r} of {self._files.name} has been overwritten since this"
                        " session was opened, and is needed now. Open a new session."
                    )
                self._hashed[location] = now, digest

    def loaded(self) -> Model:
        if self._loaded is None:
            with self.phases("load"), collector_paused():
                from gpufsa.backend.onnx.loader import load

                main = self._files.main
                if self._is_deferred and main and not keys.still_has(main, self._digest):
                    raise ModelError(
                        f"{self._files.name} has been overwritten since this session was opened from the"
                        " cache, and is needed now. Open a new session."
                    )
                self._loaded = load(self._files, self._sess_options)
        return self._loaded

    def _has_files(self, outline: Outline) -> bool:
        try:
            for location in outline.data_files:
                self._files.data_file(location)
        except ModelError:
            return False  # Loading reports it, with the tensor's name.
        return True

    def _outline(self) -> Outline:
        loaded = self.loaded()
        with self.phases("load"), collector_paused():
            from gpufsa.backend.prepared import interface_of

        return Outline(interface_of(loaded).inputs, tuple(self._files.data))


class SessionModel:
    """A model for one device. `entry` is its place in the cache, if it may have one."""

    def __init__(self, source: Source, target: Target, fallback: bool) -> None:
        self.source, self._target, self._fallback = source, target, fallback
        self._prepared: tuple[Graph, Interface] | None = None
        cache, digests = source.cache, source.digests()
        with source.phases("cache"):
            self.entry = Entry(cache, target, digests, source.check_data) if cache and digests else None
            known = self.entry.interface() if self.entry else None
            # onnxruntime needs its layers, and the user is told of them at once.
            self.interface = known if known and not known.falls_back else self._prepare()[1]
            if known:
                return
            graph = source.loaded().graph
            if self.entry is None:
                self.entry = graph_entry(cache, graph, target, source.name)
            elif keys.uses_own_operators(graph):
                self.entry = None
            else:
                self.entry.save_about(source.name)
                self.entry.save_interface(self.interface)

    def graph(self) -> Graph:
        return self._prepare()[0]

    def _prepare(self) -> tuple[Graph, Interface]:
        if self._prepared is None:
            self._prepared = self.source.prepared(self._target, self._fallback)
        return self._prepared

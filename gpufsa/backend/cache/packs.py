"""Packed weights on disk. They are mapped, so a device that shares the host's memory reads them in place.

A pack is a file of weights, each at the start of a page, and an index. Weights are known by the
digest of their bytes, so the programs of a model share them whichever process planned those.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpufsa.backend.cache.folder import Cache
from gpufsa.backend.cache.keys import data_digest, text_digest
from gpufsa.core.files import contents, release_pages
from gpufsa.core.sizes import round_up
from gpufsa.core.types import bytes_of
from gpufsa.workloads.runtime.program import Weights

# Drivers use host memory in place only if it is aligned like this.
_PAGE = 4096
# So many bytes stay in a core's cache while they are gathered, hashed and written.
_PIECE = 1 << 19


class Place(NamedTuple):
    key: str
    offset: int
    nbytes: int
    checksum: str


class Index(NamedTuple):
    places: tuple[Place, ...]


class Packs:
    """The packs in an entry's folder. With `in_place`, their pages stay in memory once they are read."""

    def __init__(self, cache: Cache, folder: Path, in_place: bool) -> None:
        self._cache, self._folder, self._in_place = cache, folder, in_place
        # Where each key lies, in the packs that are mapped, and the keys whose bytes have been checked.
        self._places: dict[str, tuple[Path, memoryview, Place]] = {}
        self._checked: set[str] = set()
        # The key of the weights with each of the planner's own keys, which mean nothing to another process.
        self._keys: dict[str, str] = {}

    def read(self, key: str) -> Any:
        """The bytes of weights that `has` has vouched for."""
        _, pack, place = self._places[key]
        if not self._in_place:
            release_pages(pack)  # The device has copied what was read before.
        return np.frombuffer(pack, np.uint8, place.nbytes, place.offset)

    def has(self, keys: Sequence[str]) -> bool:
        """Whether all these weights are there and undamaged."""
        if not self._places.keys() >= set(keys):
            self._map_new_packs()
        return all(map(self._is_whole, keys))

    def add(self, weights: Sequence[Weights], read: Callable[[str], Any]) -> Mapping[str, str]:
        """Store those weights that are new, and give the key of each by the planner's own.

        If the cache cannot be written, only those that it held already have one.
        """
        new = [w for w in weights if w.key not in self._keys]
        if new:
            self._map_new_packs()
            with self._cache.reporting():
                self._write(new, read)
        for own, _ in new:
            if own not in self._keys and self._places and self._is_whole(key := _key(read(own))):
                self._keys[own] = key
        return self._keys

    def _write(self, weights: Sequence[Weights], read: Callable[[str], Any]) -> None:
        """Pack weights into a new file, one at a time. The next overwrites any that proves to be known."""
        path, spans, keys = self._folder / f"{secrets.token_hex(8)}.weights", dict[str, tuple[int, int]](), {}
        with self._cache.writing(path, sum(round_up(w.nbytes, _PAGE) for w in weights)) as file:
            for own, _ in weights:
                start = file.tell()
                key = keys[own] = _key(read(own), file.write)
                if key in spans or self._is_whole(key):
                    file.seek(start)
                else:
                    spans[key] = start, file.tell() - start
                    file.write(bytes(-file.tell() % _PAGE))
            file.truncate()
        if spans:
            self._map(path, index := _index(path, spans))
            self._checked.update(spans)
            self._cache.write(path.with_suffix(".index"), index)
        else:
            path.unlink()
        self._keys |= keys

    def _map_new_packs(self) -> None:
        mapped = {path for path, _, _ in self._places.values()}
        for index_path in self._folder.glob("*.index"):
            path = index_path.with_suffix(".weights")
            if path not in mapped and (index := self._cache.read(index_path, Index)):
                with contextlib.suppress(OSError):
                    self._map(path, index)

    def _map(self, path: Path, index: Index) -> None:
        # A private mapping, since some drivers pin only memory that they could write to.
        pack = contents(path, mmap.ACCESS_COPY, mapped_from=1)
        self._places |= {
            place.key: (path, pack, place) for place in index.places if place.key not in self._checked
        }

    def _is_whole(self, key: str) -> bool:
        if key in self._places and key not in self._checked:
            path, pack, place = self._places[key]
            if place.offset + place.nbytes <= len(pack) and _checksum(self.read(key)) == place.checksum:
                self._checked.add(key)
            else:
                del self._places[key]
                others = tuple(place for other, _, place in self._places.values() if other == path)
                self._cache.write(path.with_suffix(".index"), Index(others))
        return key in self._checked


def _key(array: Any, write: Callable[[Any], object] = lambda piece: None) -> str:
    """The digest of an array's bytes, which `write` is given on the way.

    Keys only tell the weights of one model apart, so nobody gains by making two collide. On a CPU with no
    instructions for either, SHA-1 takes half the time of SHA-256.
    """
    digest = hashlib.sha1(usedforsecurity=False)
    for piece in _pieces(array):
        digest.update(piece)
        write(piece)
    return digest.hexdigest()


def _pieces(array: Any) -> Iterator[Any]:
    """An array's bytes in row-major order. Packing mostly gives a view, which is thus never copied whole."""
    if array.nbytes <= _PIECE:
        yield bytes_of(array)
        return
    rows = _PIECE // array[0].nbytes
    for part in (array[i : i + rows] for i in range(0, len(array), rows)) if rows else array:
        yield from _pieces(part)


def _index(path: Path, spans: Mapping[str, tuple[int, int]]) -> Index:
    """That of a new pack, from the offset and the length of each key's bytes."""
    pack, places = contents(path, mapped_from=1), []
    for key, (offset, nbytes) in spans.items():
        places.append(Place(key, offset, nbytes, _checksum(np.frombuffer(pack, np.uint8, nbytes, offset))))
        release_pages(pack)
    return Index(tuple(places))


def _checksum(data: Any) -> str:
    """A digest of the sum of each page. It finds damage at the speed of memory, which SHA-256 does not."""
    whole = data.nbytes - data.nbytes % _PAGE
    sums = data[:whole].view(np.uint64).reshape(-1, _PAGE // 8).sum(axis=1)
    return text_digest(data_digest(sums.tobytes() + data[whole:].tobytes()))

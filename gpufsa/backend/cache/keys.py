"""The digests that name cache entries. Each is of contents: no size, date or path stands in for those."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpufsa.backend.onnx.files import ModelFiles
from gpufsa.core.files import is_cut_short, release_pages
from gpufsa.core.graph import Graph, Value
from gpufsa.core.target import Target
from gpufsa.core.tensor import Constant
from gpufsa.core.threads import in_parallel
from gpufsa.core.types import bytes_of
from gpufsa.layer_support.registry import DEFINITIONS, definition_of

# What decides, besides our code, which layers a model's bytes stand for.
_LIBRARIES = ("onnx", "onnx_ir")
_PIECE = 4 << 20
_MAX_THREADS = 8


def text_digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def data_digest(data: Any) -> str:
    """The digest of some bytes. Large ones are hashed in pieces, on all cores."""
    view = memoryview(data)

    def piece(start: int) -> bytes:
        digest = hashlib.sha256(view[start : start + _PIECE]).digest()
        if isinstance(data, memoryview):
            release_pages(data, start, _PIECE)
        return digest

    starts = range(0, len(view), _PIECE)
    threads = min(os.cpu_count() or 1, _MAX_THREADS, len(starts))
    shares = in_parallel([functools.partial(list, map(piece, starts[i::threads])) for i in range(threads)])
    return text_digest(*(shares[i % threads][i // threads] for i in range(len(starts))))


def main_digest(files: ModelFiles) -> str | None:
    """None for a ModelProto that is too large to serialise."""
    if files.main is not None:
        return data_digest(files.main)
    from google.protobuf.message import EncodeError

    try:
        return data_digest(files.proto.SerializeToString(deterministic=True))
    except EncodeError:
        return None


def still_has(data: memoryview, digest: str | None) -> bool:
    """Whether a file's bytes have a digest that was taken earlier."""
    return not is_cut_short(data) and data_digest(data) == digest


def graph_digest(graph: Graph) -> str:
    """The digest of layers and their weights, for a graph that no file holds as it is."""
    numbers: dict[Value, int] = {}

    def describe(item: Any) -> Any:
        if isinstance(item, Graph):
            layers = [
                (
                    x.op,
                    x.domain,
                    x.version,
                    x.name,
                    describe([x.inputs, x.outputs, sorted(x.attributes.items())]),
                )
                for x in item.layers
            ]
            return describe(item.inputs), layers, describe(item.outputs)
        if isinstance(item, Value):
            if item in numbers:
                return numbers[item]
            numbers[item] = len(numbers)
            return item.name, item.dtype, item.shape, item.container, describe(item.constant)
        if isinstance(item, Constant):
            return item.dtype, item.shape, describe(np.asarray(item.read()))
        if isinstance(item, np.ndarray):
            return (
                item.dtype.name,
                item.shape,
                item.tolist() if item.dtype == object else data_digest(bytes_of(item)),
            )
        return [describe(part) for part in item] if isinstance(item, list | tuple) else item

    return text_digest(describe(graph))


def uses_own_operators(graph: Graph) -> bool:
    """Whether a registered operator defines some layer. No digest could cover what that function may read."""
    return any((definition := definition_of(layer)) and definition.registered for layer in graph.all_layers())


def entry_key(target: Target, digests: Iterable[str]) -> str:
    """The name of the entry for a model, on a device and its driver, with this code."""
    registered = sorted(key for key, versions in DEFINITIONS.items() if versions[0].registered)
    return text_digest(_code_digest(), dataclasses.astuple(target), registered, *digests)


@functools.cache
def _code_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(ascii([sys.byteorder, *map(_version, _LIBRARIES)]).encode())
    for path in _source_files(package):
        digest.update(f"{path.relative_to(package).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _source_files(package: Path) -> Iterator[Path]:
    """An installation without sources has its bytecode in their place."""
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        yield from (Path(folder, name) for name in sorted(names) if name.endswith((".py", ".pyc", ".cl")))


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return ""

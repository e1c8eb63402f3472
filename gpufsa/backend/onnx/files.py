"""The files of a model, as bytes. Nothing here parses them, or imports onnx."""

from __future__ import annotations

import copy
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from gpufsa.core.errors import InputError, ModelError
from gpufsa.core.files import contents

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"
# The most that a protobuf message can hold.
MAX_FILE_BYTES = 2**31
_LFS_ADVICE = "is a Git LFS pointer, not the data itself: fetch it with 'git lfs pull'"


class ModelFiles:
    """A model's `main` bytes, or else its `proto`, and the `data` files that have been asked for.

    Files are opened once, so they may be deleted or replaced afterwards.
    """

    def __init__(self, source: ModelSource) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.name = "The model" if self.path is None else repr(str(self.path))
        self.data: dict[str, memoryview] = {}
        self._data_paths: dict[str, Path] = {}
        self.main: memoryview | None = None
        self.proto: Any = None
        if self.path is not None:
            self.main = self._read_main(self.path)
        elif isinstance(source, bytes):
            self.main = memoryview(source)
        elif isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
            # Weights are read long after this, when the caller may have changed its ModelProto.
            self.proto = copy.deepcopy(source)
        else:
            raise InputError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
        if self.main is not None and _is_lfs_pointer(self.main):
            raise ModelError(f"{self.name} {_LFS_ADVICE}.")

    def _read_main(self, path: Path) -> memoryview:
        try:
            return contents(path)
        except OSError as error:
            raise ModelError(f"{self.name} cannot be read: {error.strerror}.") from error

    def data_file(self, location: str) -> memoryview:
        """The bytes of an external file, which is mapped once however many tensors it holds."""
        if location not in self.data:
            path = self._resolve(location)
            try:
                if not path.is_file():
                    raise ModelError(f"its data file {location!r} is missing: it belongs beside the model")
                data = contents(path)
            except OSError as error:
                raise ModelError(f"its data file {location!r} cannot be read: {error.strerror}") from error
            if _is_lfs_pointer(data):
                raise ModelError(f"its data file {location!r} {_LFS_ADVICE}")
            self.data[location], self._data_paths[location] = data, path
        return self.data[location]

    def stamp(self, location: str) -> tuple[int, int] | None:
        """What differs after any write to a data file, and after some harmless changes too."""
        try:
            status = self._data_paths[location].stat()
        except OSError:
            return None
        return status.st_ctime_ns, status.st_mtime_ns

    def _resolve(self, location: str) -> Path:
        if self.path is None:
            raise ModelError(f"its data is in the file {location!r}, so give the model by its path")
        path = Path(os.path.realpath(self.path.parent / location))
        # A model and its data may both be links into one other folder.
        folders = [Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent]
        # The link must lie with the model, since the shared store also holds other repositories' files.
        if (self.path.parent / location).parent.resolve().is_relative_to(folders[0]):
            folders += _hugging_face_blobs(folders[0])
        if not any(map(path.is_relative_to, folders)):
            raise ModelError(f"its data file {location!r} lies outside the model's folder")
        return path


def _is_lfs_pointer(data: memoryview) -> bool:
    return bytes(data[:64]).startswith(b"version https://git-lfs")


def _hugging_face_blobs(folder: Path) -> list[Path]:
    """Where the links point if a folder is in CACHE/models--OWNER--NAME/snapshots.

    Small files lie in the repository's own blobs, and large ones in a store that all repositories share.
    """
    for parent in folder.parents:
        if parent.name == "snapshots" and re.match(r"(models|datasets|spaces)--", parent.parent.name):
            return [(owner / "blobs").resolve() for owner in parent.parents[:2]]
    return []

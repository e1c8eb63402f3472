"""Mapping files, and writing them so that a reader finds the old contents or the new, and never a part."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import secrets
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, cast

import platformdirs

_chosen_cache_folder: ContextVar[Path | None] = ContextVar("chosen_cache_folder", default=None)


def cache_folder() -> Path:
    """Where files that can be made again are kept: GPUFSA_CACHE_DIR, or the user's cache."""
    named = _chosen_cache_folder.get() or os.environ.get("GPUFSA_CACHE_DIR")
    return Path(named or platformdirs.user_cache_dir("gpufsa"))


@contextlib.contextmanager
def cache_in(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Within the block, and for this thread alone, a folder takes the place of the usual cache folder."""
    token = _chosen_cache_folder.set(None if folder is None else Path(folder))
    try:
        yield
    finally:
        _chosen_cache_folder.reset(token)


def contents(path: Path, access: int = mmap.ACCESS_READ, mapped_from: int = 1 << 20) -> memoryview:
    """The bytes of a file, mapped if it has at least so many."""
    with path.open("rb") as file:
        # A mapping holds a file descriptor, and some models have a file for each tensor.
        if os.fstat(file.fileno()).st_size >= mapped_from:
            try:
                return memoryview(mmap.mmap(file.fileno(), 0, access=access))
            except OSError as error:
                if error.errno != errno.ENODEV:  # The file system cannot map, as with some FUSE mounts.
                    raise
        return memoryview(file.read())


def is_cut_short(data: memoryview) -> bool:
    """Whether the file that `contents` mapped has shrunk since. Reading past its end would be a crash."""
    return not isinstance(data.obj, bytes) and cast(mmap.mmap, data.obj).size() < len(data)


def release_pages(data: memoryview, start: int = 0, length: int | None = None) -> None:
    """Give back the memory behind what `contents` mapped. Reading it again reads the file again."""
    if hasattr(data.obj, "madvise") and hasattr(mmap, "MADV_DONTNEED"):
        data.obj.madvise(mmap.MADV_DONTNEED, start, len(data) if length is None else length)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block ends without an error.

    It needs no lock: of two writers at once, the later wins whole. Failures are OSErrors.
    Unless it is `durable`, a power cut may leave it damaged.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or a device, such as /dev/stdout, is written to and not replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".gpufsa-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(stat.S_IMODE(final.stat().st_mode))
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(final)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Replace a file's contents. Text is written as UTF-8."""
    with replacing(path) as file:
        file.write(data.encode() if isinstance(data, str) else data)

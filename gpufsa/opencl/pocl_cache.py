"""PoCL's cache of built kernels. PoCL has no device without one, and aborts on a damaged entry.

An entry is a folder XX/HASH that holds program.bc, and KERNEL/SIZES/KERNEL.so for each kernel that has run.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import struct
import threading
import warnings
from pathlib import Path
from typing import Any

from gpufsa.opencl import cache_folders

PLATFORM = "Portable Computing Language"
_BITCODE, _ELF, _ELF_64_LITTLE = b"BC\xc0\xde", b"\x7fELF", b"\x7fELF\x02\x01"
_ELF_SECTION = struct.Struct("<IIQQQQIIQQ")
_DYNAMIC, _DYNAMIC_SYMBOLS, _EXECUTABLE = 6, 11, 4
_lock = threading.Lock()


def _own_choice() -> Path:
    if named := os.environ.get("POCL_CACHE_DIR"):
        return Path(named)
    home = Path(os.environ["HOME"], ".cache") if "HOME" in os.environ else "/tmp"
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "pocl", "kcache")


@functools.cache
def folder() -> Path:
    """Where PoCL would keep its cache, or a spare folder if it cannot. PoCL reads this once, at its start."""
    wanted = _own_choice()
    spare = cache_folders.spare_folder() if cache_folders.obstacle(wanted) else None
    return spare / "pocl" if spare else wanted


def settings() -> dict[str, str]:
    """The environment that PoCL should start in."""
    return {"POCL_CACHE_DIR": str(folder())} if os.name == "posix" and folder() != _own_choice() else {}


def is_shared(device: Any) -> bool:
    """Whether this process finds what another compiles for a device."""
    return device.platform.name == PLATFORM and os.environ.get("POCL_KERNEL_CACHE", "1").startswith("1")


def holds(kernel: str) -> bool:
    """Whether a kernel of this name has been compiled, in whichever program."""
    return kernel in _earlier_entries() or any(folder().glob(f"*/*/{kernel}"))


@functools.cache
def check_folder() -> None:
    """Raise DeviceError if PoCL has nowhere to write."""
    if problem := cache_folders.obstacle(folder()):
        raise cache_folders.no_folder("PoCL", folder(), problem)


def prepare(device: Any, source: str) -> None:
    """Call before a build: it deletes any damaged entry that PoCL might use for this source."""
    if device.platform.name != PLATFORM or os.name != "posix":
        return
    check_folder()
    # An entry's name cannot be predicted, but its kernels' names can. One with no kernel may be any source's.
    with _lock:
        unchecked = _unchecked()
        names = ["", *re.findall(r"\bvoid\s+(\w+)", source)]
        for entry in {entry for name in names for entry in unchecked.pop(name, ())}:
            if not _is_whole(Path(entry)):
                shutil.rmtree(entry, ignore_errors=True)
                _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(f"Rebuilding damaged kernels in PoCL's cache, {str(folder())!r}.", stacklevel=1)


@functools.cache
def _unchecked() -> dict[str, list[str]]:
    """`prepare` takes out those that it checks."""
    return dict(_earlier_entries())


@functools.cache
def _earlier_entries() -> dict[str, list[str]]:
    """The entries that were there before our first build, by each kernel that they hold."""
    entries: dict[str, list[str]] = {}
    for group in _subfolders(folder(), "[A-P]{2}"):
        for entry in _subfolders(group, "[A-P]{30,}"):
            for name in [kernel.name for kernel in _subfolders(entry, ".*")] or [""]:
                entries.setdefault(name, []).append(entry.path)
    return entries


def _subfolders(path: os.PathLike[str], pattern: str) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(path) as items:
        return [item for item in items if item.is_dir() and re.fullmatch(pattern, item.name)]
    return []


def _is_whole(entry: Path) -> bool:
    try:
        programs = all(_is_whole_bitcode(path.read_bytes()) for path in entry.glob("program.bc"))
        return programs and all(_is_whole_library(path.read_bytes()) for path in entry.glob("*/*/*.so"))
    except FileNotFoundError:
        return True  # Another process is removing it.
    except (OSError, struct.error):
        return False


def _is_whole_bitcode(data: bytes) -> bool:
    """After the magic come at least three blocks: a word that opens each, its length in words, and those."""
    position, blocks = len(_BITCODE), 0
    while position + 8 <= len(data):
        opening, words = struct.unpack_from("<II", data, position)
        position += 8 + 4 * words
        if opening & 3 != 1 or position > len(data):
            return False
        blocks += 1
    return data.startswith(_BITCODE) and blocks >= 3


def _is_whole_library(data: bytes) -> bool:
    """The table of sections ends the file. A crash can also leave zeros where data had yet to be written."""
    if not data.startswith(_ELF_64_LITTLE):
        # Other formats are taken on trust: 32-bit ELF, and Mach-O.
        return data.startswith((_ELF + b"\x01", _ELF + b"\x02\x02", b"\xcf\xfa\xed\xfe"))
    start, count = struct.unpack_from("<Q12xH", data, 40)
    sections = [_ELF_SECTION.unpack_from(data, start + i * _ELF_SECTION.size) for i in range(count)]
    vital = [
        data[offset : offset + size]
        for _, kind, flags, _, offset, size, *_ in sections
        if size and (kind in (_DYNAMIC, _DYNAMIC_SYMBOLS) or flags & _EXECUTABLE)
    ]
    return len(vital) >= 3 and all(any(part) and bytes(1024) not in part for part in vital)

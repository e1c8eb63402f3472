"""PoCL's compiler: which release to prefer, and how to keep some of its passes from our programs.

Kernels are vectorised by hand, and LLVM 14's vectoriser miscompiles conditional code: it skips
a division in the inactive lanes, yet takes a masked load's address from the first lane.
PoCL's own switch, POCL_WORK_GROUP_METHOD, holds for the whole process and is read only once.
These macros hold for one program. Under them Clang drops a pragma that asks for partial unrolling,
so a loop that needs it holds a short one that is unrolled in full.
"""

from __future__ import annotations

import re
from typing import Any

from gpufsa.opencl import pocl_built_ins
from gpufsa.opencl.pocl_cache import PLATFORM

_WRITTEN_LOOPS = '#define for _Pragma("clang loop vectorize(disable) interleave(disable)") for\n'
# The loops that PoCL puts around a work-group's work-items take no pragma. A loop that holds
# inline assembly is not vectorised, so each gets an empty piece. PoCL ends those loops at barriers,
# and adds barriers of its own to a kernel that has any, so there every branch gets one too.
_WORK_ITEM_LOOPS = """\
#define get_global_id(axis) ({ __asm__ volatile(""); get_global_id(axis); })
#define get_local_id(axis) ({ __asm__ volatile(""); get_local_id(axis); })
"""
_BETWEEN_BARRIERS = '#define if(...) if (({ __asm__ volatile(""); __VA_ARGS__; }))\n'
# PoCL copies the code after a `switch` with barriers for each way into it, and sends a whole work-group the
# way of its first work-item. An `if` at the end of a case would make two ways; this piece joins them first.
_ONE_WAY_OUT = '#define break ({ __asm__ volatile(""); break; })\n'
# PoCL has no option for this flag of Clang's, and -cl-opt-disable would stop its own round too. It takes
# all up to a space as one definition, and then splits Clang's arguments at the tab as well.
_UNOPTIMISED = "-DFSA_UNOPTIMISED\t-disable-llvm-passes"


def preamble(device: Any, source: str) -> str:
    """What goes in front of a program's source. Other drivers get nothing."""
    if device.platform.name != PLATFORM:
        return ""
    between_barriers = _BETWEEN_BARRIERS + _ONE_WAY_OUT if "barrier(" in source else ""
    return _WRITTEN_LOOPS + _WORK_ITEM_LOOPS + between_barriers + pocl_built_ins.MACROS


def options(device: Any) -> list[str]:
    """Build options that have PoCL 3.0, which pip installs, optimise a program once. Other drivers get none.

    Otherwise Clang optimises it in the build, and PoCL again at each kernel's first launch. The first
    round is slow. It also lifts addresses of private arrays across barriers, and PoCL then gives all
    work-items the address of one's array.
    """
    return [_UNOPTIMISED] if device.platform.name == PLATFORM and _release(device) == [3, 0] else []


def supersedes(device: Any, other: Any) -> bool:
    """Whether both are PoCL on the same kind of hardware, and the first is the newer release.

    One whose LLVM does not know the CPU, and calls it "generic", may build nothing.
    """
    if {device.platform.name, other.platform.name} != {PLATFORM} or not device.type & other.type:
        return False
    return not device.version.endswith("-generic") and _release(device) > _release(other)


def _release(device: Any) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", device.driver_version)[:2]]

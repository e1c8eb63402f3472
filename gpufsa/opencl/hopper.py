"""Compiling for all of Hopper's instructions.

NVIDIA's driver tells its compiler to target sm_90, whatever the options say, and that lacks `wgmma`. But it
accepts PTX for sm_90a as a program's binary. So such programs go to the driver's compiler library directly.
That interface is undocumented, so it is used only once a test kernel has built through it.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from gpufsa.core.errors import BuildError
from gpufsa.opencl.processes import has_python

LIBRARY = "libnvidia-nvvm.so.4"
PROBE = """
kernel void yes(global uint *x) { asm volatile("wgmma.fence.sync.aligned;"); *x = 1; }
"""
_SCRIPT = Path(__file__).with_name("nvidia_compiler.py")


def is_needed(source: str) -> bool:
    return 'asm volatile("wgmma.' in source


def ptx(source: str, options: Sequence[str], library: str = LIBRARY) -> bytes:
    """A program as PTX for sm_90a. The `options` are OpenCL's, and include `-cl-std`.

    The compiler has a process of its own: in this one, it crashes if the driver is building too.
    """
    if not has_python():
        raise BuildError("NVIDIA's compiler cannot be started, since there is no Python to run it in.")
    language = next(option.removeprefix("-cl-std=") for option in options if option.startswith("-cl-std="))
    flags = [*options, f"-cl-nv-cstd={language}", "-nv-m64", "-cl-nv-arch sm_90a"]
    command = [sys.executable, "-I", "-S", str(_SCRIPT), library, " ".join(flags)]
    try:
        # A session of its own keeps Ctrl-C from it, which would look like a refusal.
        done = subprocess.run(command, input=source.encode(), capture_output=True, start_new_session=True)
    except OSError as error:
        raise BuildError(f"NVIDIA's compiler cannot be started: {error}") from error
    if done.returncode:
        cause = done.stderr.decode(errors="replace")
        raise BuildError(f"NVIDIA's compiler could not build a kernel:\n{cause}")
    return done.stdout

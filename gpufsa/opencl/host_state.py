"""Starting a driver without changing the host's environment or signal handlers for good."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

# Longer than any system's struct sigaction, which starts with the handler.
_Action = ctypes.c_size_t * 64


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for a while. Child processes must not inherit them."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Put back the handlers that a driver replaces. LLVM takes fifteen signals when it starts.

    PoCL starts it when devices are listed, and Intel's CPU runtime at the first context. PoCL keeps SIGFPE
    if the host has no handler for it: that is how it lets a kernel, perhaps one of the user's own,
    divide an integer by zero.
    """
    if os.name != "posix":
        yield
        return
    # These calls keep Python's lock, or each would have to win it back from a thread that is importing.
    sigaction = ctypes.PyDLL(None).sigaction
    saved = []
    for number in signal.valid_signals():
        action = _Action()
        if sigaction(number, None, action) == 0 and (action[0] or number != signal.SIGFPE):
            saved.append((number, action, signal.getsignal(number)))
    try:
        yield
    finally:
        now = _Action()
        for number, action, in_python in saved:
            sigaction(number, None, now)
            # Another thread may have set a handler of its own meanwhile.
            if now[0] != action[0] and signal.getsignal(number) is in_python:
                sigaction(number, action, None)

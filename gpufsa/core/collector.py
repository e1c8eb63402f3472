"""Keeping Python's cycle collector out of work that builds many small objects."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing and lowering keep most of what they make, and rescanning that takes up to a third longer."""
    enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if len(sys.modules) > modules:
                _age()
            gc.enable()


def _age() -> None:
    """Move all objects to the oldest generation, which they would otherwise reach by two scans.

    This puts off the next full collection, so it is only for after imports, which are few.
    """
    if not gc.get_freeze_count():  # What the user has frozen must stay so.
        gc.freeze()
        gc.unfreeze()

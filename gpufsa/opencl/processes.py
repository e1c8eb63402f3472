"""Whether compilers can be given Python processes of their own."""

import sys
from pathlib import Path


def has_python() -> bool:
    """In a frozen application, and in some that embed Python, `sys.executable` is the application."""
    return Path(sys.executable or "").name.startswith("python")
